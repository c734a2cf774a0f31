"""Replay the sampler's small passes as CUDA graphs, since launching their kernels takes longer than running them.

A graph fixes the size and address of each tensor, and attention's change in every pass. So a pass is cut into a graph
for each stretch between two attention layers, and attention runs as usual in between. Such graphs outlive the KV cache.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.model.attention import AttentionFunction, AttentionParams
from orchestrator.model.devices import to_device
from orchestrator.model.policy_model import PolicyModel

SIZES = (16, 32, 64, 128, 256, 512)
"""A pass is padded to the first of these numbers of tokens that holds it."""

_POOLED_STREAMS = 32

logger = logging.getLogger(__name__)


class Recorder:
    """Records the GPU's work as CUDA graphs. They share their memory, so only one pass may replay at a time."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._open: list[torch.cuda.CUDAGraph] = []
        self.reset()

    def reset(self) -> None:
        """Give later graphs memory of their own, since the old memory goes with the last graph that uses it."""
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Allow recording inside the block. CUDA needs another stream for that, and no old graph may be collected."""
        self._stream.wait_stream(torch.cuda.current_stream())
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            if collecting:
                gc.enable()
            torch.cuda.current_stream().wait_stream(self._stream)

    def begin(self) -> None:
        """Start recording. Until `end`, the GPU runs nothing that this thread asks of it."""
        self._open.append(torch.cuda.CUDAGraph())
        self._open[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Callable[[], None]:
        """Stop recording, and return a function that runs what was recorded."""
        graph = self._open.pop()
        graph.capture_end()
        return graph.replay


# Deleting a graph frees its stream's workspace for cuBLAS, so recorders must not share a stream.
_RECORDERS: WeakValueDictionary[torch.cuda.Stream, Recorder] = WeakValueDictionary()


@dataclass(frozen=True)
class _Stretch:
    """A graph that ends at an attention layer, with that layer's inputs and the place for its output."""

    replay: Callable[[], None]
    layer: nn.Module
    inputs: tuple[Tensor, Tensor, Tensor]
    params: AttentionParams
    output: Tensor


class _RecordedPass:
    def __init__(self, model: PolicyModel, recorder: Recorder, size: int) -> None:
        self._inputs = torch.zeros(2, 1, size, dtype=torch.int64, device=model.body.device)
        self._stretches: list[_Stretch] = []

        def cut(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            output = _zeros(layer, query, key, value, params)
            self._stretches.append(_Stretch(recorder.end(), layer, (query, key, value), params, output))
            recorder.begin()
            return output

        with recorder.session():
            model.body.flat_on_device(self._inputs, _zeros)  # Whatever is set up on first use must not be recorded.
            recorder.begin()
            try:
                self._hidden = model.body.flat_on_device(self._inputs, cut)
            finally:
                self._finish = recorder.end()

    def __call__(self, tokens: list[int], positions: list[int], attend: AttentionFunction) -> Tensor:
        count, padded = len(tokens), np.zeros(self._inputs.shape, np.int64)
        padded[:, 0, :count] = tokens, positions
        self._inputs.copy_(to_device(padded, self._inputs.device))
        for stretch in self._stretches:
            stretch.replay()
            query, key, value = (part[:count] for part in stretch.inputs)
            stretch.output[:count] = attend(stretch.layer, query, key, value, stretch.params)
        self._finish()
        return self._hidden[:count]


class Graphs:
    """Computes a model's passes of up to `SIZES[-1]` tokens. Each size is recorded when it is first needed."""

    def __init__(self, model: PolicyModel, recorder: Recorder) -> None:
        self._model, self._recorder = model, recorder
        self._passes: dict[int, _RecordedPass] = {}
        self._addresses: list[int] = []

    def __call__(self, tokens: list[int], positions: list[int], attend: AttentionFunction) -> Tensor:
        """Return what `Body.flat` would, in memory that the next call overwrites."""
        # A graph sees a weight change in place, but not its replacement by another tensor.
        if (addresses := list(map(Tensor.data_ptr, self._model.trainable.values()))) != self._addresses:
            self._addresses, self._passes = addresses, {}
            self._recorder.reset()
        self._model.refresh_copies()
        if (size := next(size for size in SIZES if size >= len(tokens))) not in self._passes:
            self._passes[size] = _RecordedPass(self._model, self._recorder, size)
        self._model.body.tokens_computed += len(tokens)
        return self._passes[size](tokens, positions, attend)


@torch.inference_mode()
def graphs_for(model: PolicyModel) -> Graphs | None:
    """Return the graphs for a model on the prefix tree, or None if its passes cannot be recorded.

    That is so on a CPU, under FSDP, and if the model's code reads a number back from the GPU, as dynamic RoPE does.
    """
    if model.body.device.type != "cuda" or model.layout.sharded or _waits_for_the_gpu(model):
        return None
    for stream in (torch.cuda.Stream() for _ in range(_POOLED_STREAMS)):  # torch hands out the same few in turn.
        if stream not in _RECORDERS:
            _RECORDERS[stream] = recorder = Recorder(stream)
            return Graphs(model, recorder)
    return None


def _waits_for_the_gpu(model: PolicyModel) -> bool:
    inputs, mode = torch.zeros(2, 1, SIZES[0], dtype=torch.int64, device="cuda"), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        model.body.flat_on_device(inputs, _zeros)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        logger.info("%s waits for the GPU within a pass, so it decodes without CUDA graphs.", model.config.model)
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


def _zeros(_layer: nn.Module, query: Tensor, _key: Tensor, value: Tensor, _params: AttentionParams) -> Tensor:
    return value.new_zeros(*query.shape[:2], value.shape[-1])

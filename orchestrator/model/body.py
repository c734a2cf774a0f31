"""The network up to its output layer. The sampler and the learner both run it through this class."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from orchestrator.core.sampling import Tokens
from orchestrator.model.activation_cache import CacheAccess, CacheReader
from orchestrator.model.attention import AttentionFunction
from orchestrator.model.devices import to_device
from orchestrator.model.kernels.patches import Patches
from orchestrator.model.layout import Layout
from orchestrator.model.tree.prefix_tree import Indices

_Ids = list[int] | Indices


class Body:
    """Runs the network from token ids to hidden states: as one flat row, as padded rows, or on a KV cache."""

    def __init__(self, network: PreTrainedModel, patches: Patches, layout: Layout) -> None:
        self._network, self._frozen, self.rope = network, patches.frozen, patches.rope
        self._takes_positions = "position_ids" in inspect.signature(network.forward).parameters
        self._attends = hasattr(network.config.get_text_config(), "num_attention_heads")
        self.device: torch.device = next(network.parameters()).device
        # Any 4D mask stops the model from building its own.
        self._no_mask = torch.zeros(1, 1, 1, 1, device=self.device)
        self.tokens_computed = 0
        """How many tokens have gone through the linear layers since loading. Cached activations do not count."""
        self.layout = layout
        layout.idle_with(self._one_token)

    def flat(
        self, tokens: _Ids, positions: _Ids, attend: AttentionFunction, *, long: bool, activations: CacheAccess = None
    ) -> Tensor:
        """Return a hidden state for each token of one flat row, which may hold the tokens of many sequences.

        `attend` replaces the model's attention, and decides which tokens each one sees. `long` selects LongRoPE's
        factors. With `activations`, the outputs of the frozen layers are written to the activation cache or read from
        it.
        """
        self.tokens_computed += len(activations.missing) if isinstance(activations, CacheReader) else len(tokens)
        row = to_device(np.array([[tokens], [positions]], np.int64), self.device)
        return self.flat_on_device(row, attend, long=long, activations=activations)

    def flat_on_device(
        self, row: Tensor, attend: AttentionFunction, *, long: bool = False, activations: CacheAccess = None
    ) -> Tensor:
        """Do the work of `flat` on tokens and positions in the shape (2, 1, tokens), without counting them."""
        inputs = {"input_ids": row[0], "position_ids": row[1], "attention_mask": self._no_mask}
        hidden: Tensor = self._run(long, activations, **inputs, use_cache=False, attend=attend)[0][0]
        return hidden

    def padded(self, rows: Sequence[Tokens], *, long: bool = False) -> Tensor:
        """Return hidden states of shape (rows, positions, width) for right-padded rows, under the model's attention."""
        width = max(map(len, rows))
        ids = [row + (0,) * (width - len(row)) for row in rows]
        mask = np.arange(width) < np.array([[len(row)] for row in rows])
        hidden: Tensor = self._rows(ids, mask, long, use_cache=False)[0]
        return hidden

    def continued(
        self, rows: Sequence[Tokens], lengths: Sequence[int], cache: Cache | None, *, long: bool, width: int = 0
    ) -> tuple[Tensor, Cache]:
        """Extend transformers' own `cache` by each row's new tokens, and return the last hidden states and the cache.

        Rows are padded on the left. `lengths` has each row's total length, with its new tokens. `width` is the cache's
        length with the new tokens, and matters only where that exceeds the longest row.
        """
        new = max(map(len, rows))
        ids = [(0,) * (new - len(row)) + row for row in rows]
        positions = np.arange(-max(width, *lengths), 0) + np.array(lengths)[:, None]
        extra = {"position_ids": to_device(positions[:, -new:].clip(0), self.device)} if self._takes_positions else {}
        mask = (positions if self._attends else positions[:, -new:]) >= 0  # Mamba's mask covers only the new tokens.
        output = self._rows(ids, mask, long, cache=cache, use_cache=True, **extra)
        return output[0][:, -1], output.get("cache")

    def _one_token(self) -> Tensor:
        """Run a dummy token, which is left out of `tokens_computed`."""
        self.tokens_computed -= 1
        return self.padded([(0,)])

    def _rows(self, ids: list[Tokens], mask: NDArray[np.bool_], long: bool, **more: object) -> ModelOutput:
        self.tokens_computed += len(ids) * len(ids[0])
        inputs = {"input_ids": to_device(ids, self.device), "attention_mask": to_device(mask, self.device)}
        return self._run(long, None, **inputs, **more)

    def _run(self, long: bool, activations: CacheAccess, /, **inputs: object) -> ModelOutput:
        """Run the network, with the state that its patched layers read set for this one pass."""
        self.rope.long, self._frozen.activations = long, activations
        try:
            return self._network(**inputs)
        finally:
            self.rope.long, self._frozen.activations = False, None

"""The loaded policy, which the sampler and the learner share, and the choice of how to compute with it.

The prefix tree and the separate output layer are optimisations. Each is used only if a probe, which is a small test at
load time, shows that it gives the same results as the model's own forward pass.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from orchestrator.config.schema import PolicyConfig
from orchestrator.core.errors import RunError
from orchestrator.model.activation_cache import ActivationCache
from orchestrator.model.attention import IMPLEMENTATIONS, CustomMaskError
from orchestrator.model.body import Body
from orchestrator.model.head import Critic, Head
from orchestrator.model.kernels.patches import Patches
from orchestrator.model.loading import Placement, is_in_4_bits, load_network
from orchestrator.model.paths import ComputePath, PaddedPath, Pass, TreePath
from orchestrator.model.rounding import Comparison, agrees, close_rows, shifted
from orchestrator.model.text_model import text_body, without_peft
from orchestrator.render.renderer import Renderer

_PROBE = [(5, 6, 7, 8, 9), (5, 6, 10, 11, 12)]
_PROBE_WINDOW = 3
# Longer forward passes are no faster per token on a CPU, and they take more memory.
CPU_PASS_TOKENS = 512


class PolicyModel:
    """A language model with its tokenizer, loaded and ready both to sample and to be trained.

    It is split into a `body`, which turns token ids into hidden states, and a `head`, which turns those into
    log-probabilities. Logits are therefore computed only at the positions that need them.
    """

    def __init__(
        self, config: PolicyConfig, seed: int = 0, placement: Placement | None = None, values: int = 0
    ) -> None:
        """Load the model. `values` is how many values a critic estimates for each prompt, or 0 for no critic."""
        self.config, self.placement = config, placement or Placement()
        self.loaded = load_network(config, seed, self.placement)
        self.network, self.tokenizer = self.loaded.network, self.loaded.tokenizer
        self.revision = self.loaded.base.commit()
        """The hub commit of the base model, or None if it comes from a folder."""
        self.layout = self.placement.layout
        self.trainable = self.layout.trainable(self.network)
        """The language model's trainable weights by name, without the critic's."""
        self._model = without_peft(self.network)
        self._architecture = self._model.config.get_text_config()
        self._text = text_body(self._model)
        self._patches = Patches(self._model, config, self.placement)
        self.renderer = Renderer.of(self.tokenizer, self._architecture, self._model.generation_config, config)
        self.max_context = self.renderer.max_context
        on_cpu = self.placement.device == "cpu"
        self.pass_tokens = min(config.token_budget, CPU_PASS_TOKENS) if on_cpu else config.token_budget
        """The number of tokens that one forward pass is filled up to."""
        self.head, self.body = self._split_off_head()
        self.padded = PaddedPath(self.body, self.pass_tokens)
        reuse = config.reuse_activations and not config.gradient_checkpointing and self._patches.frozen.forwards
        self.activations = ActivationCache(config.token_budget if reuse else 0, grows=on_cpu)
        self.version = 0
        """A counter that rises whenever the weights change, so that samplers know when their cache is stale."""
        self.critic = Critic(self.padded.read(_PROBE).shape[-1], values).to(self.placement.device) if values else None
        self.path: ComputePath[Pass] = (config.prefix_tree and self._tree_if_exact()) or self.padded
        """How the learner computes a batch: on the prefix tree where that is exact, and otherwise in padded rows."""
        if self.path is self.padded:
            self._patches.frozen.pack_separately()

    @property
    def critic_weights(self) -> dict[str, nn.Parameter]:
        """Return the critic's weights by name, or an empty dict if there is no critic."""
        return dict(self.critic.named_parameters("critic")) if self.critic else {}

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        """Return every weight that training changes, by name: the language model's and the critic's."""
        return self.trainable | self.critic_weights

    @torch.no_grad()
    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        """Copy the given values into the weights of the same names. Weights that are not named keep their values."""
        weights = self.weights
        for name, value in values.items():
            weights[name].copy_(value)
        self.weights_changed()

    def weights_changed(self) -> None:
        """Invalidate everything that was cached under the old weights. Call it after changing any weight in place."""
        self.version += 1
        self.activations.clear()
        self._patches.copies.expire()

    def refresh_copies(self) -> None:
        """Bring the 16-bit copies of the trained weights up to date, for a pass that runs none of the model's code."""
        self._patches.copies.refresh()

    def passes(self, probe: Comparison) -> bool:
        """Return whether the two results that a probe computes agree, allowing for rounding in this precision."""
        return agrees(probe, self.placement.dtype, self._architecture.vocab_size)

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Compute with other values of the trainable weights inside the block, such as those of the KL reference.

        This does not invalidate the sampler's KV cache or the activation cache, which still belong to the real weights.
        """
        split = self.layout.split
        current = {name: one.detach().clone() if name in split else one.data for name, one in self.trainable.items()}
        self._assign(weights)
        try:
            yield
        finally:
            self._assign(current)

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """Sample without the LoRA adapter inside the block, by setting its B matrices to zero.

        Any other trained weight, such as an embedding, keeps its trained value.
        """
        lora_b = [name for name in self.trainable if ".lora_B." in name or ".lora_embedding_B." in name]
        zeros = {name: torch.zeros_like(self.trainable[name]) for name in lora_b}
        self.weights_changed()
        try:
            with self.swapped(zeros):
                yield
        finally:
            self.weights_changed()

    def _assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in weights.items():
            if name in self.layout.split:  # FSDP reads this very memory, so it must be changed in place.
                self.trainable[name].data.copy_(value)
            else:
                self.trainable[name].data = value
        self._patches.copies.expire()

    @torch.no_grad()
    def _split_off_head(self) -> tuple[Head, Body]:
        """Return the model split into its output layer and the rest, if a probe shows that the split is exact.

        If it is not, the body is the whole model, whose logits stand in for hidden states, and the head passes them on.
        """
        ids, dtype = torch.tensor(_PROBE[:1], device=self._model.device), self.placement.dtype
        expected = self._first_logits(ids)
        layer, body = self._model.get_output_embeddings(), self._text
        hidden = body(input_ids=ids, use_cache=False)[0][0]
        head = Head(layer, self.placement, self._architecture)
        if hidden.shape[-1] == layer.weight.shape[-1] and close_rows(head.logits(hidden), expected, dtype).all():
            self._patches.patch_output_layer(layer)
            return head, Body(body, self._patches, self.layout)
        return Head(nn.Identity(), self.placement), Body(self._model, self._patches, self.layout)

    def _first_logits(self, ids: Tensor) -> Tensor:
        """Return the logits of the model's first forward pass, where a model that cannot run in 4 bits fails."""
        try:
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits[0]
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or not is_in_4_bits(self._model):
                raise
            raise RunError(
                f"policy.quantize: {self.config.model} fails to run with 4-bit weights. Some architectures, such as "
                "Mamba, read a layer's weights directly and cannot unpack them. Leave policy.quantize out, and use a "
                f"checkpoint that is not quantized. The error was: {str(error).splitlines()[0]}"
            ) from error
        return logits

    def _tree_if_exact(self) -> TreePath | None:
        """Return the path on the prefix tree if it reproduces this model's own forward pass, and otherwise None."""
        architecture, original = self._architecture, self._architecture._attn_implementation
        other_layers = set(getattr(architecture, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        chunked = any(getattr(architecture, key, None) for key in ("attention_chunk_size", "attn_temperature_tuning"))
        if other_layers or chunked or not self._text._supports_attention_backend or original not in IMPLEMENTATIONS:
            return None
        with self._narrow_window(), suppress(CustomMaskError):
            if self.passes(partial(self._probe_tree, original)):
                return TreePath(self.body, self.pass_tokens, self.activations)
        self._text.set_attn_implementation(original)
        return None

    def _probe_tree(self, original: str, shift: int) -> tuple[Tensor, Tensor]:
        sequences = [shifted(sequence, shift) for sequence in _PROBE]
        self._text.set_attn_implementation(original)
        expected = self.padded.read(sequences)
        self._text.set_attn_implementation(IMPLEMENTATIONS[original])
        # The small budget forces several passes, so that later ones must read the keys that earlier ones left.
        return TreePath(self.body, _PROBE_WINDOW + 1, self.activations).read(sequences), expected

    @contextmanager
    def _narrow_window(self) -> Iterator[None]:
        """Shrink the sliding window inside the block, so that a short probe reaches the window's edge.

        A window that no prompt could exceed is left as it is.
        """
        window = getattr(self._architecture, "sliding_window", None)
        if not window or window >= self.max_context:
            yield
            return
        self._architecture.sliding_window = _PROBE_WINDOW
        try:
            yield
        finally:
            self._architecture.sliding_window = window

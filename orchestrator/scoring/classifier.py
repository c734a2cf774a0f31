"""Use a sequence-classification model as a reward model."""

import logging
from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel
from transformers.utils import find_adapter_config_file
from transformers.utils.logging import disable_progress_bar

from envs.extended import RewardInput, RewardModel
from envs.messages import written
from orchestrator.core.errors import RunError, TextTooLong, suggest

_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}

logger = logging.getLogger(__name__)


class Classifier:
    """A loaded reward model. It reads the same text as it would in TRL, and its logit is the reward."""

    def __init__(self, model: RewardModel, device: str, *, trusted: bool, one_by_one: bool) -> None:
        """Load the model. `trusted` lets it run its own code, and `one_by_one` turns batching off."""
        disable_progress_bar()
        self._name, self._pass_tokens = f"the reward model {model.source}", 0 if one_by_one else _PASS_TOKENS[device]
        try:
            # An adapter does not say how many labels its head has. TRL assumes one label too.
            labels = {"num_labels": 1} if find_adapter_config_file(model.source) else {}
            with torch.random.fork_rng([]):  # Loading must not change the random state of a policy in this process.
                network, loading = AutoModelForSequenceClassification.from_pretrained(
                    model.source,
                    dtype=torch.float32 if device == "cpu" else "auto",
                    trust_remote_code=trusted,
                    use_kernels=False,  # They are code from the hub.
                    output_loading_info=True,
                    **labels,
                )
            self._tokenizer = AutoTokenizer.from_pretrained(model.source, trust_remote_code=trusted)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise RunError(f"env.options.rewards: cannot load {self._name}: {str(error).splitlines()[0]}") from error
        if missing := loading["missing_keys"]:
            raise RunError(
                f"env.options.rewards: {self._name} is no trained classifier, since its checkpoint lacks the weight "
                f"{min(missing)}; name a model for sequence classification"
            )
        self._network, config = network.to(device).eval(), network.config.get_text_config()
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        config.pad_token_id, config.use_cache = self._tokenizer.pad_token_id, False
        self._limit = min(self._tokenizer.model_max_length, _max_positions(network))
        self._column = self._find_label(model.label)
        self.passes = 0

    @torch.inference_mode()
    def rewards(self, judged: Sequence[RewardInput]) -> list[float | TextTooLong]:
        """Return the reward for each text or conversation, or a `TextTooLong` in its place.

        A text that is too long is not truncated, because the policy could then say anything in the part that goes
        unread.
        """
        texts = [one if isinstance(one, str) else self._as_text(one) for one in judged]
        rows = list(map(tuple, self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]))
        waiting = sorted({row for row in rows if len(row) <= self._limit}, key=len, reverse=True)
        found: dict[tuple[int, ...], float] = {}
        while waiting:
            count = max(1, self._pass_tokens // max(len(waiting[0]), 1))
            ids, waiting = waiting[:count], waiting[count:]
            batch = self._tokenizer.pad({"input_ids": list(map(list, ids))}, padding_side="right", return_tensors="pt")
            logits = self._network(**batch.to(self._network.device)).logits
            found |= zip(ids, logits[:, self._column].tolist(), strict=True)
            self.passes += 1
        return [found[row] if row in found else self._too_long(len(row)) for row in rows]

    def _too_long(self, tokens: int) -> TextTooLong:
        return TextTooLong(
            f"{self._name} reads at most {self._limit} tokens, and a prompt with its reply has {tokens}; "
            "lower policy.max_new_tokens, shorten the prompts, or choose a model with a longer context"
        )

    def _as_text(self, messages: RewardInput) -> str:
        if self._tokenizer.chat_template:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False))
        return "\n".join(written(message) for message in messages if isinstance(message, dict))

    def _find_label(self, label: str | None) -> int:
        columns = {str(name).casefold(): int(column) for column, name in self._network.config.id2label.items()}
        if label is None:
            # A new recipe is refused for this, but a stored run must keep the rewards that it had.
            if len(columns) > 1:
                first = self._network.config.id2label[0]
                logger.warning("No `label` is set for %s, so it rewards its first, %s.", self._name, first)
            return 0
        if (label := str(label)).casefold() not in columns:
            raise RunError(f"env.options.rewards: {self._name} has no label {label!r}; {suggest(label, columns)}")
        return columns[label.casefold()]


def _max_positions(network: PreTrainedModel) -> int:
    """Return how many tokens the network has positions for. RoBERTa's family starts them after its padding index."""
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    unused = 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1
    return int(getattr(network.config.get_text_config(), "max_position_embeddings", None) or 2**31) - unused

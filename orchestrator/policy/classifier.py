"""A sequence-classification model as a reward. It reads the same text as in TRL, and gives the same logit."""

import logging
from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import find_adapter_config_file
from transformers.utils.logging import disable_progress_bar

from envs.kinds import Judged, RewardModel
from envs.messages import written
from orchestrator.core.errors import RunError, suggest

_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}

logger = logging.getLogger(__name__)


class Classifier:
    def __init__(self, model: RewardModel, device: str, *, trusted: bool, one_by_one: bool) -> None:
        disable_progress_bar()
        self._name, self._pass_tokens = f"the reward model {model.source}", 0 if one_by_one else _PASS_TOKENS[device]
        try:
            # An adapter does not say how wide its head is. TRL takes it for one label too.
            labels = {"num_labels": 1} if find_adapter_config_file(model.source) else {}
            with torch.random.fork_rng([]):  # in one process, the policy's draws must not depend on this
                network, loading = AutoModelForSequenceClassification.from_pretrained(
                    model.source,
                    dtype=torch.float32 if device == "cpu" else "auto",
                    trust_remote_code=trusted,
                    output_loading_info=True,
                    **labels,
                )
            self._tokenizer = AutoTokenizer.from_pretrained(model.source, trust_remote_code=trusted)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise RunError(f"env.options.rewards: cannot load {self._name}: {str(error).splitlines()[0]}") from error
        if missing := loading["missing_keys"]:
            raise RunError(f"env.options.rewards: {self._name} is no trained classifier; it lacks {min(missing)}")
        self._network, config = network.to(device).eval(), network.config.get_text_config()
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        config.pad_token_id, config.use_cache = self._tokenizer.pad_token_id, False
        self._limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**31)
        self._column, self._warned = self._find_label(model.label), False
        self.passes = 0

    @torch.inference_mode()
    def rewards(self, judged: Sequence[Judged]) -> list[float]:
        texts = [one if isinstance(one, str) else self._as_text(one) for one in judged]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        if max(map(len, encoded)) > self._limit and not self._warned:
            self._warned = True
            logger.warning("Some texts are too long for %s, which reads their last %d tokens.", self._name, self._limit)
        rows = [tuple(ids[-self._limit :]) for ids in encoded]
        waiting, found = sorted(set(rows), key=len, reverse=True), dict[tuple[int, ...], float]()
        while waiting:
            count = max(1, self._pass_tokens // max(len(waiting[0]), 1))
            some, waiting = waiting[:count], waiting[count:]
            batch = self._tokenizer.pad({"input_ids": list(map(list, some))}, padding_side="right", return_tensors="pt")
            logits = self._network(**batch.to(self._network.device)).logits
            found |= zip(some, logits[:, self._column].tolist(), strict=True)
            self.passes += 1
        return [found[row] for row in rows]

    def _as_text(self, messages: Judged) -> str:
        if self._tokenizer.chat_template:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False))
        return "\n".join(written(message) for message in messages if isinstance(message, dict))

    def _find_label(self, label: str | None) -> int:
        columns = {str(name).casefold(): int(column) for column, name in self._network.config.id2label.items()}
        if label is None:
            if len(columns) > 1:
                first = self._network.config.id2label[0]
                logger.warning(
                    "As in TRL, %s pays for its first label, %s; `label` chooses another.", self._name, first
                )
            return 0
        if label.casefold() not in columns:
            raise RunError(f"env.options.rewards: {self._name} has no label {label!r}; {suggest(label, columns)}")
        return columns[label.casefold()]

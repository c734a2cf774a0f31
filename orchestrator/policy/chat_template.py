"""The renderer's knowledge of a tokenizer and its chat template.

A prompt only ever grows: a later turn is the earlier ids, the sampled ids, then newly encoded text. So nothing is
tokenized twice, and a template that rewrites history never gets the chance.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from orchestrator.core.errors import RunError
from orchestrator.core.sampling import Tokens

# For base models, which bring no template.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% elif message.role == 'user' %}{{ 'User: ' + message.content + '\\n' }}"
    "{% else %}{{ 'Assistant: ' + message.content + eos_token + '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MARK = "\ue000drillyard\ue001"
_REPLY = f"{_MARK}reply{_MARK}"
_HIDDEN = re.compile(f"{_MARK}([0-9]+){_MARK}")


class ChatTemplate:
    def __init__(self, tokenizer: Any, model_stop_ids: int | Sequence[int] | None = None) -> None:
        self._tokenizer = tokenizer
        if not tokenizer.chat_template:
            tokenizer.chat_template = _PLAIN_TEMPLATE
        special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = sorted(special, key=len, reverse=True)
        self._looks_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")
        self._system_role = self._keeps_system_role()
        declared = [model_stop_ids] if isinstance(model_stop_ids, int) else list(model_stop_ids or ())
        closing = self._encode(self._render("", "a", _REPLY, prompt=False).partition(_REPLY)[2])
        end_of_turn = [token for token in closing if token in special.values()][:1]
        stops = (*end_of_turn, tokenizer.eos_token_id, *declared)
        self.stop_ids: Tokens = tuple(dict.fromkeys(token for token in stops if token is not None))
        """The first of these ends a choice."""
        if not self.stop_ids:
            raise RunError("policy.model: the tokenizer has no end-of-sequence token, so no reply could end")
        # "Assistant:" is followed by " even", while "assistant\n" is followed by "even".
        spaced = self._render("", "a") + " " + _REPLY in self._render("", "a", _REPLY, prompt=False)
        self._reply_prefix = " " if spaced and len(self._encode(" a")) == len(self._encode("a")) else ""
        self.first_turn = lru_cache(4096)(self._first_turn)
        self.choice_ids = lru_cache(4096)(self._choice_ids)
        self._bridge = lru_cache(4096)(self._encode_bridge)

    def next_turn(self, history: Tokens, observation: str) -> Tokens:
        """`history` is the previous prompt followed by the ids that were sampled."""
        bridge = self._bridge(observation)
        if history[-1] in self.stop_ids and self.stop_ids[0] in bridge[:2]:
            bridge = bridge[bridge.index(self.stop_ids[0]) + 1 :]
        return history + bridge

    def decode(self, action: Tokens) -> str:
        ids = action[:-1] if action[-1] in self.stop_ids else action
        return str(self._tokenizer.decode(ids, skip_special_tokens=True)).strip()

    def describe(self) -> dict[str, Any]:
        """What a program needs, besides the chat template, to prompt the model as training did."""
        return {"system_role": self._system_role, "reply_prefix": self._reply_prefix, "stop_ids": self.stop_ids}

    def _first_turn(self, instructions: str, observation: str) -> Tokens:
        return self._encode_rendered(self._render(self._hide(instructions), self._hide(observation)))

    def _choice_ids(self, choice: str) -> Tokens:
        return (*self._encode(self._reply_prefix + choice, as_text=True), self.stop_ids[0])

    def _encode_bridge(self, observation: str) -> Tokens:
        """From the end of one reply to the start of the next."""
        _, found, rest = self._render("", "a", _REPLY, self._hide(observation)).partition(_REPLY)
        if not found:
            raise RunError("policy.model: the chat template drops earlier replies; set policy.history=last")
        return self._encode_rendered(rest)

    def _keeps_system_role(self) -> bool:
        try:
            return _REPLY in self._apply([("system", _REPLY), ("user", "a")], prompt=True)
        except TemplateError:
            return False

    def _render(self, instructions: str, *texts: str, prompt: bool = True) -> str:
        messages = [("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
        if instructions and self._system_role:
            messages.insert(0, ("system", instructions))
        elif instructions:
            messages[0] = ("user", f"{instructions}\n\n{texts[0]}")
        return self._apply(messages, prompt=prompt)

    def _apply(self, messages: list[tuple[str, str]], *, prompt: bool) -> str:
        chat = [{"role": role, "content": content} for role, content in messages]
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=prompt))

    def _hide(self, text: str) -> str:
        """Mark what looks like a special token, so that it is encoded as ordinary text."""
        unmarked = text.replace(_MARK[0], "\ufffd")
        return self._looks_special.sub(lambda match: f"{_MARK}{self._special.index(match[0])}{_MARK}", unmarked)

    def _encode_rendered(self, rendered: str) -> Tokens:
        ids: Tokens = ()
        for index, piece in enumerate(_HIDDEN.split(rendered)):
            ids += self._encode(self._special[int(piece)], as_text=True) if index % 2 else self._encode(piece)
        return ids

    def _encode(self, text: str, *, as_text: bool = False) -> Tokens:
        encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False)
        return tuple(encoded["input_ids"])

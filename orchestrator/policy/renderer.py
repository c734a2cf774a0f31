"""Messages to token ids, and sampled ids back to a reply. Nothing else tokenizes or decodes."""

from collections.abc import Sequence
from functools import lru_cache

from envs.messages import read_reply
from orchestrator.config.schema import PolicyConfig
from orchestrator.core.errors import RunError
from orchestrator.core.sampling import ChatRequest, Choices, Reply, Sampled, SampleRequest, Tokens
from orchestrator.policy.chat_template import ChatTemplate
from orchestrator.policy.prompting import Prompter
from orchestrator.policy.reply_parser import ReplyParser

# No tokenizer packs more than this into a token on average, so longer text is refused unread.
_MAX_CHARACTERS_PER_TOKEN = 64
# Enough of a prompt's end to hold the opening of the model's turn.
_OPENING_TOKENS = 128


class Renderer:
    def __init__(self, template: ChatTemplate, config: PolicyConfig, max_context: int) -> None:
        self.template, self.parser = template, ReplyParser(template)
        self.stop_strings = (*config.stop, *template.stop_strings)
        self._prompter = Prompter(template, append_only=config.history == "full")
        self._max_context, self._max_new_tokens = max_context, config.max_new_tokens
        self._stop_tokens = max((len(stop.encode()) for stop in self.stop_strings), default=0)
        self._choices = lru_cache(1024)(self._encode_choices)

    def render(self, request: ChatRequest) -> SampleRequest | None:
        """None where the prompt leaves no room for a reply."""
        if sum(len(message["content"]) for message in request.shown) > _MAX_CHARACTERS_PER_TOKEN * self._max_context:
            return None
        if request.tools:
            self.parser.check_tools()
        prompt = self._prompter.prompt(request)
        choices = self._choices(request.choices)[0] if request.choices else None
        room = self._max_context - len(prompt)
        if room < (choices.longest if choices else 1):
            return None
        limit = choices.longest if choices else min(room, self._max_new_tokens)
        return SampleRequest(
            prompt=prompt,
            max_tokens=0 if request.values_only else limit,
            stop_ids=self.template.stop_ids,
            has_ended=self._ends_in_a_stop_string if self.stop_strings else None,
            choices=choices,
            seed=request.seed,
            temperature=request.temperature,
            for_learner=request.for_learner,
        )

    def parse(self, request: ChatRequest, sampled: Sampled) -> Reply:
        if request.values_only:
            return Reply("", sampled)
        if request.choices:
            choice = self._choices(request.choices)[1][sampled.action]
            return Reply(choice, sampled, message={"role": "assistant", "content": choice})
        codec, (said, stop) = self.template.codec, self.template.split_stop(sampled.action)
        raw, plain = codec.exact_text(said), self._before_a_stop_string(codec.decode(said))
        kept = self._before_a_stop_string(raw)
        ending = codec.exact_text(stop) if stop else raw[len(kept) :] and " "
        before, content = (
            codec.exact_text(sampled.added[-_OPENING_TOKENS:]),
            plain.removeprefix(self.template.reply_prefix),
        )
        message, malformed = self.parser.parse(before, kept, ending, content, request.tools)
        cut_off = not stop and kept == raw
        return Reply(plain.strip(), sampled, cut_off, message, raw, plain, malformed)

    def demonstrated(self, request: ChatRequest, ids: SampleRequest) -> Reply | None:
        assert request.demonstration is not None
        action = self._spoken(request, request.demonstration)
        if not ids.choices and len(action) > self._max_new_tokens:
            raise RunError(f"warm_start: a reply of the expert's has {len(action)} tokens; raise policy.max_new_tokens")
        if len(action) > ids.max_tokens:
            return None
        allowed = tuple(ids.choices.after(action[:length]) for length in range(len(action))) if ids.choices else None
        return self.parse(request, Sampled(ids.prompt, action, (0.0,) * len(action), allowed))

    def _spoken(self, request: ChatRequest, text: str) -> Tokens:
        """A script's reply, with its thinking and calls in this model's own format."""
        template, message = self.template, read_reply(text)
        as_it_is = {"role": "assistant", "content": text}
        if "tool_calls" in message and not request.tools:
            message = as_it_is
        elif "reasoning_content" in message and not template.knows_thinking:
            thinking = f"<think>{message.pop('reasoning_content')}</think>\n"
            message = message | {"content": thinking + message["content"]} if "tool_calls" in message else as_it_is
        if not request.choices and (message.keys() - as_it_is or any(template.openings(request.template_args))):
            message = template.codec.hidden(message)
            reply = template.spoken(message, request.tools, request.template_args)
            if "tool_calls" in message or message.get("reasoning_content", "") in reply:
                return template.codec.encode(reply, continued=True)
        return template.choice_ids(text)

    def _before_a_stop_string(self, text: str) -> str:
        return min([text, *(text.partition(stop)[0] for stop in self.stop_strings)], key=len)

    def _ends_in_a_stop_string(self, action: Sequence[int]) -> bool:
        end = self.template.codec.exact_text(action[-self._stop_tokens :])
        return any(stop in end for stop in self.stop_strings)

    def _encode_choices(self, choices: tuple[str, ...]) -> tuple[Choices, dict[Tokens, str]]:
        texts = {self.template.choice_ids(choice): choice for choice in choices}
        return Choices(texts), texts

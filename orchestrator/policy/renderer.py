"""Messages to token ids, and sampled ids back to a reply. Nothing else tokenizes or decodes."""

from functools import lru_cache

from orchestrator.core.errors import RunError
from orchestrator.core.sampling import ChatRequest, Choices, Reply, Sampled, SampleRequest, Tokens
from orchestrator.policy.chat_template import ChatTemplate

# No tokenizer packs more than this into a token on average, so longer text is refused unread.
_MAX_CHARACTERS_PER_TOKEN = 64


class Renderer:
    def __init__(self, template: ChatTemplate, max_context: int, max_new_tokens: int) -> None:
        self.template = template
        self._max_context, self._max_new_tokens = max_context, max_new_tokens
        self._choices = lru_cache(1024)(self._encode_choices)

    def render(self, request: ChatRequest) -> SampleRequest | None:
        """None where the prompt leaves no room for a reply."""
        if len(request.instructions) + len(request.text) > _MAX_CHARACTERS_PER_TOKEN * self._max_context:
            return None
        if request.history:
            prompt = self.template.next_turn(request.history, request.text)
        else:
            prompt = self.template.first_turn(request.instructions, request.text)
        choices = self._choices(request.choices)[0] if request.choices else None
        room = self._max_context - len(prompt)
        if room < (choices.longest if choices else 1):
            return None
        limit = choices.longest if choices else min(room, self._max_new_tokens)
        return SampleRequest(
            prompt=prompt,
            max_tokens=0 if request.values_only else limit,
            stop_ids=self.template.stop_ids,
            choices=choices,
            seed=request.seed,
            temperature=request.temperature,
            for_learner=request.for_learner,
        )

    def parse(self, request: ChatRequest, sampled: Sampled) -> Reply:
        action = sampled.action
        if request.values_only:
            return Reply("", sampled)
        text = self._choices(request.choices)[1][action] if request.choices else self.template.decode(action)
        return Reply(text, sampled, cut_off=action[-1] not in self.template.stop_ids)

    def demonstrated(self, request: ChatRequest, ids: SampleRequest) -> Reply | None:
        action = self.template.choice_ids(request.demonstration)
        if not ids.choices and len(action) > self._max_new_tokens:
            raise RunError(f"warm_start: a reply of the expert's has {len(action)} tokens; raise policy.max_new_tokens")
        if len(action) > ids.max_tokens:
            return None
        allowed = tuple(ids.choices.after(action[:length]) for length in range(len(action))) if ids.choices else None
        return self.parse(request, Sampled(ids.prompt, action, (0.0,) * len(action), allowed))

    def _encode_choices(self, choices: tuple[str, ...]) -> tuple[Choices, dict[Tokens, str]]:
        texts = {self.template.choice_ids(choice): choice for choice in choices}
        return Choices(texts), texts

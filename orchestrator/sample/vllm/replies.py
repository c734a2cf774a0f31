"""Draw a reply from a server, in as many requests as it takes."""

from typing import Any

from orchestrator.core.sampling import Choices, Sampled, SampleRequest, Tokens
from orchestrator.core.seeds import derive_seed
from orchestrator.sample.vllm.engine import Engine

# A server that we did not start may have taken other defaults from its model.
_PLAIN_SAMPLING = {"min_p": 0, "repetition_penalty": 1, "ignore_eos": True, "logprobs": 0}
_MOST_STOP_STRINGS = 4  # that vLLM takes


async def draw_reply(engine: Engine, request: SampleRequest) -> Sampled:
    return await (_choice(engine, request, request.choices) if request.choices else _free_text(engine, request))


async def _free_text(engine: Engine, request: SampleRequest) -> Sampled:
    """The server's stop strings only save work. Where a reply ends is decided here, as it is natively."""
    action: list[int] = []
    logprobs: list[float] = []
    strings = request.stop_strings[:_MOST_STOP_STRINGS]
    stops = {"stop_token_ids": request.stop_ids, "stop": strings, "skip_special_tokens": False}
    while True:
        more = await _draw(engine, request, tuple(action), max_tokens=request.max_tokens - len(action), **stops)
        for token, logprob in more:
            action.append(token)
            logprobs.append(logprob)
            if request.is_whole(action):
                return Sampled(request.prompt, tuple(action), tuple(logprobs))


async def _choice(engine: Engine, request: SampleRequest, choices: Choices) -> Sampled:
    """A request takes one set of allowed tokens, so there is one for each fork of the trie."""
    action, logprobs, allowed = Tokens(), list[float](), list[Tokens]()
    while options := choices.after(action):
        forced = [(options[0], 0.0)] if len(options) == 1 else []
        for token, logprob in forced or await _draw(engine, request, action, max_tokens=1, allowed_token_ids=options):
            action += (token,)
            logprobs.append(logprob)
            allowed.append(options)
    return Sampled(request.prompt, action, tuple(logprobs), tuple(allowed))


async def _draw(engine: Engine, request: SampleRequest, so_far: Tokens, **fields: Any) -> list[tuple[int, float]]:
    """Fewer tokens, or none, where the server was paused."""
    seed = derive_seed(request.seed, len(so_far)) % 2**63
    own = {"prompt": request.prompt + so_far, "temperature": request.temperature, "seed": seed}
    own |= {"top_p": request.top_p, "top_k": request.top_k}
    choice = await engine.complete(_PLAIN_SAMPLING | own | fields)
    tokens = choice["token_ids"] or []
    return list(zip(tokens, choice["logprobs"]["token_logprobs"], strict=True)) if tokens else []

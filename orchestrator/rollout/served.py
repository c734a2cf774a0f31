"""Use a model behind an OpenAI-compatible server as the policy. It gives no token ids, so it cannot be trained."""

import asyncio
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from tenacity import AsyncRetrying, RetryError, retry_if_result, stop_after_attempt

from envs.harness import Request
from envs.messages import Message, tool_call, with_instructions
from envs.runtime.errors import is_outage
from orchestrator.config.schema import PolicyConfig, Recipe
from orchestrator.core.errors import RunError, UsageError, suggest
from orchestrator.core.sampling import Chat, Reply
from orchestrator.rollout.agents import ModelAgent, turn_seed
from orchestrator.rollout.player import Agent
from orchestrator.rollout.rollout import Rollout

if TYPE_CHECKING:
    import openai

RETRIES = 4
_MAX_REQUESTS_PER_WORKER = 32
_KEY, _OPENAI_KEY = "DRILLYARD_POLICY_KEY", "OPENAI_API_KEY"
_OPENAI_URL = "https://api.openai.com/v1"
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum (model|context) length|max_model_len", re.IGNORECASE)


@dataclass(frozen=True)
class Server:
    """The base URL of an OpenAI-compatible server, with its API key and the time limit for one request."""

    url: str
    key: str = field(repr=False)
    timeout_s: float
    named_by: str
    """The option or recipe key that names it, with which its errors begin."""

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments with which to create an `openai` client for this server."""
        import openai

        key, headers = self.key or "none", {"Connection": "close"}  # A worker never closes its client.
        withheld = {}
        if not _is_openai(self.url):  # The client would otherwise send the user's OpenAI account and headers there.
            own = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
            withheld = dict.fromkeys(filter(None, ["OpenAI-Organization", "OpenAI-Project", *own]), openai.omit)
            headers["Authorization"] = f"Bearer {key}"
        settings = {"timeout": self.timeout_s, "max_retries": RETRIES, "default_headers": withheld | headers}
        return {"base_url": self.url, "api_key": key, **settings}

    def describe_error(self, error: Exception) -> str:
        """Return the server's URL and an error's text for a message, with the API key masked."""
        text = f"{error}" + (f" ({error.__cause__})" if error.__cause__ and str(error.__cause__) else "")
        return f"{self.url}: {(text.replace(self.key, '[the key]') if self.key else text)[:1000]}"


def _is_openai(url: str) -> bool:
    """Return whether a URL is on the server that the user's `OPENAI_*` environment variables are meant for."""
    return urlsplit(url.lower())[:2] == urlsplit((os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL).lower())[:2]


def _key_for(url: str, named_by: str) -> str:
    name = _OPENAI_KEY if _is_openai(url) and not os.environ.get(_KEY) else _KEY
    if not re.fullmatch(r"[!-~]*", key := os.environ.get(name, "").strip()):
        raise UsageError(f"{named_by}: {name} holds a space or another character that cannot be part of an API key")
    return key


def served_agent(policy: str, recipe: Recipe, like: ModelAgent, named_by: str) -> "ServedAgent":
    """Return an agent that plays with the server in `policy`, which is `URL` or `URL#MODEL`.

    It samples with the same settings as the agent `like`. The model's name may be left out if the server lists only
    one.
    """
    url, _, model = policy.partition("#")
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError as error:
        raise UsageError(f"{named_by}: that is not a valid URL: {error}") from None
    if "@" in parts.netloc or parts.query:
        raise UsageError(f"{named_by}: give the URL without a password or a query, and put the server's key in {_KEY}")
    url = url.rstrip("/").removesuffix("/chat/completions") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
    server = Server(url, _key_for(url, named_by), recipe.cluster.actor_timeout_s, named_by)
    owners = _models(server, needed=not model)
    if not model and len(owners) != 1:
        raise UsageError(f"{named_by} {url}: name the model, as {url}#MODEL; {suggest('', list(owners)[:20])}")
    model = unquote(model) or next(iter(owners))
    return ServedAgent(server, model, owners.get(model) in ("vllm", "drillyard"), like, recipe.policy)


def _models(server: Server, *, needed: bool) -> dict[str, str]:
    """Return the owner of each model that a server lists. Having no list is an error only if one is `needed`."""
    import openai

    try:
        with openai.OpenAI(**server.arguments()) as client:
            return {one.id: one.owned_by for one in client.models.list()}
    except openai.APIConnectionError as error:
        raise RunError(
            f"{server.named_by}: no answer in {RETRIES + 1} tries from {server.describe_error(error)}"
        ) from None
    except (openai.APIError, AttributeError, TypeError, ValueError) as error:
        if not needed:
            return {}
        raise UsageError(
            f"{server.named_by}: cannot list the models of {server.describe_error(error)}. "
            f"If it needs a key, set {_KEY}"
        ) from None


@cache
def _connection(server: Server, loop: asyncio.AbstractEventLoop) -> "tuple[openai.AsyncOpenAI, asyncio.Semaphore]":
    import openai

    return openai.AsyncOpenAI(**server.arguments()), asyncio.Semaphore(_MAX_REQUESTS_PER_WORKER)


@dataclass(frozen=True)
class ServedAgent(Agent):
    """An agent that gets each reply from the Chat Completions API of a remote server."""

    server: Server
    model: str
    restricts_choices: bool
    """Whether the server can be made to reply with one of a list of choices, as vLLM and `drillyard serve` can."""
    like: ModelAgent
    """The local agent whose temperature, seed and other sampling settings are used."""
    policy: PolicyConfig

    async def act(self, rollouts: list[Rollout], chat: Chat) -> list[Reply | None]:
        """Return the server's reply for each episode, or None where its prompt is too long. `chat` is not used."""
        return list(await asyncio.gather(*map(self._reply, rollouts)))

    async def _reply(self, rollout: Rollout) -> Reply | None:
        """Request the next reply of one episode.

        An error that this request may have caused fails its episode, and an outage leaves the episode out. An error
        that every request would meet, such as a wrong key, ends the run.
        """
        import openai

        client, slots = _connection(self.server, asyncio.get_running_loop())
        try:
            request = self._request(rollout)
            retrying = AsyncRetrying(retry=retry_if_result(_is_broken_off), stop=stop_after_attempt(RETRIES + 1))
            seeds = count(request["seed"])  # With the same seed, the reply might break off again.

            async def complete() -> Any:
                async with slots:
                    return await client.chat.completions.create(**request | {"seed": next(seeds) % 2**31})

            completion: Any = await retrying(complete)
            reply, usage = _read(completion.choices[0], rollout.observation.choices), completion.usage
            return replace(reply, usage=(usage.prompt_tokens or 0, usage.completion_tokens or 0)) if usage else reply
        except RetryError as error:
            reason = error.last_attempt.result().choices[0].finish_reason
            broken = f"{self.server.url} broke off a reply {RETRIES + 1} times, with the finish_reason {reason}"
            return Reply("", error=broken, outage=True)
        except openai.APIStatusError as error:
            if error.status_code in (401, 403, 404, 405):
                raise RunError(
                    f"{self.server.named_by}: {self.server.describe_error(error)}. If it needs a key, set {_KEY}"
                ) from None
            too_long = error.status_code in (400, 413) and _TOO_LONG.search(str(error))
            return None if too_long else Reply("", error=self.server.describe_error(error), outage=is_outage(error))
        except openai.APITimeoutError as error:
            return Reply("", error=f"{self.server.describe_error(error)} (cluster.actor_timeout_s)", outage=True)
        except openai.APIConnectionError as error:
            raise RunError(
                f"{self.server.named_by}: no answer in {RETRIES + 1} tries from {self.server.describe_error(error)}"
            ) from None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            return Reply("", error=f"the response held no chat completion, from {self.server.describe_error(error)}")

    def _request(self, rollout: Rollout) -> dict[str, Any]:
        seen, policy = rollout.observation, self.policy
        asked = seen if isinstance(seen, Request) else Request(conversation=self._conversation(rollout))
        messages, choices = list(asked.conversation), list(seen.choices or ())
        if choices and not self.restricts_choices:
            offer = f"\n\nReply with exactly one of: {', '.join(choices)}"
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + offer}
        # OpenAI's newer models refuse `max_tokens`, which is the name that all other servers know.
        limit = "max_completion_tokens" if urlsplit(self.server.url).hostname == "api.openai.com" else "max_tokens"
        longest = max((len(choice.encode()) + 1 for choice in choices), default=0)
        extras = {
            "chat_template_kwargs": {**policy.template_args, **rollout.template_args},
            "structured_outputs": choices and self.restricts_choices and {"choice": choices},
            "top_k": self.like.top_k,
        }
        optional = {
            "tools": list(rollout.tools),
            "tool_choice": _tool_choice(asked.must_call, len(rollout.tools)),
            "top_p": self.like.top_p < 1 and self.like.top_p,
            "stop": [*policy.stop, *asked.stop],
            "extra_body": {key: value for key, value in extras.items() if value},
        }
        return {
            **{key: value for key, value in optional.items() if value},
            **({"parallel_tool_calls": False} if asked.one_call and rollout.tools else {}),
            "model": self.model,
            "messages": _with_call_ids(messages),
            "temperature": self.like.temperature,
            "seed": turn_seed(self.like.seed, rollout) % 2**31,
            limit: max(longest, min(policy.max_new_tokens, asked.max_tokens or policy.max_new_tokens)),
        }

    def _conversation(self, rollout: Rollout) -> tuple[Message, ...]:
        messages: list[Message] = []
        for turn in () if self.like.history == "last" else rollout.turns:
            messages += turn.messages or [{"role": "user", "content": turn.observation}]
            messages.append(turn.message or {"role": "assistant", "content": turn.action})
        return with_instructions(rollout.instructions, [*messages, *rollout.observation.as_messages()])


def _is_broken_off(completion: Any) -> bool:
    return completion.choices[0].finish_reason in ("abort", "error")


def _tool_choice(names: Sequence[str], offered: int) -> str | Mapping[str, Any] | None:
    if not names:
        return None
    return "required" if len(names) == offered else {"type": "function", "function": {"name": names[0]}}


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Return messages in the API's format, in which each tool result names the id of its call.

    Results are taken to be in the order of their calls. Ids have nine letters and digits, since Mistral's servers
    accept no others.
    """
    sent: list[Message] = []
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            unanswered = [f"c{place:05d}{number:03d}" for number in range(len(calls))]
            spelt = [one | {"arguments": json.dumps(one["arguments"], ensure_ascii=False)} for one in calls]
            pairs = zip(unanswered, spelt, strict=True)
            message = message | {"tool_calls": [{"id": key, "type": "function", "function": one} for key, one in pairs]}
        elif message["role"] == "tool" and unanswered:
            message = {"role": "tool", "tool_call_id": unanswered.pop(0), "content": message["content"]}
        elif message["role"] == "tool":  # The API refuses a tool result that answers no call.
            message = {"role": "user", "content": message["content"]}
        sent.append(message)
    return sent


def _read(choice: Any, choices: Sequence[str] | None) -> Reply:
    received, malformed = choice.message, False
    message: Message = {"role": "assistant", "content": (received.content or "").encode(errors="replace").decode()}
    if choices:
        return _chosen(message["content"], choices)
    if thinking := getattr(received, "reasoning_content", None) or getattr(received, "reasoning", None):
        message["reasoning_content"] = thinking.encode(errors="replace").decode()
    try:
        calls = [tool_call(call.function.to_dict()) for call in received.tool_calls or ()]
    except ValueError:
        calls, malformed = [], True
        message["content"] += "".join(
            f"<tool_call>{json.dumps(call.function.to_dict())}</tool_call>" for call in received.tool_calls
        )
    message |= {"tool_calls": calls} if calls else {}
    text = message["content"]
    return Reply(text.strip(), None, choice.finish_reason == "length", message, text, text, malformed)


def _chosen(text: str, choices: Sequence[str]) -> Reply:
    """Return the choice that the text equals or, failing that, the only one that it mentions; or else an error."""
    alike = [one for one in choices if one.casefold() == text.strip().casefold()]
    named = [one for one in choices if re.search(rf"(?<!\w){re.escape(one)}(?!\w)", text, re.IGNORECASE)]
    if len(found := [one for one in alike if one == text.strip()] or alike or named) != 1:
        return Reply("", error=f"the served model's reply {text[:200]!r} is not one of the choices")
    return Reply(found[0], message={"role": "assistant", "content": found[0]})

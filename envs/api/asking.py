"""What an agent asks for and is told, whichever of the APIs it speaks."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envs.messages import Message, checked_messages
from envs.tools import Schema

MODEL = "policy"
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1000

# The recipe decides how tokens are drawn, since the learner must know that distribution.
_OVERRIDDEN = (
    "model",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
_FOR_BILLING = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_SHARED = ("tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options", "chat_template_kwargs")

Body = Mapping[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.param, self.code = status, param, code


@dataclass(frozen=True, kw_only=True)
class Ask:
    sent: Sequence[Message]
    """In the shape of the chat API."""
    messages: tuple[Message, ...]
    """In the shape that chat templates take."""
    tools: tuple[Schema, ...]
    must_call: tuple[str, ...]
    one_call: bool
    template_args: Mapping[str, Any]
    stop: tuple[str, ...]
    max_tokens: int | None


@dataclass(frozen=True)
class Answer:
    turn: int
    message: Message
    cut_off: bool
    prompt_tokens: int
    reply_tokens: int

    @property
    def calls(self) -> list[tuple[str, str, str]]:
        """Each one's id, name and arguments as JSON."""
        functions = [call["function"] for call in self.message.get("tool_calls", ())]
        return [
            (f"call_{self.turn}_{number}", one["name"], json.dumps(one["arguments"], ensure_ascii=False))
            for number, one in enumerate(functions)
        ]


def refused(param: str, why: str) -> ApiError:
    return ApiError(400, why, param, "unsupported_parameter")


def invalid(param: str, why: str) -> ApiError:
    return ApiError(400, why, param, "invalid_value")


def check_fields(body: Body, honoured: Collection[str], only_as: Mapping[str, Collection[Any]]) -> None:
    """`only_as` has the values at which a field asks for nothing."""
    for name, value in body.items():
        if name in (*honoured, *_SHARED, *_OVERRIDDEN, *_FOR_BILLING) or value in (None, False, [], {}):
            continue
        if value not in only_as.get(name, ()):
            raise refused(name, f"this endpoint cannot honour {json.dumps(value)[:80]}; leave the field out")


def typed(body: Body, name: str, kind: type, default: Any) -> Any:
    if (value := body.get(name)) is None:
        return default
    if type(value) is not kind:
        raise invalid(name, f"should be of the type {kind.__name__}, not {type(value).__name__}")
    return value


def read_ask(body: Body, sent: list[Any], where: str, limit: str) -> Ask:
    """`where` and `limit` are this API's names for the messages and for the most tokens."""
    tools = tuple(map(_tool, typed(body, "tools", list, [])))
    shown, must_call = _chosen(body.get("tool_choice"), tools)
    if (max_tokens := typed(body, limit, int, None)) is not None and max_tokens < 1:
        raise invalid(limit, "should be at least 1")
    try:
        messages = _for_a_template(sent)
    except (TypeError, ValueError) as error:
        raise invalid(where, str(error)) from None
    return Ask(
        sent=sent,
        messages=messages,
        tools=shown,
        must_call=must_call,
        one_call=not typed(body, "parallel_tool_calls", bool, True),
        template_args=typed(body, "chat_template_kwargs", dict, {}),
        stop=_stop_strings(body.get("stop")),
        max_tokens=max_tokens,
    )


def _tool(given: Any) -> Schema:
    """The chat API nests what the Responses API spells flat."""
    if not isinstance(given, dict) or given.get("type") != "function":
        raise refused("tools", "only tools of the type `function` are supported")
    function = given.get("function", given)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise invalid("tools", "a function needs a name")
    kept = {key: value for key, value in function.items() if key not in ("type", "strict") and value is not None}
    return {"type": "function", "function": kept}


def _chosen(choice: Any, tools: tuple[Schema, ...]) -> tuple[tuple[Schema, ...], tuple[str, ...]]:
    """The tools to show, and those of which one must be called."""
    names = tuple(tool["function"]["name"] for tool in tools)
    match choice:
        case None | "auto":
            return tools, ()
        case "none":
            return (), ()
        case "required" if names:
            return tools, names
        case {"type": "function", "function": {"name": name}} | {"type": "function", "name": name} if name in names:
            return tools, (name,)
    raise invalid("tool_choice", "should be auto or none or, with tools, required or one of their functions")


def _stop_strings(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given or []
    if not isinstance(stops, list) or not all(isinstance(one, str) and len(one) <= MAX_STOP_LENGTH for one in stops):
        raise invalid("stop", f"should be strings of at most {MAX_STOP_LENGTH} characters")
    if len(stops) > MAX_STOP_STRINGS:
        raise invalid("stop", f"should be at most {MAX_STOP_STRINGS} strings")
    return tuple(filter(None, stops))


def _for_a_template(sent: Sequence[Any]) -> tuple[Message, ...]:
    """Ids and the clients' own keys are left out, so that a reply that comes back equals the one that was sampled."""
    messages = checked_messages(list(map(_with_content, sent)), own_roles=False)
    for message in messages:
        kept = ("role", "content", "reasoning_content", "tool_calls", *["name"] * (message["role"] != "assistant"))
        for key in message.keys() - kept:
            del message[key]
        for call in message.get("tool_calls", ()):
            call.pop("id", None)
        if not isinstance(message.get("name", ""), str):
            raise ValueError("a message's name should be text")
    return messages


def _with_content(message: Any) -> Any:
    """Clients send an empty reply back with null as its content."""
    if not isinstance(message, dict):
        return message
    return {"content": ""} | {key: value for key, value in message.items() if value is not None}

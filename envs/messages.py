"""Messages in the shape that transformers' chat templates take, and their plain-text forms."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]

_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> tuple[Message, ...]:
    """A copy that holds JSON's types alone, with every `content` as one string."""
    if isinstance(messages, str | Mapping) or not messages:
        raise ValueError("messages should be a list of mappings with role and content")
    return tuple(map(_checked, messages))


def transcript(messages: Sequence[Message]) -> str:
    """For people and scripts. A user's message alone needs no role."""
    if [message["role"] for message in messages] == ["user"]:
        return str(messages[0]["content"])
    return "\n".join(f"{message['role']}: {written(message)}" for message in messages)


def with_instructions(instructions: str, messages: Sequence[Message]) -> tuple[Message, ...]:
    """They come first in the system message."""
    if not instructions:
        return tuple(messages)
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return {"role": "system", "content": "\n\n".join(filter(None, [instructions, *own]))}, *messages[len(own) :]


def written(message: Message) -> str:
    """Thinking and calls in Hermes' style, which `read_reply` reads."""
    thinking = message.get("reasoning_content")
    calls = [
        f"<tool_call>{json.dumps(call.get('function', call), ensure_ascii=False)}</tool_call>"
        for call in message.get("tool_calls") or ()
    ]
    return "\n".join(filter(None, [thinking and f"<think>{thinking}</think>", message.get("content"), *calls]))


def read_reply(text: str) -> Message:
    """What a script or a person wrote. With a malformed call, all of it stays text."""
    thinking = _THINKING.match(text)
    rest = text[thinking.end() :] if thinking else text
    try:
        calls = [tool_call(json.loads(body)) for body in _CALL.findall(rest)]
    except (ValueError, RecursionError):
        calls = []
    message: Message = {"role": "assistant", "content": (_CALL.sub("", rest) if calls else rest).strip()}
    if thinking:
        message["reasoning_content"] = thinking[1].strip()
    return message | {"tool_calls": calls} if calls else message


def tool_call(function: object) -> dict[str, Any]:
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise ValueError("a tool call needs a name")
    if "parameters" in function and "arguments" not in function:
        raise ValueError("a tool call has `arguments`, not `parameters`")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("a tool call's arguments should be a mapping")
    json.dumps([name, arguments], ensure_ascii=False).encode()  # JSON can spell a lone surrogate
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _checked(message: Mapping[str, Any]) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message should be a mapping with role and content, not {str(message)[:60]!r}")
    # Parquet fills in a null for each key that any other message has.
    given = {key: value for key, value in message.items() if value is not None}
    if "content" not in given and "tool_calls" not in given:
        raise ValueError(f"a message of the {message['role']} has no content")
    given["content"] = _text(given.get("content", ""))
    if calls := given.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise ValueError(f"a message's tool_calls should be a list of mappings, not {str(calls)[:60]!r}")
        given["tool_calls"] = [call | tool_call(call.get("function", call)) for call in calls]
    return dict(json.loads(json.dumps(given, ensure_ascii=False).encode()))


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise ValueError(f"a message's content should be text, not {type(content).__name__}")
    for part in content:
        if (kind := part.get("type", "text")) != "text":
            raise ValueError(f"a message holds a part of the type {kind!r}; images, audio and video are not supported")
        if not isinstance(part.get("text"), str):
            raise ValueError("a part of a message's content has no `text`")
    return "".join(part["text"] for part in content)

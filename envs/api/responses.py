"""The stateless part of `/v1/responses`: every request brings its whole input."""

import json
import time
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from openai.types.responses import Response

from envs.api.asking import MODEL, Answer, Ask, Body, check_fields, invalid, read_ask, refused, typed
from envs.messages import Message

_ONLY_AS: dict[str, list[Any]] = {
    "text": [{"format": {"type": "text"}}],
    "truncation": ["disabled"],
    "include": [["reasoning.encrypted_content"]],  # thinking comes back in plain text, which serves the same end
}
_Item = dict[str, Any]


def read(body: Body) -> Ask:
    check_fields(body, ("input", "instructions", "max_output_tokens"), _ONLY_AS)
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else typed(body, "input", list, [])
    system = [{"role": "system", "content": text}] if (text := typed(body, "instructions", str, "")) else []
    try:
        return read_ask(body, system + _messages(items), "input", "max_output_tokens")
    except (AttributeError, KeyError, TypeError) as error:
        raise invalid("input", f"an item is malformed ({type(error).__name__}: {error})") from None


def whole(body: Body, answer: Answer) -> str:
    return json.dumps(_response(body, answer))


def streamed(body: Body, answer: Answer) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_events(_response(body, answer))):
        event = {"type": f"response.{kind}", "sequence_number": number} | fields
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _messages(items: list[_Item]) -> list[Message]:
    """One reply is spread over items: its thinking, its text, and then its calls."""
    messages: list[Message] = []

    def reply(*without: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type", "message"):
            case "reasoning":
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = _text(item.get("content"))
            case "message" if item["role"] == "assistant":
                reply("content", "tool_calls")["content"] = _text(item["content"])
            case "message":
                messages.append({"role": item["role"], "content": _text(item["content"])})
            case "function_call":
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _text(item["output"])})
            case other:
                raise refused("input", f"items of the type {other!r} are not supported; send the whole conversation")
    return [{"content": None} | message for message in messages]


def _text(content: str | list[_Item] | None) -> str:
    if isinstance(content, str):
        return content
    for part in content or ():
        if "text" not in part:
            raise refused("input", f"parts of the type {part['type']!r} are not supported; only text is")
    return "".join(part["text"] for part in content or ())


def _response(body: Body, answer: Answer) -> _Item:
    # The Agents SDK raises on an incomplete response, so a client that named no limit gets only the details.
    cut_off = answer.cut_off and body.get("max_output_tokens") is not None
    fields: _Item = {
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": str(body.get("model") or MODEL),
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
        "error": None,
        "output": list(_output(answer)),
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.reply_tokens,
        },
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
    }
    return Response.construct(**fields).to_dict(mode="json", warnings=False)


def _output(answer: Answer) -> Iterator[_Item]:
    message, turn = answer.message, answer.turn
    if thinking := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": thinking}]
        yield {"type": "reasoning", "id": f"rs_{turn}", "summary": [], "content": content}
    if message["content"] or not answer.calls:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        status = "incomplete" if answer.cut_off else "completed"
        yield {"type": "message", "id": f"msg_{turn}", "role": "assistant", "status": status, "content": [part]}
    for call_id, name, arguments in answer.calls:
        function = {"call_id": call_id, "name": name, "arguments": arguments}
        yield {"type": "function_call", "id": f"fc_{call_id}", "status": "completed"} | function


def _events(response: _Item) -> Iterator[tuple[str, _Item]]:
    begun: _Item = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield from ((kind, {"response": begun}) for kind in ("created", "in_progress"))
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: _Item = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
        for number, part in enumerate(item.get("content", ())):
            within = place | {"content_index": number}
            yield "content_part.added", within | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", within | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", within | {"text": part["text"], "logprobs": []}
            yield "content_part.done", within | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}

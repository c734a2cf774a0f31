"""`/v1/chat/completions`. The model's reply is whole before any of it is streamed."""

import time
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from envs.api.asking import MODEL, Answer, Ask, Body, check_fields, read_ask, typed

_ONLY_AS: dict[str, list[Any]] = {
    "n": [1],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


def read(body: Body) -> Ask:
    check_fields(body, ("messages", "stop", "max_tokens", "max_completion_tokens"), _ONLY_AS)
    typed(body, "stream_options", dict, {})
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    return read_ask(body, typed(body, "messages", list, []), "messages", limit)


def whole(body: Body, answer: Answer) -> str:
    choice = {"index": 0, "message": _message(answer), "finish_reason": _finish_reason(answer), "logprobs": None}
    fields = _header(body) | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
    return ChatCompletion.model_validate(fields).to_json(indent=None)


def streamed(body: Body, answer: Answer) -> Iterator[str]:
    header, message = _header(body) | {"object": "chat.completion.chunk"}, _message(answer)
    calls = [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(message.pop("tool_calls", ()))]
    choices: list[dict[str, Any]] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in (message, *calls)]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)})
    chunks: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(answer)})
    for chunk in chunks:
        yield f"data: {ChatCompletionChunk.model_validate(header | chunk).to_json(indent=None)}\n\n"
    yield "data: [DONE]\n\n"


def _header(body: Body) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": str(body.get("model") or MODEL)}


def _message(answer: Answer) -> dict[str, Any]:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in answer.calls
    ]
    return answer.message | ({"content": answer.message["content"] or None, "tool_calls": calls} if calls else {})


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_off else "tool_calls" if answer.calls else "stop"


def _usage(answer: Answer) -> dict[str, int]:
    prompt, reply = answer.prompt_tokens, answer.reply_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}

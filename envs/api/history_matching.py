"""Find the model's earlier replies in the conversations that an agent sends, so that they keep their sampled tokens."""

import hashlib
import json
from typing import Any

from envs.api.protocol import ChatInput, ChatOutput
from envs.base import Action
from envs.harness import Request
from envs.messages import Message


class HistoryMatcher:
    """Works out which earlier turns of an episode each new request repeats or continues.

    It keeps every reply, but only a digest of each request.
    """

    def __init__(self) -> None:
        self._replies: list[Message] = []
        self._turn_by_reply: dict[bytes, int] = {}
        self._turn_by_context: dict[tuple[bytes, bytes], int] = {}
        self._last_context = b""

    @property
    def turns(self) -> int:
        """Return how many replies have been recorded."""
        return len(self._replies)

    def observe(self, chat_input: ChatInput) -> Request:
        """Return a request as an observation, which says where its messages repeat earlier replies of the model."""
        conversation, matched_turns = list(chat_input.messages), {}
        follows, start = None, 0
        context = _digest([chat_input.tools, chat_input.template_args])
        for position, message in enumerate(chat_input.messages):
            if message["role"] == "assistant" and position < len(conversation) - 1:
                digest = _reply_digest(message)
                if (context, digest) in self._turn_by_context:
                    follows, start = self._turn_by_context[context, digest], position + 1
                    matched_turns[position] = follows
                elif digest in self._turn_by_reply:
                    matched_turns[position] = self._turn_by_reply[digest]
                if position in matched_turns:
                    conversation[position] = _as_sampled(message, self._replies[matched_turns[position]])
            context = _digest([context.hex(), conversation[position]])
        self._last_context = context
        return Request(
            messages=conversation[start:],
            template_args=chat_input.template_args,
            conversation=tuple(conversation),
            matched_turns=matched_turns,
            follows=follows,
            tools=chat_input.tools,
            must_call=chat_input.must_call,
            one_call=chat_input.one_call,
            stop=chat_input.stop,
            max_tokens=chat_input.max_tokens,
        )

    def answer(self, chat_input: ChatInput, action: Action) -> ChatOutput:
        """Record the model's action as the reply to the request that was observed last, and return it as an output."""
        message, turn = _reply_message(action, chat_input), self.turns
        self.add(message, altered="tool_calls" in message and message != action.message)
        stopped_at = min((stop for stop in chat_input.stop if stop in action.raw), key=action.raw.find, default=None)
        return ChatOutput(turn, message, action.cut_off, *action.usage, stopped_at)

    def add(self, reply: Message, *, altered: bool) -> None:
        """Record the reply to the request that was observed last.

        An `altered` reply, such as one that lost its second tool call, is not what the model sampled, so later requests
        are never matched to it.
        """
        if not altered:
            digest = _reply_digest(reply)
            self._turn_by_reply[digest] = self._turn_by_context[self._last_context, digest] = self.turns
        self._replies.append(reply)


def _reply_message(action: Action, chat_input: ChatInput) -> Message:
    """Return the reply as a message that the request allows.

    If it offered no tools, a tool call stays text. If it accepts only one call, it gets the first.
    """
    message = action.message
    if "tool_calls" in message and not chat_input.tools:
        return {"role": "assistant", "content": action.plain}
    return (
        message | {"tool_calls": message["tool_calls"][:1]}
        if "tool_calls" in message and chat_input.one_call
        else message
    )


def _reply_digest(message: Message) -> bytes:
    """Return a digest of a reply that ignores outer whitespace and the order of arguments, which agents change."""
    return _digest([message["content"].strip(), message.get("tool_calls", [])], sort_keys=True)


def _as_sampled(sent_back: Message, reply: Message) -> Message:
    """Return the sampled reply with only the reasoning that the agent sent back, as any other server would see it."""
    thinking = sent_back.get("reasoning_content", "")
    if thinking.strip() == reply.get("reasoning_content", "").strip():
        return reply
    without_thinking = {key: value for key, value in reply.items() if key != "reasoning_content"}
    return without_thinking | {"reasoning_content": thinking} if thinking else without_thinking


def _digest(value: Any, *, sort_keys: bool = False) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=sort_keys).encode(), digest_size=16).digest()

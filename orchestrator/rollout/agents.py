"""The agents that choose replies: the model, the environment's expert, and simple scripts."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from envs.harness import Request
from orchestrator.core.episodes import Turn
from orchestrator.core.sampling import Chat, ChatRequest, Exchange, History, Reply, Tokens
from orchestrator.core.seeds import derive_seed
from orchestrator.rollout.player import Agent
from orchestrator.rollout.rollout import Rollout


@dataclass(frozen=True, kw_only=True)
class ModelAgent(Agent):
    """An agent that samples each reply from the language model.

    `history` is as `policy.history`. With `for_learner`, the replies will be trained on.
    """

    seed: int
    temperature: float
    history: Literal["template", "full", "last"]
    for_learner: bool = False
    top_p: float = 1.0
    top_k: int = 0
    steps_done: int | None = None
    opponent: str = ""
    """The opponent whose weights are sampled from, if it is not the policy."""

    async def act(self, rollouts: list[Rollout], chat: Chat) -> list[Reply | None]:
        """Sample the next reply of every episode in one call to `chat`. None means that the prompt is too long."""
        requests = [self._request(rollout) for rollout in rollouts]
        return list(map(self._chained, rollouts, requests, await chat(requests)))

    async def finish(self, rollouts: list[Rollout], chat: Chat) -> None:
        """If the model has a critic, ask it for the values of the states at which episodes were cut off."""
        valued = [one for one in rollouts if one.may_bootstrap and (last := one.turns[-1].completion) and last.values]
        replies = await chat([replace(self._request(one), values_only=True) for one in valued]) if valued else []
        for rollout, reply in zip(valued, replies, strict=True):
            rollout.final_values = reply.completion.values if reply and reply.completion else ()

    def _chained(self, rollout: Rollout, request: ChatRequest, reply: Reply | None) -> Reply | None:
        """Add the reply to the episode's history, and link its token ids to the turn that it continues."""
        if reply is None or reply.completion is None:
            return reply
        seen, followed = rollout.observation, -1
        if isinstance(seen, Request):
            followed = followed if seen.follows is None else seen.follows
        elif self.history == "last":
            return reply
        else:
            rollout.history = request.history_after(reply)
        previous = rollout.turns[followed].completion if rollout.turns else None
        return replace(reply, completion=reply.completion.following(previous)) if previous else reply

    def _request(self, rollout: Rollout) -> ChatRequest:
        seen, choices = rollout.observation, rollout.observation.choices
        request = ChatRequest(
            messages=seen.as_messages(),
            instructions="" if rollout.history.exchanges else rollout.instructions,
            tools=rollout.tools,
            template_args=rollout.template_args,
            choices=tuple(choices) if choices else None,
            history=rollout.history,
            seed=turn_seed(self.seed, rollout),
            group=derive_seed(rollout.task.seed),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            for_learner=self.for_learner,
            opponent=self.opponent,
        )
        return as_asked(request, seen, rollout.turns) if isinstance(seen, Request) else request


def as_asked(request: ChatRequest, asked: Request, turns: Sequence[Turn | Reply]) -> ChatRequest:
    """Use the history that an agent program sent, with the sampled ids wherever it repeats the model's replies."""
    exchanges: list[Exchange] = []
    tokens, start, conversation, keeps_calls = Tokens(), 0, asked.conversation, False
    for place, number in asked.matched_turns.items():
        turn = turns[number]
        assert turn.completion is not None
        exchanges.append(Exchange(conversation[start:place], conversation[place], turn.completion.reply, False))
        start = place + 1
        if start + len(asked.messages or ()) == len(conversation) and place == max(asked.matched_turns):
            tokens = turn.completion.prompt + turn.completion.tokens
            keeps_calls = "tool_calls" in conversation[place] and conversation[place] == turn.message
    return replace(
        request,
        messages=conversation[start:],
        history=History(tokens, tuple(exchanges)),
        keeps_calls=keeps_calls,
        must_call=asked.must_call,
        stop=asked.stop,
        max_tokens=asked.max_tokens,
    )


class DemonstrationAgent(ModelAgent):
    """An agent that plays the expert's actions, encoded as the token ids that the model would have sampled."""

    async def act(self, rollouts: list[Rollout], chat: Chat) -> list[Reply | None]:
        """Have the model encode the expert's next action in every episode. An expert that raises fails its episode."""
        requests = {}
        for index, rollout in enumerate(rollouts):
            with rollout.recording_failure():
                requests[index] = replace(self._request(rollout), demonstration=rollout.expert_action())
        replies = dict(zip(requests, await chat(list(requests.values())), strict=True))
        return [
            self._chained(rollout, requests[index], replies[index]) if index in requests else None
            for index, rollout in enumerate(rollouts)
        ]


class ScriptedAgent(Agent):
    """An agent that needs no model. A subclass chooses each reply in `action`."""

    async def act(self, rollouts: list[Rollout], chat: Chat) -> list[Reply | None]:
        """Call `action` for every episode. An error there fails that episode, whose reply is then None."""
        replies: list[Reply | None] = [None] * len(rollouts)
        for index, rollout in enumerate(rollouts):
            with rollout.recording_failure():
                replies[index] = Reply(self.action(rollout))
        return replies

    def action(self, rollout: Rollout) -> str:
        """Return the text of the episode's next reply. Subclasses implement this."""
        raise NotImplementedError


class ExpertAgent(ScriptedAgent):
    """An agent that plays whatever the environment's `expert` method suggests."""

    def action(self, rollout: Rollout) -> str:
        """Return the expert's action for the episode's current turn."""
        return rollout.expert_action()


@dataclass(frozen=True)
class ConstantAgent(ScriptedAgent):
    """An agent that gives the same reply on every turn."""

    text: str

    def action(self, rollout: Rollout) -> str:
        """Return `text`, whatever the episode has shown."""
        return self.text


@dataclass(frozen=True)
class RandomAgent(ScriptedAgent):
    """An agent that picks a random choice or legal move, or else a random word of what it has been shown."""

    seed: int

    def action(self, rollout: Rollout) -> str:
        """Return a random choice or word, which depends only on the seed, the task, the episode and the turn."""
        moves = rollout.observation.choices or rollout.env.legal_moves()
        options = moves or f"{rollout.instructions} {rollout.observation.text}".split() or [""]
        return random.Random(turn_seed(self.seed, rollout)).choice(options)


def turn_seed(seed: int, rollout: Rollout) -> int:
    """Return the seed for an episode's next turn. It does not depend on how requests are batched."""
    return derive_seed(seed, rollout.task.stage, rollout.task.seed, rollout.number, rollout.moves)

"""Who plays: the model, or a script."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.core.sampling import Chat, ChatRequest, Reply
from orchestrator.core.seeds import derive_seed
from orchestrator.rollout.player import Agent
from orchestrator.rollout.replica import Replica


@dataclass(frozen=True, kw_only=True)
class ModelAgent(Agent):
    seed: int
    temperature: float
    history: Literal["template", "full", "last"]
    for_learner: bool = False

    async def act(self, replicas: list[Replica], chat: Chat) -> list[Reply | None]:
        requests = [self._request(replica) for replica in replicas]
        return list(map(self._chained, replicas, requests, await chat(requests)))

    async def finish(self, replicas: list[Replica], chat: Chat) -> None:
        """Where there is a critic, it values the states at which episodes were cut off."""
        valued = [one for one in replicas if one.cut_short and (last := one.turns[-1].sampled) and last.values]
        replies = await chat([replace(self._request(one), values_only=True) for one in valued]) if valued else []
        for replica, reply in zip(valued, replies, strict=True):
            replica.final_values = reply.sampled.values if reply and reply.sampled else ()

    def _chained(self, replica: Replica, request: ChatRequest, reply: Reply | None) -> Reply | None:
        if self.history == "last" or reply is None or reply.sampled is None:
            return reply
        replica.history = request.history_after(reply)
        previous = replica.turns[-1].sampled if replica.turns else None
        return replace(reply, sampled=reply.sampled.following(previous)) if previous else reply

    def _request(self, replica: Replica) -> ChatRequest:
        choices = replica.observation.choices
        return ChatRequest(
            messages=replica.observation.as_messages(),
            instructions="" if replica.history.exchanges else replica.instructions,
            tools=replica.tools,
            template_args=replica.template_args,
            choices=tuple(choices) if choices else None,
            history=replica.history,
            seed=turn_seed(self.seed, replica),
            temperature=self.temperature,
            for_learner=self.for_learner,
        )


class DemonstrationAgent(ModelAgent):
    """The expert plays, and each turn gets the ids that the model would have had."""

    async def act(self, replicas: list[Replica], chat: Chat) -> list[Reply | None]:
        requests = {}
        for index, replica in enumerate(replicas):
            with replica.recording_failure():
                requests[index] = replace(self._request(replica), demonstration=replica.expert_action())
        replies = dict(zip(requests, await chat(list(requests.values())), strict=True))
        return [
            self._chained(replica, requests[index], replies[index]) if index in requests else None
            for index, replica in enumerate(replicas)
        ]


class ScriptedAgent(Agent):
    async def act(self, replicas: list[Replica], chat: Chat) -> list[Reply | None]:
        replies: list[Reply | None] = [None] * len(replicas)
        for index, replica in enumerate(replicas):
            with replica.recording_failure():
                replies[index] = Reply(self.action(replica))
        return replies

    def action(self, replica: Replica) -> str:
        raise NotImplementedError


class ExpertAgent(ScriptedAgent):
    def action(self, replica: Replica) -> str:
        return replica.expert_action()


@dataclass(frozen=True)
class ConstantAgent(ScriptedAgent):
    text: str

    def action(self, replica: Replica) -> str:
        return self.text


@dataclass(frozen=True)
class RandomAgent(ScriptedAgent):
    """Any choice; for free text, any word of the instructions or the observation."""

    seed: int

    def action(self, replica: Replica) -> str:
        options = replica.observation.choices or f"{replica.instructions} {replica.observation.text}".split() or [""]
        return random.Random(turn_seed(self.seed, replica)).choice(options)


def turn_seed(seed: int, replica: Replica) -> int:
    return derive_seed(seed, replica.task.stage, replica.task.seed, replica.number, len(replica.turns))

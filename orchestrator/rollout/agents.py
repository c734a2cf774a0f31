"""Who plays: the model, or a script."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.core.sampling import Chat, ChatRequest, Reply, Sampled
from orchestrator.core.seeds import derive_seed
from orchestrator.rollout.player import Agent, Replica


@dataclass(frozen=True, kw_only=True)
class ModelAgent(Agent):
    seed: int
    temperature: float
    history: Literal["full", "last"]
    for_learner: bool = False

    async def act(self, replicas: list[Replica], chat: Chat) -> list[Reply | None]:
        return self._chained(replicas, await chat([self._request(replica) for replica in replicas]))

    async def finish(self, replicas: list[Replica], chat: Chat) -> None:
        """Where there is a critic, it values the states at which episodes were cut off."""
        valued = [one for one in replicas if one.cut_short and (last := one.turns[-1].sampled) and last.values]
        replies = await chat([replace(self._request(one), values_only=True) for one in valued]) if valued else []
        for replica, reply in zip(valued, replies, strict=True):
            replica.final_values = reply.sampled.values if reply and reply.sampled else ()

    def _previous(self, replica: Replica) -> Sampled | None:
        return replica.turns[-1].sampled if replica.turns and self.history == "full" else None

    def _chained(self, replicas: list[Replica], replies: list[Reply | None]) -> list[Reply | None]:
        return [
            replace(reply, sampled=reply.sampled.following(previous)) if reply and reply.sampled and previous else reply
            for reply, previous in zip(replies, map(self._previous, replicas), strict=True)
        ]

    def _request(self, replica: Replica) -> ChatRequest:
        previous, choices = self._previous(replica), replica.observation.choices
        return ChatRequest(
            text=replica.observation.text,
            instructions="" if previous else replica.instructions,
            choices=tuple(choices) if choices else None,
            history=previous.prompt + previous.action if previous else (),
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
        return self._chained(replicas, [replies.get(index) for index in range(len(replicas))])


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

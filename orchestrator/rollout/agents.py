"""Who plays: the model, or a script."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.rollout.messages import Reply, Request, Sample
from orchestrator.rollout.replica import Replica
from orchestrator.seeding import derive_seed


class Agent(ABC):
    @abstractmethod
    async def act(self, replicas: list[Replica], sample: Sample) -> list[Reply | None]:
        """One turn of a group's unfinished replicas."""

    async def finish(self, replicas: list[Replica], sample: Sample) -> None:  # noqa: B027
        """Once the whole group has ended."""


@dataclass(frozen=True, kw_only=True)
class ModelAgent(Agent):
    seed: int
    temperature: float
    history: Literal["full", "last"]
    for_learner: bool = False

    async def act(self, replicas: list[Replica], sample: Sample) -> list[Reply | None]:
        return await sample([self._request(replica) for replica in replicas])

    async def finish(self, replicas: list[Replica], sample: Sample) -> None:
        """Where there is a critic, it values the states at which episodes were cut off."""
        valued = [one for one in replicas if one.cut_short and (last := one.turns[-1].sampled) and last.values]
        replies = await sample([replace(self._request(one), values_only=True) for one in valued]) if valued else []
        for replica, reply in zip(valued, replies, strict=True):
            replica.final_values = reply.sampled.values if reply and reply.sampled else ()

    def _request(self, replica: Replica) -> Request:
        previous = replica.turns[-1].sampled if replica.turns and self.history == "full" else None
        choices = replica.observation.choices
        return Request(
            text=replica.observation.text,
            instructions=replica.instructions,
            choices=tuple(choices) if choices else None,
            history=previous.prompt + previous.action if previous else (),
            seed=turn_seed(self.seed, replica),
            temperature=self.temperature,
            for_learner=self.for_learner,
        )


class ShownAgent(ModelAgent):
    """The expert plays, and each turn gets the ids that the model would have had."""

    async def act(self, replicas: list[Replica], sample: Sample) -> list[Reply | None]:
        requests = {}
        for index, replica in enumerate(replicas):
            with replica.recording_failure():
                requests[index] = replace(self._request(replica), shown=replica.expert_action())
        replies = dict(zip(requests, await sample(list(requests.values())), strict=True))
        return [replies.get(index) for index in range(len(replicas))]


class ScriptedAgent(Agent):
    async def act(self, replicas: list[Replica], sample: Sample) -> list[Reply | None]:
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

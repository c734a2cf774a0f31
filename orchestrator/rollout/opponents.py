"""Seat the policy against an opponent, and choose which of its earlier weights it meets under `env.opponent: past`."""

import asyncio
import random
from dataclasses import dataclass, replace

from orchestrator.core.episodes import Ending, Episode, Group
from orchestrator.core.sampling import Chat, Reply
from orchestrator.core.seeds import derive_seed
from orchestrator.rollout.player import Agent
from orchestrator.rollout.rollout import Rollout

POOL_SIZE = 8
"""The pool of past opponents holds at most this many sets of weights."""


@dataclass(frozen=True)
class Opponent:
    """The agent that plays every seat but the policy's, with the name under which its turns are stored."""

    name: str
    agent: Agent


class _Versus(Agent):
    """An agent that has `policy` play one seat of each game, and the opponent all the others."""

    def __init__(self, policy: Agent, opponent: Opponent, every_seat: bool, seat: str) -> None:
        self._policy, self._opponent, self._every_seat, self._seat = policy, opponent, every_seat, seat
        self.steps_done = policy.steps_done

    async def act(self, rollouts: list[Rollout], chat: Chat) -> list[Reply | None]:
        """Ask the policy in the games where it is to move, and the opponent in the others."""
        replies: dict[Rollout, Reply | None] = {}

        async def ask(agent: Agent, games: list[Rollout]) -> None:
            if games:
                replies.update(zip(games, await agent.act(games, chat), strict=True))

        ours = [rollout for rollout in rollouts if rollout.player == self._seat_in(rollout)]
        theirs = [rollout for rollout in rollouts if rollout.player != self._seat_in(rollout)]
        await asyncio.gather(ask(self._policy, ours), ask(self._opponent.agent, theirs))
        return [replies[rollout] for rollout in rollouts]

    async def finish(self, rollouts: list[Rollout], chat: Chat) -> None:
        """Let the policy do its last work on the group."""
        await self._policy.finish(rollouts, chat)

    def episodes(self, rollout: Rollout) -> Group:
        """Return the policy's episode, which carries the opponent's without their token ids."""
        seat = self._seat_in(rollout)
        others = tuple(
            replace(one, played_by=self._opponent.name, turns=tuple(replace(t, completion=None) for t in one.turns))
            for one in rollout.episodes()
            if one.player != seat
        )
        own = replace(rollout.episode(seat), opponents=others)
        in_their_turn = rollout.failed_player not in (None, seat) and own.ending in (Ending.ERROR, Ending.TIMEOUT)
        return [self._after_their_failure(own) if in_their_turn else own]

    def _after_their_failure(self, episode: Episode) -> Episode:
        """Name the opponent as the cause, and leave a held-out game out of the score.

        In training it still ranks last. The policy's own move may be what broke the next turn, and it would otherwise
        learn to escape a loss that way.
        """
        training = episode.task.split == "train"
        error = (
            f"The game failed in a turn of the opponent {self._opponent.name}. If its replies are not valid moves, "
            f"give the observations `choices`, or name another {'env' if training else 'eval'}.opponent.\n"
            f"{episode.error}"
        )
        return replace(episode, ending=Ending.OPPONENT_FAILED, error=error, score=episode.score if training else None)

    def _seat_in(self, rollout: Rollout) -> str:
        players = rollout.players or ("",)
        return self._seat or players[(rollout.number if self._every_seat else rollout.task.index) % len(players)]


def versus(opponent: Opponent | None, policy: Agent, *, every_seat: bool = False, seat: str = "") -> Agent:
    """Return the agent for games of the policy against the opponent. Without one, the policy plays every side.

    The policy takes each seat in turn. It moves on with each task, so that a whole group compares one player. With
    `every_seat` it moves on with each game of a group instead. `seat` names a player that it always plays.
    """
    return _Versus(policy, opponent, every_seat, seat) if opponent else policy


def past_pool(steps_done: int) -> range:
    """Return the steps whose weights are in the pool. They are spread evenly over the run so far, from its start.

    The gap between them doubles whenever the pool is full, so it never needs weights that it has let go.
    """
    return range(0, steps_done + 1, 2 ** (steps_done // POOL_SIZE).bit_length())


def past_opponent(seed: int, steps_done: int) -> int:
    """Return the step whose weights the policy meets in the next step. It is drawn evenly from the pool."""
    return random.Random(derive_seed(seed, "past opponent", steps_done)).choice(past_pool(steps_done))

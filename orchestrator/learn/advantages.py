"""GRPO's credit: compare like with like within a group, then scale."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from orchestrator.config.schema import AlgorithmConfig, RewardConfig
from orchestrator.learn.returns import returns_to_go, training_rewards
from orchestrator.rollout.episode import Group
from orchestrator.rollout.messages import Sampled, Tokens

_EPSILON = 1e-4


@dataclass(frozen=True)
class Example:
    """A turn as the learner sees it."""

    sampled: Sampled
    advantage: float
    episode: int
    """Turns with the same number make one sequence."""


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    tied_share: float
    """The share of groups in which every advantage is 0."""


@dataclass(frozen=True)
class _Credit:
    centred: float
    spread: float
    """The standard deviation of the returns that were compared."""
    success: float
    """Their range, times the share of them that are best: for right-or-wrong rewards, the success rate."""


def build_batch(groups: Sequence[Group], algorithm: AlgorithmConfig, reward: RewardConfig) -> Batch:
    credited: list[tuple[int, Sampled, _Credit]] = []
    compared: list[float] = []
    tied: list[bool] = []
    number = 0
    for group in groups:
        episodes = [episode for episode in group if episode.turns and not episode.failed]
        if not episodes:
            continue
        turns = [[turn.sampled for turn in episode.turns if turn.sampled] for episode in episodes]
        returns = [returns_to_go(training_rewards(ep, reward, algorithm.gamma), algorithm.gamma) for ep in episodes]
        if algorithm.credit == "turn":
            credits = _turn_credit(returns, [[turn.prompt for turn in own] for own in turns])
            centred = [credit.centred for own in credits for credit in own]
        else:
            whole = _centre([own[0] for own in returns])
            credits = [[credit] * len(own) for credit, own in zip(whole, turns, strict=True)]
            centred = [credit.centred for credit in whole]
        compared += centred
        tied.append(not any(centred))
        for own_turns, own_credits in zip(turns, credits, strict=True):
            credited += [(number, *pair) for pair in zip(own_turns, own_credits, strict=True)]
            number += 1
    batch_spread = math.sqrt(math.fsum(value**2 for value in compared) / max(len(compared) - 1, 1))

    def advantage(credit: _Credit) -> float:
        if algorithm.scale == "none":
            return credit.centred
        divisors = {"batch": batch_spread, "group": credit.spread, "success": credit.success}
        return credit.centred / (divisors[algorithm.scale] + _EPSILON)

    examples = [Example(sampled, advantage(credit), episode) for episode, sampled, credit in credited]
    return Batch(examples, fmean(tied) if tied else 0.0)


def _centre(returns: list[float]) -> list[_Credit]:
    # Rounding must not turn a tie into a signal, which scaling would then blow up.
    if math.isclose(min(returns), max(returns), rel_tol=1e-12, abs_tol=1e-12):
        return [_Credit(0.0, 0.0, 0.0)] * len(returns)
    mean, spread, best = fmean(returns), stdev(returns), max(returns)
    success = (best - min(returns)) * fmean(math.isclose(value, best) for value in returns)
    return [_Credit(value - mean, spread, success) for value in returns]


def _turn_credit(returns: list[list[float]], prompts: list[list[Tokens]]) -> list[list[_Credit]]:
    credits: list[list[_Credit]] = [[] for _ in returns]
    for turn in range(max(map(len, returns))):
        present = [episode for episode, own in enumerate(returns) if turn < len(own)]
        everyone = dict(zip(present, _centre([returns[episode][turn] for episode in present]), strict=True))
        same_prompt = defaultdict(list)
        for episode in present:
            same_prompt[prompts[episode][turn]].append(episode)
        for episodes in same_prompt.values():
            if len(episodes) > 1:
                own = _centre([returns[episode][turn] for episode in episodes])
            else:
                # The distance from the others' mean is n / (n - 1) times that from everyone's.
                alone = everyone[episodes[0]]
                own = [replace(alone, centred=alone.centred * len(present) / max(len(present) - 1, 1))]
            for episode, credit in zip(episodes, own, strict=True):
                credits[episode].append(credit)
    return credits

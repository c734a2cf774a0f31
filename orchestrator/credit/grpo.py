"""GRPO's credit: compare like with like within a group, then scale."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.episodes import Episode, Group
from orchestrator.core.sampling import Sampled, Tokens
from orchestrator.credit.batch import EPSILON, Batch, Example
from orchestrator.credit.objective import Objective
from orchestrator.credit.returns import returns_to_go

_Returns = tuple[float, ...]
"""From one turn on: the reward, then each constrained cost."""


@dataclass(frozen=True)
class _Credit:
    centred: _Returns
    spread: float
    """The standard deviation of the returns that were compared."""
    success: float
    """Their range, times the share of them that are best: for right-or-wrong rewards, the success rate."""


def grpo_credit(groups: Sequence[Group], algorithm: AlgorithmConfig, objective: Objective) -> Batch:
    """Reward and costs share one scale, which the multipliers do not enter: else they would count only by sign."""
    credited: list[tuple[int, Sampled, _Credit]] = []
    compared: list[_Credit] = []
    tied: list[bool] = []
    number = 0
    for group in groups:
        episodes = [episode for episode in group if episode.trainable]
        if not episodes:
            continue
        turns = [[turn.sampled for turn in episode.turns if turn.sampled] for episode in episodes]
        returns = [_returns(episode, objective, algorithm.gamma) for episode in episodes]
        if algorithm.credit == "turn":
            credits = _turn_credit(returns, [[turn.prompt for turn in own] for own in turns])
            distinct = [credit for own in credits for credit in own]
        else:
            distinct = _centre([own[0] for own in returns])
            credits = [[credit] * len(own) for credit, own in zip(distinct, turns, strict=True)]
        compared += distinct
        tied.append(not any(objective.joined(credit.centred) for credit in distinct))
        for own_turns, own_credits in zip(turns, credits, strict=True):
            credited += [(number, *pair) for pair in zip(own_turns, own_credits, strict=True)]
            number += 1
    squares = math.fsum(value**2 for credit in compared for value in credit.centred)
    batch_spread = math.sqrt(squares / max(len(compared) - 1, 1))

    def advantage(credit: _Credit) -> float:
        divisors = {"batch": batch_spread, "group": credit.spread, "success": credit.success}
        divisor = 1.0 if algorithm.scale == "none" else divisors[algorithm.scale] + EPSILON
        return objective.joined(credit.centred) / divisor

    examples = [
        Example(own, advantage(credit), episode, objective.regularizer_weight) for episode, own, credit in credited
    ]
    return Batch(examples, fmean(tied) if tied else 0.0)


def _returns(episode: Episode, objective: Objective, gamma: float) -> list[_Returns]:
    return list(zip(*(returns_to_go(signal, gamma) for signal in objective.signals(episode, gamma)), strict=True))


def _centre(returns: list[_Returns]) -> list[_Credit]:
    # Rounding must not turn a tie into a signal, which scaling would then blow up.
    signals = [
        (0.0,) * len(values) if math.isclose(min(values), max(values), rel_tol=1e-12, abs_tol=1e-12) else values
        for values in zip(*returns, strict=True)
    ]
    varied = [values for values in signals if any(values)]
    reward, *costs = signals
    # Where costs differ, the best are the cheapest.
    merit = [-sum(own) for own in zip(*costs, strict=True)] if any(map(any, costs)) else reward
    best = max(merit)
    spread = math.hypot(*map(stdev, varied))
    extent = max((max(values) - min(values) for values in varied), default=0.0)
    success = extent * fmean(math.isclose(value, best) for value in merit)
    means = [fmean(values) for values in signals]
    return [
        _Credit(tuple(value - mean for value, mean in zip(own, means, strict=True)), spread, success)
        for own in zip(*signals, strict=True)
    ]


def _turn_credit(returns: list[list[_Returns]], prompts: list[list[Tokens]]) -> list[list[_Credit]]:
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
                factor = len(present) / max(len(present) - 1, 1)
                own = [replace(alone, centred=tuple(value * factor for value in alone.centred))]
            for episode, credit in zip(episodes, own, strict=True):
                credits[episode].append(credit)
    return credits

"""GRPO's advantages: compare the returns within each group, and then scale the differences."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.datum import TurnDatum
from orchestrator.core.episodes import MOST_ADVANTAGE_WEIGHT, Group, are_tied
from orchestrator.core.sampling import Completion
from orchestrator.credit.advantages import Advantage, advantage_named, from_the_mean, from_the_others
from orchestrator.credit.batch import EPSILON, Batch, length_correction
from orchestrator.credit.objective import Objective
from orchestrator.credit.ranking import Signals, returns_to_go

_Returns = tuple[float, ...]
"""These are the returns from one turn on: of the reward, and then of each constrained cost."""


@dataclass(frozen=True)
class _Credit:
    centred: _Returns
    spread: float
    """The standard deviation of the returns that were compared."""
    success: float
    """Their range, times the share of them that are best: for right-or-wrong rewards, the success rate."""


def grpo_credit(groups: Sequence[Group], algorithm: AlgorithmConfig, objective: Objective) -> Batch:
    """Return a step's turns with GRPO's advantages.

    The reward and the costs are divided by one scale, which ignores the constraints' multipliers. Otherwise scaling
    would undo a multiplier's size.
    """
    credited_turns: list[tuple[int, Completion, _Credit]] = []
    batch_credits: list[_Credit] = []
    tied: list[bool] = []
    task_weights: list[int] = []
    compare = advantage_named(algorithm.advantage)
    unbiased = algorithm.scale == "running"
    if unbiased and compare is from_the_mean:  # A mean that includes a turn's own return would shrink small sets.
        compare = from_the_others
    rewarded = objective.rewarded(groups, algorithm.gamma)
    for group in filter(None, rewarded.groups):
        turns = [[turn.completion for turn in episode.turns if turn.completion] for episode, _ in group]
        returns = [_returns(signals, algorithm.gamma) for _, signals in group]
        if algorithm.credit == "turn":
            credits = _turn_credit(returns, turns, compare, unbiased and algorithm.gamma == 1)
            group_credits = [credit for episode_credits in credits for credit in episode_credits]
        else:
            group_credits = _centre([episode_returns[0] for episode_returns in returns], compare)
            credits = [
                [credit] * len(episode_turns) for credit, episode_turns in zip(group_credits, turns, strict=True)
            ]
        batch_credits += group_credits
        tied.append(not any(objective.joined(credit.centred) for credit in group_credits))
        for episode_turns, episode_credits in zip(turns, credits, strict=True):
            credited_turns += [(len(task_weights), *pair) for pair in zip(episode_turns, episode_credits, strict=True)]
            task_weights.append(group[0][0].task.weight)
    sum_of_squares = math.fsum(value**2 for credit in batch_credits for value in credit.centred)
    batch_spread = math.sqrt(sum_of_squares / max(len(batch_credits) - 1, 1))

    completion = [turn for _, turn, _ in credited_turns]
    correction = length_correction(completion, algorithm, rewarded.running) if unbiased else 1.0

    def advantage(credit: _Credit) -> float:
        if unbiased:
            return objective.joined(credit.centred) * correction / rewarded.spread
        divisors = {"batch": batch_spread, "group": credit.spread, "success": credit.success}
        # A user's own advantage need not be 0 in a tie, where there is no spread to divide by.
        divisor = spread + EPSILON if (spread := divisors.get(algorithm.scale)) else 1.0
        return objective.joined(credit.centred) / divisor

    mean_weight = fmean([group[0].task.weight for group in groups if group] or [1])
    shares = [min(weight, MOST_ADVANTAGE_WEIGHT) / mean_weight for weight in task_weights]
    regularizer_weights = [objective.regularizer_weight * weight / mean_weight for weight in task_weights]
    data = [
        TurnDatum(turn, shares[n] * advantage(credit), n, regularizer_weights[n], pull=objective.pull)
        for n, turn, credit in credited_turns
    ]
    return Batch(data, fmean(tied) if tied else 0.0, rewarded.running.updated)


def _returns(signals: Signals, gamma: float) -> list[_Returns]:
    return list(zip(*(returns_to_go(signal, gamma) for signal in signals), strict=True))


def _centre(returns: list[_Returns], compare: Advantage) -> list[_Credit]:
    by_signal = list(zip(*returns, strict=True))
    signals = [(0.0,) * len(values) if are_tied(values) else values for values in by_signal]
    varied = [values for values in signals if any(values)]
    reward, *costs = signals
    # Where costs differ, the best are the cheapest.
    merits = [-sum(episode_costs) for episode_costs in zip(*costs, strict=True)] if any(map(any, costs)) else reward
    best = max(merits)
    spread = math.hypot(*map(stdev, varied))
    return_range = max((max(values) - min(values) for values in varied), default=0.0)
    success = return_range * fmean(math.isclose(value, best) for value in merits)
    return [_Credit(centred, spread, success) for centred in zip(*map(compare, by_signal), strict=True)]


def _turn_credit(
    returns: list[list[_Returns]], turns: list[list[Completion]], compare: Advantage, credits_last_survivor: bool
) -> list[list[_Credit]]:
    """Compare each turn with the group's turns that have the same index and the same prompt.

    A turn whose prompt no other has is compared with all the others at its index. With `credits_last_survivor`, a turn
    that no other episode reached gets its whole episode's advantage.
    """
    credits: list[list[_Credit]] = [[] for _ in returns]
    when_alone = from_the_others if compare is from_the_mean else compare
    for turn in range(max(map(len, returns))):
        present = [episode for episode, episode_returns in enumerate(returns) if turn < len(episode_returns)]
        if credits_last_survivor and len(present) == 1:
            whole = _centre([episode_returns[0] for episode_returns in returns], when_alone)[present[0]]
            credits[present[0]] += [whole] * (len(returns[present[0]]) - turn)
            break
        found = dict(zip(present, _centre([returns[episode][turn] for episode in present], when_alone), strict=True))
        episodes_by_prompt = defaultdict(list)
        for episode in present:
            episodes_by_prompt[turns[episode][turn].prompt].append(episode)
        for alike in episodes_by_prompt.values():
            if len(alike) > 1:
                found |= zip(alike, _centre([returns[episode][turn] for episode in alike], compare), strict=True)
        for episode in present:
            credits[episode].append(found[episode])
    return credits

"""PPO's credit: generalised advantage estimation across turns, from the values that the sampler read."""

import math
from collections.abc import Sequence
from statistics import fmean

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.episodes import Episode, Group
from orchestrator.credit.batch import EPSILON, Batch, Example, length_correction, nothing_to_choose
from orchestrator.credit.objective import Objective
from orchestrator.credit.ranking import Signals, returns_to_go
from orchestrator.credit.running import Running

_Unit = tuple[float, float]
"""The return that a critic's output of 0 stands for, and the return that an output of 1 adds to it."""


def gae(rewards: Sequence[float], values: Sequence[float], final: float, gamma: float, lambda_: float) -> list[float]:
    """`final` is the value of the state after the last turn: 0 unless the episode was cut off."""
    advantages, later, next_value = [], 0.0, final
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        later = reward + gamma * next_value - value + gamma * lambda_ * later
        advantages.append(later)
        next_value = value
    return advantages[::-1]


def gae_credit(groups: Sequence[Group], algorithm: AlgorithmConfig, objective: Objective) -> Batch:
    """Each signal is centred over the batch, and all share one scale, which the multipliers do not enter."""
    rewarded = objective.rewarded(groups, algorithm.gamma, across_groups=True)
    played, running = rewarded.episodes, rewarded.running
    units = [
        _unit([signals[index] for _, signals in played], algorithm, running, index)
        for index in range(len(played[0][1]) if played else 0)
    ]
    turns = [
        (number, turn.sampled, advantages)
        for number, (episode, signals) in enumerate(played)
        for turn, advantages in zip(episode.turns, _advantages(episode, signals, units, algorithm), strict=True)
        if turn.sampled
    ]
    by_signal = list(zip(*(advantages for _, _, advantages in turns), strict=True))
    means = [0.0 if algorithm.scale == "none" else fmean(signal) for signal in by_signal]
    squares = math.fsum((value - mean) ** 2 for signal, mean in zip(by_signal, means, strict=True) for value in signal)
    scale = math.sqrt(squares / max(len(turns) - 1, 1)) + EPSILON if algorithm.scale == "batch" else 1.0
    if algorithm.scale == "running":
        scale = rewarded.spread / length_correction([sampled for _, sampled, _ in turns], algorithm, running)
    examples = [
        Example(
            sampled,
            objective.joined([value - mean for value, mean in zip(advantages, means, strict=True)]) / scale,
            number,
            objective.regularizer_weight,
            pull=objective.pull,
            targets=tuple(
                value + advantage / size
                for value, advantage, (_, size) in zip(sampled.values, advantages, units, strict=True)
            ),
        )
        for number, sampled, advantages in turns
    ]
    return Batch(examples, float(nothing_to_choose([signals for _, signals in played])), running.updated)


def _unit(rewards: Sequence[Sequence[float]], algorithm: AlgorithmConfig, running: Running, index: int) -> _Unit:
    """Under the running scale the critic predicts standardised returns, so it learns rewards of any size alike."""
    if algorithm.scale != "running":
        return 0.0, 1.0
    returns = [value for one in rewards for value in returns_to_go(one, algorithm.gamma)]
    mean = running.mean(f"critic/{index}/mean", fmean(returns))
    variance = running.mean(f"critic/{index}/variance", fmean((value - mean) ** 2 for value in returns))
    return mean, max(math.sqrt(variance), 1e-9 * abs(mean)) or 1.0


def _advantages(
    episode: Episode, signals: Signals, units: Sequence[_Unit], algorithm: AlgorithmConfig
) -> list[tuple[float, ...]]:
    """Return each turn's advantage for each signal."""
    by_signal = [
        gae(
            signal,
            [mean + size * turn.sampled.values[index] for turn in episode.turns if turn.sampled],
            mean + size * episode.final_values[index] if episode.bootstrapped else 0.0,
            algorithm.gamma,
            algorithm.gae_lambda,
        )
        for index, (signal, (mean, size)) in enumerate(zip(signals, units, strict=True))
    ]
    return list(zip(*by_signal, strict=True))

"""PPO's credit: generalised advantage estimation across turns, from the values that the sampler read."""

import math
from collections.abc import Sequence

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.episodes import Episode, Group
from orchestrator.core.sampling import Sampled
from orchestrator.credit.batch import EPSILON, Batch, Example, nothing_to_choose
from orchestrator.credit.objective import Objective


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
    episodes = [episode for group in groups for episode in group if episode.trainable]
    turns = [
        (number, *estimate)
        for number, episode in enumerate(episodes)
        for estimate in _estimates(episode, algorithm, objective)
    ]
    signals = list(zip(*(advantages for _, _, advantages in turns), strict=True))
    means = [math.fsum(signal) / len(signal) if algorithm.scale == "batch" else 0.0 for signal in signals]
    squares = math.fsum((value - mean) ** 2 for signal, mean in zip(signals, means, strict=True) for value in signal)
    scale = math.sqrt(squares / max(len(turns) - 1, 1)) + EPSILON if algorithm.scale == "batch" else 1.0
    examples = [
        Example(
            sampled,
            objective.joined([value - mean for value, mean in zip(advantages, means, strict=True)]) / scale,
            number,
            objective.regularizer_weight,
            targets=tuple(value + advantage for value, advantage in zip(sampled.values, advantages, strict=True)),
        )
        for number, sampled, advantages in turns
    ]
    return Batch(examples, float(nothing_to_choose(episodes, objective, algorithm.gamma)))


def _estimates(
    episode: Episode, algorithm: AlgorithmConfig, objective: Objective
) -> list[tuple[Sampled, tuple[float, ...]]]:
    """Each turn, with an advantage for each signal."""
    turns = [turn.sampled for turn in episode.turns if turn.sampled]
    by_signal = [
        gae(
            signal,
            [turn.values[index] for turn in turns],
            episode.final_values[index] if episode.final_values else 0.0,
            algorithm.gamma,
            algorithm.gae_lambda,
        )
        for index, signal in enumerate(objective.signals(episode, algorithm.gamma))
    ]
    return list(zip(turns, zip(*by_signal, strict=True), strict=True))

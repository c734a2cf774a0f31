"""A bonus for beating one's own recent returns."""


def momentum_bonus(episode_return: float, average: float | None, cap: float) -> float:
    """The lead over the moving average, up to `cap`. Nothing until there is an average."""
    return 0.0 if average is None else min(max(episode_return - average, 0.0), cap)


def moving_average(average: float | None, value: float, decay: float) -> float:
    return value if average is None else decay * average + (1 - decay) * value

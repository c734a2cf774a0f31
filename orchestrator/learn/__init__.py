"""From episodes to updates: rewards, advantages, losses and the learner."""

__all__: list[str] = []

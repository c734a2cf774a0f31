"""Look for faults in an environment and its rewards, without a model."""

__all__: list[str] = []

"""Which tasks are played."""

__all__: list[str] = []

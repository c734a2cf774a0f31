"""The run folder. Only the driver writes it."""

__all__: list[str] = []

"""Records of a run, and where they go."""

__all__: list[str] = []

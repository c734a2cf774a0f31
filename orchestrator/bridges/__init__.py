"""Other libraries: RLlib and TRL as learners, and our environments for gymnasium and OpenEnv."""

__all__: list[str] = []

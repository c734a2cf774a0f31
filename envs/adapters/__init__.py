"""Other people's environments, as ours. Each needs an extra, so each is imported by itself."""

__all__: list[str] = []

"""One HTML page that says whether to believe a run."""

__all__: list[str] = []

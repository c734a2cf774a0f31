"""The audit of reward functions, which needs no judge: it looks for replies that are surely bad, yet well paid.

It asks a `Questioning` environment for rewards, and plays no episode.
"""

__all__: list[str] = []

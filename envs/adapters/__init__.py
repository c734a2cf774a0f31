"""Other people's environments, as ours.

Each needs an extra, so each is imported by itself. None knows the trainer.
"""

__all__: list[str] = []

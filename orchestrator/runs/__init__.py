"""The run folder: its files, its checkpoints, and who may write or resume it.

It does not know what a learner puts in a checkpoint, nor where anything runs.
"""

__all__: list[str] = []

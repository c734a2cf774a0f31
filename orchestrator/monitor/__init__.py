"""What a run says of itself: rows of metrics, alarms, and the way to wandb.

It reads episodes and figures, and changes nothing about training.
"""

__all__: list[str] = []

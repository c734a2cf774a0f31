"""What every layer shares: the records of episodes and samples, errors, seeds, files and interrupts.

It knows no other package of `orchestrator`, and neither Ray nor torch.
"""

__all__: list[str] = []

"""The language model: loading it, computing with it on a prefix tree, and the renderer between messages and ids.

It knows nothing of rewards, optimizers, Ray or TRL.
"""

__all__: list[str] = []

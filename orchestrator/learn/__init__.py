"""From a batch to new weights: losses, optimizers, and the learner with its checkpoint files.

It knows nothing of episodes' text, of how advantages were made, or of Ray.
"""

__all__: list[str] = []

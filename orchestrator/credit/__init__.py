"""From raw episodes to what a learner trains on: returns, advantages and the batch.

It is plain arithmetic, and knows nothing of models, Ray or torch.
"""

__all__: list[str] = []

"""Playing episodes: env workers, the group player, and the agents that choose actions.

It sends text and gets replies back, and knows nothing of weights on rewards, Ray or torch.
"""

__all__: list[str] = []

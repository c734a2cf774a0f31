"""The search for reward hacks and other faults of an environment, with scripted policies.

It needs no model, and knows neither Ray nor torch.
"""

__all__: list[str] = []

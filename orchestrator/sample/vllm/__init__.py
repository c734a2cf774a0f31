"""Sampling through vLLM's servers, over HTTP. vLLM itself is never imported, so it can have an environment of its own.

It sends ids and weights, and knows nothing of Ray or of how the weights are learned.
"""

__all__: list[str] = []

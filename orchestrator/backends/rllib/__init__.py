"""RLlib's PPO on an environment's `features`, for `policy.model=mlp`.

It knows nothing of tokens or language models.
"""

__all__: list[str] = []

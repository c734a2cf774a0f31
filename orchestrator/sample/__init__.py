"""Samplers: token ids and settings in, token ids and log-probabilities out.

They see no text, and know nothing of environments, learners or Ray.
"""

__all__: list[str] = []

"""The OpenAI-compatible endpoint that turns a `Harness` into an `Env`: a request is an observation.

It knows messages and HTTP, and nothing of tokens or models.
"""

__all__: list[str] = []

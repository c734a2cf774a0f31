"""Recipes: their keys, how they are read, and where their model is found.

It creates no environment, loads no model, and does not know which backend will train.
"""

__all__: list[str] = []

"""Recipes: their keys, how they are read, and the checks made before anything starts."""

__all__: list[str] = []

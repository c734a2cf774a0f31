"""The work behind each command: check the recipe, launch its backend, then train, evaluate, collect or serve.

It returns results, and knows nothing of the terminal.
"""

__all__: list[str] = []

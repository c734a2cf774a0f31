"""One HTML page about runs, finished or not.

It reads run folders, and needs neither the model nor the environment.
"""

__all__: list[str] = []

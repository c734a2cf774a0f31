"""The training loop: one step, evaluation, the warm start, and a run's records and restarts around them.

It is handed its workers and learner, and imports no backend.
"""

__all__: list[str] = []

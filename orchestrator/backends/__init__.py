"""What trains a recipe: our own learner, TRL's or RLlib's. Each builds its roles from the layers below.

`selection.backend_for` alone asks which one a recipe names. None knows the training loop.
"""

__all__: list[str] = []

"""Other libraries as learners: RLlib, on a gymnasium view of an environment."""

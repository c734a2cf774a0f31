"""Which tasks are played."""

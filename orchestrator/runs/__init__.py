"""The run folder. Only the driver writes it."""

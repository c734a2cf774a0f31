"""`datacentric`: raise a frozen classifier's accuracy by repairing its training table."""

from envs.datacentric.env import Datacentric

__all__ = ["Datacentric"]

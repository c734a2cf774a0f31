"""`datacentric`: raise a frozen classifier's accuracy by repairing its training table.

It is an environment like any user's, and knows nothing of the trainer.
"""

from envs.datacentric.env import Datacentric

__all__ = ["Datacentric"]

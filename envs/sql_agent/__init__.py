"""An agent that answers questions about a SQLite database, and the harness that trains it.

`agent.py` imports nothing of ours. The databases and questions are generated.
"""

from envs.sql_agent.harness import SqlAgent

__all__ = ["SqlAgent"]

"""The `drillyard` command: its arguments, and how results look in a terminal.

It does no training itself, and imports each command's work only when that runs.
"""

from orchestrator.cli.app import main

__all__ = ["main"]

"""Where the work runs: in this process, or in Ray actors. Only this package knows Ray."""

from orchestrator.cluster.crew import Crew, open_crew

__all__ = ["Crew", "open_crew"]

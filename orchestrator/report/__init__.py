"""One HTML page that says whether to believe a run."""

from orchestrator.report.page import write_report

__all__ = ["write_report"]

"""Look for faults in an environment and its rewards, without a model."""

from orchestrator.auditing.auditor import audit

__all__ = ["audit"]

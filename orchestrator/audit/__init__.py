"""Look for faults in an environment and its rewards, without a model."""

from orchestrator.audit.auditing import audit

__all__ = ["audit"]

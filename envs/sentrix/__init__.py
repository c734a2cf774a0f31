"""Sentrix, the personal-data guard: pass, warn or block a text, with typed spans and a redacted copy.

It works on text alone, and knows no environment or model.
"""

from envs.sentrix.records import SEVERITY, Finding, Scan, Verdict
from envs.sentrix.scanner import scan

__all__ = ["SEVERITY", "Finding", "Scan", "Verdict", "scan"]

"""Reward terms and how they combine. Imports nothing else of Drillyard's."""

from rewards.analysis import (
    Alert,
    Analysis,
    AnalysisConfig,
    Breakdown,
    Summary,
    TraceStep,
    analyze,
    break_down,
    compare,
)
from rewards.compose import POTENTIAL, Normalize, compose
from rewards.terms import Kind, Term
from rewards.traces import parse_trace

__all__ = [
    "POTENTIAL",
    "Alert",
    "Analysis",
    "AnalysisConfig",
    "Breakdown",
    "Kind",
    "Normalize",
    "Summary",
    "Term",
    "TraceStep",
    "analyze",
    "break_down",
    "compare",
    "compose",
    "parse_trace",
]

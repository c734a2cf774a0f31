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
from rewards.compose import POTENTIAL, Normalize, compose, potential_terms
from rewards.constraints import Constraint, constrained_advantage
from rewards.momentum import momentum_bonus, moving_average
from rewards.terms import Kind, Term
from rewards.traces import parse_trace

__all__ = [
    "POTENTIAL",
    "Alert",
    "Analysis",
    "AnalysisConfig",
    "Breakdown",
    "Constraint",
    "Kind",
    "Normalize",
    "Summary",
    "Term",
    "TraceStep",
    "analyze",
    "break_down",
    "compare",
    "compose",
    "constrained_advantage",
    "momentum_bonus",
    "moving_average",
    "parse_trace",
    "potential_terms",
]

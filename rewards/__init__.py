"""Reward terms and how they combine. Imports nothing else of Drillyard's."""

from rewards.compose import POTENTIAL, Normalize, compose, potential_terms
from rewards.constraints import Constraint, constrained_advantage
from rewards.momentum import momentum_bonus, moving_average
from rewards.terms import Kind

__all__ = [
    "POTENTIAL",
    "Constraint",
    "Kind",
    "Normalize",
    "compose",
    "constrained_advantage",
    "momentum_bonus",
    "moving_average",
    "potential_terms",
]

"""Reward terms and how they combine. Imports nothing else of Drillyard's."""

from rewards.compose import POTENTIAL, Normalize, compose, potential_terms
from rewards.terms import Kind

__all__ = ["POTENTIAL", "Kind", "Normalize", "compose", "potential_terms"]

"""Bundled recipes, sweeps, examples and benchmarks.

The product reads its YAML files and traces, and imports none of its code.
"""

"""Drillyard: reinforcement learning for language-model agents in multi-turn text environments."""

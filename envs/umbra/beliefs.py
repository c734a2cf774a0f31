"""The rule-based beliefs that the agent is shown. They rest on earlier turns only, never on roles."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

_PRIOR_ODDS = 0.25
_ODDS_PER_CONTRADICTION = 2.0
_ODDS_IF_EXPOSED = 3.0


@dataclass
class Beliefs:
    contradictions: Counter[str] = field(default_factory=Counter)
    exposed: set[str] = field(default_factory=set)
    """Speakers whom the agent has called out with cause."""
    confident: bool = False

    def agenda(self, speaker: str) -> float:
        """The probability that the speaker has a hidden agenda."""
        odds = _PRIOR_ODDS * _ODDS_PER_CONTRADICTION ** self.contradictions[speaker]
        if speaker in self.exposed:
            odds *= _ODDS_IF_EXPOSED
        return odds / (1 + odds)

    def describe(self, speaker: str) -> str:
        """What depends on the agent's actions comes last, so that replicas share the longest prefix."""
        confidence = "high" if self.confident else "low"
        return (
            f"{self.contradictions[speaker]} contradictions, agenda {self.agenda(speaker):.1f}, confidence {confidence}"
        )

    def progress(self, culprits: Collection[str]) -> float:
        """How far suspicion of the real culprits has risen above the prior."""
        prior = _PRIOR_ODDS / (1 + _PRIOR_ODDS)
        return sum(self.agenda(speaker) - prior for speaker in culprits) / len(culprits)

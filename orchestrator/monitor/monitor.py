"""What a step's record says of the steps before it: rolling figures, running totals and alarms."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean, linear_regression
from typing import Any

from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Group, mean_by_name, scores_of
from orchestrator.credit.returns import contributions
from orchestrator.monitor import alarms
from orchestrator.monitor.records import shortened
from rewards import Kind

_WINDOWS_KEPT = 200
_ROLLING_WINDOWS = 2
_MOST_ACTIONS = 64


class Monitor:
    def __init__(self, recipe: Recipe, kinds: Mapping[str, Kind]) -> None:
        self._kinds = kinds
        self._reward, self._window = recipe.reward, recipe.alarms.window
        self._stage: str | None = None
        self._points: list[alarms.Point] = []
        self._ringing: list[str] = []
        self._totals = {"failures": 0, "timeouts": 0}

    def observe(self, record: Mapping[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
        """The fields to add to the step's record. A new stage starts a new history."""
        if record["stage"] != self._stage:
            self._stage, self._points = record["stage"], []
        sound = [episode for group in groups for episode in group if episode.has_return]
        turns = [turn for episode in sound for turn in episode.turns]
        counts = Counter(turn.action for turn in turns)
        bits = sum(count / len(turns) * math.log2(len(turns) / count) for count in counts.values())
        # Choices are counted by name; free text has no end of names.
        chosen = Counter(shortened(turn.action, 60) for turn in turns if turn.choices)
        if stage_episodes := [episode for episode in sound if episode.task.stage == self._stage]:
            terms = mean_by_name(contributions(episode, self._reward) for episode in stage_episodes)
            costs = {name: record[key] for name in self._reward.constraints if (key := f"constraints/{name}") in record}
            point = alarms.Point(
                step=record["step"],
                earned=sum(terms.values()),
                score=fmean(scores) if (scores := scores_of(stage_episodes)) else None,
                terms=terms,
                entropy_bits=bits,
                choices=max((turn.choices for turn in turns), default=0),
                tied=record["tied_groups"],
                costs=costs,
            )
            self._points.append(point)
            if len(self._points) > _WINDOWS_KEPT * self._window:
                del self._points[: self._window]
        self._totals = {name: total + record[name] for name, total in self._totals.items()}
        dominant, count = counts.most_common(1)[0] if counts else (None, 0)
        return {
            **{f"{name}_total": total for name, total in self._totals.items()},
            **self._rolling(),
            **{f"actions/{name}": times for name, times in chosen.most_common(_MOST_ACTIONS)},
            "action_entropy_bits": bits,
            "dominant_action": dominant and shortened(dominant),
            "dominant_action_share": count / max(len(turns), 1),
            **self._alarms(),
        }

    def state(self) -> dict[str, Any]:
        kept = {"stage": self._stage, "ringing": self._ringing, "totals": self._totals}
        return kept | {"points": [asdict(point) for point in self._points]}

    def restore(self, state: dict[str, Any]) -> None:
        self._stage, self._ringing = state["stage"], state["ringing"]
        self._totals, self._points = state["totals"], [alarms.Point(**point) for point in state["points"]]

    def _rolling(self) -> dict[str, float]:
        recent, figures = self._points[-_ROLLING_WINDOWS * self._window :], {}
        for name, values in (("return", [p.earned for p in recent]), ("score", [p.score for p in recent])):
            if known := [value for value in values if value is not None]:
                figures[f"rolling/{name}"] = fmean(known)
                slope = linear_regression([p.step for p in recent], known).slope if len(known) > 1 else 0.0
                figures[f"trend/{name}"] = slope
        return figures

    def _alarms(self) -> dict[str, Any]:
        """Until a new stage has a window of its own, what rang before rings on."""
        if len(self._points) < self._window:
            return {"alarms": list(self._ringing), "alarm_events": []}
        limits = {cost: constraint.limit for cost, constraint in self._reward.constraints.items()}
        found = {alarm.code: alarm for alarm in alarms.check(self._points, self._window, limits, self._kinds)}
        events = [asdict(alarm) | {"event": "onset"} for code, alarm in found.items() if code not in self._ringing]
        events += [{"code": code, "event": "recovery"} for code in self._ringing if code not in found]
        self._ringing = list(found)
        return {"alarms": list(found), "alarm_events": events}

"""Follow a run from step to step, and add action counts, running totals, rolling means and alarms to its metrics."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from statistics import fmean, linear_regression
from typing import Any

from envs.adapters.mix import member_name
from orchestrator.config.schema import MIX, Recipe, RewardConfig
from orchestrator.core.episodes import Summary, by_weight, is_tied, mean_totals, scores_of
from orchestrator.credit.ranking import mean_return
from orchestrator.credit.returns import weighted
from orchestrator.monitor import alarms
from orchestrator.monitor.evidence import evidence_for
from orchestrator.monitor.hacking import lookalikes
from orchestrator.monitor.hacking.inversions import InversionWatch
from orchestrator.monitor.hacking.unearned import Swap, UnearnedWatch
from orchestrator.monitor.records import action_bits, action_counts, shortened
from rewards import Kind

_MOST_ACTIONS = 64
_WINDOWS_KEPT = 200
_ROLLING_WINDOWS = 2


class Monitor:
    """Follows a training run across steps, and computes the metrics and alarms that depend on its history."""

    def __init__(
        self,
        recipe: Recipe,
        kinds: Mapping[str, Kind],
        by_row: Collection[str] = (),
        findings: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Start with an empty history.

        `kinds` has the kind of each reward term, and `by_row` names the terms whose code reads a row's answer.
        `findings` are those of the audit at the start of the run.
        """
        self._lookalikes, self._reward = lookalikes.Lookalikes(findings), recipe.reward
        self._watch = (
            MixWatch(recipe, kinds, by_row)
            if recipe.env.name == MIX
            else StageWatch(recipe.reward, recipe.alarms.window, kinds, by_row, self_play=recipe.self_play)
        )
        self._totals = {"failures": 0, "timeouts": 0}

    def observe(
        self, record: Mapping[str, Any], groups: Sequence[Sequence[Summary]], swaps: Sequence[Swap] = ()
    ) -> dict[str, Any]:
        """Take in one step's metrics, episodes and regraded replies, and return the fields to add to those metrics."""
        played = [episode for group in groups for episode in group]
        # Only choices get a metric each, since free text would create metrics without limit.
        chosen, actions = Counter(chain.from_iterable(episode.chosen for episode in played)), action_counts(played)
        dominant, count = actions.most_common(1)[0] if actions else (None, 0)
        self._totals = {name: total + record[name] for name, total in self._totals.items()}
        watched = self._watch.observe(record, groups, swaps)
        watched["alarm_events"] += self._lookalikes.observe(groups)
        for event in watched["alarm_events"]:
            if event["event"] == "onset":
                event["episodes"] = evidence_for(event, groups, self._reward, self._lookalikes.resembles)
        watched["alarms"] += [lookalikes.CODE] * self._lookalikes.active
        return {
            **{f"{name}_total": total for name, total in self._totals.items()},
            **{f"actions/{shortened(name, 60)}": times for name, times in chosen.most_common(_MOST_ACTIONS)},
            "action_entropy_bits": action_bits(actions),
            "dominant_action": dominant and shortened(dominant),
            "dominant_action_share": count / max(actions.total(), 1),
            **watched,
        }

    def state(self) -> dict[str, Any]:
        """Return the monitor's history as JSON data, for a checkpoint."""
        return self._watch.state() | {"totals": self._totals, "lookalikes": self._lookalikes.active}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from the history that `state` returned."""
        self._watch.restore(state)
        self._totals, self._lookalikes.active = state["totals"], state.get("lookalikes", False)


class StageWatch:
    """Keeps the recent history of one environment's current stage, and computes rolling means and alarms from it."""

    def __init__(
        self,
        reward: RewardConfig,
        window: int,
        kinds: Mapping[str, Kind],
        by_row: Collection[str] = (),
        *,
        self_play: bool = False,
    ) -> None:
        """Start with an empty history. `by_row` names the terms whose code reads a row's answer.

        With `self_play`, no alarm goes by the mean score of games, which says nothing there.
        """
        self._self_play = self_play
        self._reward, self._window, self._kinds = reward, window, kinds
        self._inversions, self._unearned = InversionWatch(reward), UnearnedWatch(kinds, by_row)
        self._stage: str | None = None
        self._points: list[alarms.Point] = []
        self._active: list[str] = []

    def observe(
        self, record: Mapping[str, Any], groups: Sequence[Sequence[Summary]], swaps: Sequence[Swap] = ()
    ) -> dict[str, Any]:
        """Add a step to the history, and return its rolling means and alarms. A new stage starts a new history."""
        if record["stage"] != self._stage:
            self._stage, self._points, self._inversions = record["stage"], [], InversionWatch(self._reward)
        counted = [episode for group in groups for episode in group if not episode.left_out]
        if stage_episodes := by_weight(episode for episode in counted if episode.task.stage == self._stage):
            terms = weighted(mean_totals([episode.terms for episode in stage_episodes]), self._reward)
            costs = {name: record[key] for name in self._reward.constraints if (key := f"constraints/{name}") in record}
            scores = scores_of(one for one in stage_episodes if not (self._self_play and one.player))
            point = alarms.Point(
                step=record["step"],
                earned=sum(terms.values()) if (mean := mean_return(stage_episodes)) is None else mean,
                score=fmean(scores) if scores else None,
                terms=terms,
                entropy_bits=action_bits(action_counts(counted)),
                choices=max(episode.choices for episode in counted),
                tied=0.0 if "distill/kl" in record else record["tied_groups"],  # A teacher teaches in ties too.
                costs=costs,
            )
            self._points.append(point)
            if len(self._points) > _WINDOWS_KEPT * self._window:
                del self._points[: self._window]
        self._inversions.observe(groups)
        return self._unearned.observe(record["step"], swaps) | self._rolling() | self._alarms()

    def state(self) -> dict[str, Any]:
        """Return the stage's history and its active alarms as JSON data, for a checkpoint."""
        watches = {"inversions": self._inversions.state(), "unearned": self._unearned.state()}
        return {"stage": self._stage, "ringing": self._active, "points": list(map(asdict, self._points)), **watches}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from the history that `state` returned."""
        self._stage, self._active = state["stage"], state["ringing"]
        self._points = [alarms.Point(**point) for point in state["points"]]
        if "inversions" in state:  # Checkpoints of the first release have neither entry.
            self._inversions.restore(state["inversions"])
            self._unearned.restore(state["unearned"])

    def _rolling(self) -> dict[str, float]:
        recent, metrics = self._points[-_ROLLING_WINDOWS * self._window :], {}
        for name, values in (("return", [p.earned for p in recent]), ("score", [p.score for p in recent])):
            if known := {p.step: value for p, value in zip(recent, values, strict=True) if value is not None}:
                metrics[f"rolling/{name}"] = fmean(known.values())
                slope = linear_regression(list(known), list(known.values())).slope if len(known) > 1 else 0.0
                metrics[f"trend/{name}"] = slope
        return metrics

    def _alarms(self) -> dict[str, Any]:
        """Return the active alarms, and those that were raised or cleared at this step.

        Until a new stage has a full window of steps, the alarms of the previous stage stay active.
        """
        if len(self._points) < self._window:
            return {"alarms": list(self._active), "alarm_events": []}
        limits = {cost: constraint.limit for cost, constraint in self._reward.constraints.items()}
        raised = alarms.check(self._points, self._window, limits, self._kinds, self._active)
        scores = [point.score for point in self._points[-self._window :] if point.score is not None]
        solved = bool(scores) and fmean(scores) >= alarms.SOLVED
        inverted = None if solved else self._inversions.alarm(active="REWARD_HACKING" in self._active)
        found = {alarm.code: alarm for alarm in (inverted, self._unearned.alarm, *raised) if alarm}
        events = [asdict(alarm) | {"event": "onset"} for code, alarm in found.items() if code not in self._active]
        events += [{"code": code, "event": "recovery"} for code in self._active if code not in found]
        self._active = list(found)
        return {"alarms": list(found), "alarm_events": events}


class MixWatch:
    """Watches each member of a mix separately, since one member's rising score could hide another's hack."""

    def __init__(self, recipe: Recipe, kinds: Mapping[str, Kind], by_row: Collection[str] = ()) -> None:
        self._reward, self._members = recipe.reward, {}
        for name in dict.fromkeys(map(member_name, recipe.curriculum.stages or ())):
            own = {key: _of(name, getattr(recipe.reward, key)) for key in ("weights", "constraints")}
            self._members[name] = StageWatch(
                recipe.reward.model_copy(update=own),
                recipe.alarms.window,
                _of(name, kinds),
                by_row,
                self_play=recipe.self_play,
            )

    def observe(
        self, record: Mapping[str, Any], groups: Sequence[Sequence[Summary]], swaps: Sequence[Swap] = ()
    ) -> dict[str, Any]:
        """Return each member's metrics under `envs/NAME/`, and the alarms of all members together."""
        fields: dict[str, Any] = {"alarms": [], "alarm_events": []}
        for name, watch in self._members.items():
            own = [group for group in groups if member_name(group[0].task.stage) == name]
            metrics = self._metrics(own)
            swapped = [swap for swap in swaps if member_name(swap.stage) == name]
            seen = watch.observe({**record, **metrics, "stage": record[f"envs/{name}/stage"]}, own, swapped)
            fields |= {key: seen.pop(key) for key in list(seen) if key.startswith(("earned/", "unearned/"))}
            for event in seen.pop("alarm_events"):
                detail = f"in {name}, {event.get('detail', 'cleared')}"
                fields["alarm_events"].append(event | {"env": name, "detail": detail})
            fields["alarms"] += [code for code in seen["alarms"] if code not in fields["alarms"]]
            fields |= {f"envs/{name}/{key}": value for key, value in (metrics | seen).items()}
        return fields

    def state(self) -> dict[str, Any]:
        """Return every member's history as JSON data, for a checkpoint."""
        return {"envs": {name: watch.state() for name, watch in self._members.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from the histories that `state` returned."""
        for name, watch in self._members.items():
            watch.restore(state["envs"][name])

    def _metrics(self, groups: Sequence[Sequence[Summary]]) -> dict[str, Any]:
        episodes = [episode for group in groups for episode in group]
        weighted_episodes = by_weight(episodes)
        scores = scores_of(weighted_episodes)
        compared = [group for group in groups if len(group) > 1] or [episodes] * (len(episodes) > 1)
        return {
            "episodes": len(episodes),
            "failures": sum(episode.failed for episode in episodes),
            "score": fmean(scores) if scores else None,
            "return": mean_return(weighted_episodes),
            "tied_groups": fmean(is_tied(group, self._reward.constraints) for group in compared) if compared else 0.0,
        }


def _of(member: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries whose names belong to this member of the mix."""
    return {name: value for name, value in values.items() if member_name(name) == member}

"""The rows of metrics.jsonl, monitor.jsonl and samples.jsonl."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from orchestrator.config.schema import RewardConfig
from orchestrator.core.episodes import Ending, Episode, Group, Turn, mean_by_name, mean_totals, scores_of
from orchestrator.credit.returns import plain_return
from rewards import POTENTIAL, compose


def rollout_record(groups: Sequence[Group], reward: RewardConfig, costs: Sequence[str] = ()) -> dict[str, Any]:
    """Failed episodes are counted, and left out of every mean."""
    episodes = [episode for group in groups for episode in group]
    sound = [episode for episode in episodes if not episode.failed]
    paid = [episode for episode in sound if episode.has_return]
    turns = [turn for episode in sound for turn in episode.turns]
    sampled = [turn.sampled for turn in turns if turn.sampled]
    endings = Counter(episode.ending for episode in episodes)
    terms = [name for name in reward.weights if name != POTENTIAL]
    return {
        "return": fmean(plain_return(episode, reward) for episode in paid) if paid else None,
        "score": fmean(scores) if (scores := scores_of(sound)) else None,
        "episodes": len(episodes),
        "failures": len(episodes) - len(sound),
        "timeouts": endings[Ending.TIMEOUT],
        "dropped_tasks": sum(group[0].ending is Ending.DROPPED for group in groups),
        "turns": len(turns),
        "cut_off_replies": sum(turn.cut_off for turn in turns),
        **call_counts(sound),
        **_prefixed("terms", mean_totals([episode.terms for episode in paid], terms)),
        **_prefixed("costs", mean_totals([episode.costs for episode in sound], costs)),
        **_prefixed("metrics", mean_by_name(episode.metrics for episode in sound)),
        **{f"ended/{ending}": endings[ending] for ending in Ending},
        "tokens/total": sum(turn.length for turn in sampled),
    }


def call_counts(episodes: Sequence[Episode]) -> dict[str, int]:
    """Only where there were tools."""
    turns = [turn for episode in episodes for turn in episode.turns]
    if not any(episode.tools for episode in episodes) and not any(turn.tools for turn in turns):
        return {}
    return {
        "tool_calls": sum(len((turn.message or {}).get("tool_calls", ())) for turn in turns),
        "malformed_calls": sum(turn.malformed for turn in turns),
    }


def action_bits(turns: Sequence[Turn]) -> float:
    counts = Counter(turn.action for turn in turns)
    return sum(count / len(turns) * math.log2(len(turns) / count) for count in counts.values())


def episode_record(step: int, group: int, episode: Episode, reward: RewardConfig) -> dict[str, Any]:
    return {
        "step": step,
        "group": group,
        "replica": episode.replica,
        "stage": episode.task.stage,
        "task_seed": episode.task.seed,
        "score": episode.score,
        "return": plain_return(episode, reward),
        "turns": len(episode.turns),
        "terms": episode.terms,
        "costs": episode.costs,
        "metrics": episode.metrics,
        "ending": episode.ending.value,
        "error": episode.error,
    }


def sample_rows(step: int, groups: Sequence[Group], reward: RewardConfig) -> list[dict[str, Any]]:
    """The step's best-paid and worst-paid episodes, a row a turn."""
    played = [
        (plain_return(ep, reward), number, ep)
        for number, group in enumerate(groups)
        for ep in group
        if ep.turns and ep.ending is not Ending.UNREWARDED
    ]
    played.sort(key=lambda entry: entry[0])
    return [
        {"step": step, "sample": which, "group": group, "replica": episode.replica, "score": episode.score} | row
        for which, (_, group, episode) in zip(("best", "worst"), played[-1:] + played[:1], strict=False)
        for row in turn_rows(episode, reward)
    ]


def turn_rows(episode: Episode, reward: RewardConfig) -> list[dict[str, Any]]:
    return [
        {
            "turn": number,
            "observation": shortened(turn.observation),
            "action": shortened(turn.reply),
            "reward": compose(turn.terms, reward.weights),
            "terms": ", ".join(f"{name} {value:+.3g}" for name, value in (turn.terms | turn.costs).items() if value),
            "notes": shortened("; ".join(f"{name}: {text}" for name, text in turn.notes.items())),
        }
        for number, turn in enumerate(episode.turns)
    ]


def shortened(text: str, most: int = 1000) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}\u2026"


def evaluation_record(result: dict[str, Any]) -> dict[str, Any]:
    return {"eval/score": result["score"], "eval/return": result["return"]} | {
        f"eval/{name}/score": stage["score"] for name, stage in result["stages"].items()
    }


def _prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}

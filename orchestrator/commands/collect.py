"""Collect episodes without training, and store them in shards. Only a limited number is ever in memory."""

import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from envs import Task
from envs.data.stores import as_uri, shown
from orchestrator.commands.evaluate import as_played, open_policy, tokenizer_of
from orchestrator.config.reading import as_json
from orchestrator.config.schema import UNTRAINED, Recipe, is_url
from orchestrator.config.secrets import redact
from orchestrator.config.trained_settings import FROM_THE_RUN, overridden_settings
from orchestrator.core import files
from orchestrator.core.episodes import PackedGroup
from orchestrator.core.errors import UsageError, located
from orchestrator.core.formats import FORMAT
from orchestrator.core.interrupts import Interrupted, deferred_interrupts
from orchestrator.core.progress import Progress
from orchestrator.loop.evaluation import check_training_rows
from orchestrator.monitor.records import Packer, rollout_record
from orchestrator.rollout.env_factory import opened_env, reward_models_of
from orchestrator.rollout.failures import EnvFailureWatch
from orchestrator.rollout.jobs import MAX_LIVE_REPLICAS, PendingGroup, Workers
from orchestrator.rollout.player import Agent
from orchestrator.runs.folder import RunFolder, claim_folder
from orchestrator.runs.inputs import Models
from orchestrator.runs.pointers import Pointer
from orchestrator.runs.tokenizer import store_tokenizer
from orchestrator.tasks.source import DataOrder, make_task

MAX_EPISODES = 10**9
_SHARD_EPISODES = 1000
_SHARD_S = 60.0
_OVERRIDES = "policy_overrides"
_SUMMED = ("episodes", "failures", "left_out", "unscored", "seconds")
_ROW: files.Fields = {
    **dict.fromkeys(("step", "episodes", "failures"), int),
    **dict.fromkeys(("seconds", "score", "return"), float | int | None),
}


def collect(
    recipe: Recipe, policy: str, episodes: int, out: Path, *, resume: bool = False, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """Play training tasks with the policy until `out` holds `episodes` episodes, and return their totals.

    The curriculum's stages take turns, and episode N is always the same task, so a resumed collection repeats none.
    In self-play a game counts once towards `episodes`, although it gives an episode for each player.
    """
    if not 0 < episodes <= MAX_EPISODES:
        raise UsageError(f"--episodes: should be from 1 to {MAX_EPISODES:,}")
    check_training_rows(recipe, begun=resume and RunFolder(out.expanduser()).rollout.exists())
    with located(f"--policy {shown(policy)}"):
        name = redact(_stable_name(policy), recipe.env.options)
    header: dict[str, Any] = {"format": FORMAT, "policy": name}
    recorded, earlier = recipe, _stored_header(out)
    # A folder that began without this key stores the recipe as it was given, and goes on doing so.
    if (not earlier or _OVERRIDES in earlier) and (played := as_played(recipe, policy, overrides)):
        header[_OVERRIDES] = overridden_settings(overrides)
        recorded = recipe if recipe.env.opponent == UNTRAINED else played  # That opponent plays the recipe's own.
    with claim_folder(out, recorded, resume=resume, rollout=True) as folder:
        if folder.rollout.exists() and (before := _stored_policy(folder)) != name:
            raise UsageError(f"--policy: {folder.path} holds episodes of {before}; use that policy, or another --out")
        shards = _Shards(recipe, folder)
        if shards.episodes > episodes:
            raise UsageError(f"--episodes: {folder.path} already holds {shards.episodes}; ask for at least that many")
        if shards.episodes < episodes:
            models = Models(folder.path, _models_played(recipe, policy))
            if shards.episodes:
                models.check_unchanged()
            with open_policy(recipe, policy, overrides, sampling=True) as (workers, agent), deferred_interrupts():
                files.write_file(folder.rollout, json.dumps(header | {"episodes_wanted": episodes}).encode())
                folder.begin(recorded, shards.count)
                models.record()
                store_tokenizer(tokenizer_of(recipe, policy), folder.path)
                tasks = map(_order_of(folder).applied, _tasks(recipe, range(shards.episodes, episodes)))
                with Progress("Collecting", episodes, "episodes", done=shards.episodes) as progress:
                    _stream(workers, agent, tasks, shards, recipe, progress)
        summary = header | shards.totals()
        files.write_json(folder.rollout, summary)
        return summary


def stored_overrides(out: Path) -> list[str]:
    """Return the overrides of a trained policy's settings that a collection began with, so that a resume keeps them."""
    stored = _stored_header(out).get(_OVERRIDES) or {}
    return [f"policy.{key}={as_json(stored[key])}" for key in FROM_THE_RUN if key in stored]


def _stored_header(out: Path) -> dict[str, Any]:
    """Return the contents of rollout.json, or nothing if it is missing or damaged. `_stored_policy` reports damage."""
    with suppress(files.Damaged):
        if (file := RunFolder(out.expanduser()).rollout).is_file():
            return dict(files.read_json(file, {"policy": str}))
    return {}


def _models_played(recipe: Recipe, policy: str) -> list[str]:
    """Return the models that must not change before a resume. A run's model changes if the run is extended."""
    own = recipe.policy.model if policy == "model" else str(RunFolder(Path(policy).expanduser()).model)
    return [own, *(model.source for model in reward_models_of(recipe.env).values())]


def _stored_policy(folder: RunFolder) -> str:
    try:
        return str(files.read_json(folder.rollout, {"policy": str})["policy"])
    except files.Damaged as error:
        raise UsageError(f'{error}. To resume, write {{"policy": "THE SAME POLICY"}} into it') from None


def _stable_name(policy: str) -> str:
    """Return a name for the policy that depends neither on the working directory nor on which step is best later."""
    if is_url(policy) or policy.startswith("constant:") or not (pointer := Pointer.parse(policy)).may_be_a_run:
        return shown(policy) if is_url(policy) else policy
    run = shown(pointer.run) if as_uri(pointer.run) else str(Path(pointer.run).expanduser().resolve())
    return f"{run}@{pointer.find()[1]}" if pointer.at else run


def _order_of(folder: RunFolder) -> DataOrder:
    """Return the order of rows. A folder that began without shuffling keeps that order, so that no row repeats."""
    first = next((group[0] for file in folder.episode_files() for group in folder.read_episodes(file)), None)
    return DataOrder(first is None or bool(first.task.shuffle_seed))


def _tasks(recipe: Recipe, numbers: range) -> Iterator[Task]:
    stages = tuple(dict.fromkeys(recipe.curriculum.stages or ()))
    return (make_task(recipe.seed, stages[n % len(stages)], "train", n // len(stages)) for n in numbers)


def _stream(
    workers: Workers, agent: Agent, tasks: Iterator[Task], shards: "_Shards", recipe: Recipe, progress: Progress
) -> None:
    """Play the tasks and store their episodes in order, submitting enough ahead to keep every worker busy."""
    ahead = 2 * MAX_LIVE_REPLICAS * max(recipe.cluster.env_workers, 1)
    window, pack = deque[PendingGroup](), Packer(recipe.reward)
    try:
        while True:
            window += (orders := workers.submit(list(islice(tasks, ahead - len(window))), 1, agent, pack))
            progress.follow(orders)
            if not window:
                break
            workers.wait([window[0]])
            while window and window[0].done():
                shards.add(window.popleft().result())
    except Interrupted:
        shards.flush()
        raise
    shards.flush()


class _Shards:
    """Writes episodes to the folder in shards, and keeps count of those that are stored.

    A shard counts only once its row is in metrics.jsonl, which is written last. If a row is lost, that shard and all
    later ones are played again.
    """

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._recipe, self._folder = recipe, folder
        with opened_env(recipe.env) as env:
            self._failures = EnvFailureWatch(env, recipe.env.max_failure_share)
        rows = self._rows()
        self.count, self.episodes = len(rows), sum(row.get("games", row["episodes"]) for row in rows)
        self._groups: list[PackedGroup] = []
        self._since = time.monotonic()

    def add(self, group: PackedGroup) -> None:
        """Buffer a finished group, and write a shard once there are enough or enough time has passed."""
        self._groups.append(group)
        if len(self._groups) == _SHARD_EPISODES or time.monotonic() - self._since > _SHARD_S:
            self.flush()

    def flush(self) -> None:
        """Write the buffered episodes as one shard, then its row of metrics."""
        if not self._groups:
            return
        groups, self._groups = self._groups, []
        self._failures.check(groups)
        folder, reward, step = self._folder, self._recipe.reward, self.count + 1
        folder.write_episodes(step, groups)
        started, self._since = self._since, time.monotonic()
        record = {"step": step, "seconds": self._since - started} | rollout_record(groups, reward)
        files.append_rows(folder.metrics, [record])
        self.count, self.episodes = step, self.episodes + len(groups)

    def totals(self) -> dict[str, Any]:
        """Combine the shards' counts and means. In shards of earlier releases, the means exclude failed episodes."""
        rows = [dict.fromkeys(("unscored", "left_out"), row["failures"]) | row for row in self._rows()]
        totals: dict[str, Any] = {key: sum(row[key] for row in rows) for key in _SUMMED}
        worst = min((row["return"] for row in rows if row["return"] is not None), default=None)
        # A shard in which nothing finished has no return, and counts as the worst of the others.
        rows = [row | {"return": worst} if row["return"] is None else row for row in rows]
        for key, missing in (("score", "unscored"), ("return", "left_out")):
            known = [(row[key], row["episodes"] - row[missing]) for row in rows if row[key] is not None]
            totals[key] = sum(mean * n for mean, n in known) / sum(n for _, n in known) if known else None
        return totals

    def _rows(self) -> list[dict[str, Any]]:
        numbered = enumerate(files.read_rows(self._folder.metrics, _ROW), 1)
        return [row for _, row in takewhile(lambda pair: pair[0] == pair[1]["step"], numbered)]

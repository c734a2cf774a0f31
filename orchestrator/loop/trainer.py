"""One step of training, and the state that spans steps."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envs import Task
from orchestrator.client import Client, TrainingClient
from orchestrator.config.schema import PAST, Recipe
from orchestrator.core.episodes import Group, PackedGroup
from orchestrator.core.interrupts import Interrupted
from orchestrator.core.progress import Progress
from orchestrator.core.sampling import ChatRequest
from orchestrator.core.seeds import derive_seed
from orchestrator.credit.objective import Objective
from orchestrator.learn.contract import LanguageLearner, Learner, Metrics, Prepared
from orchestrator.learn.schedule import Pace, exploration_left, learning_rate
from orchestrator.loop.evaluation import Evaluation, evaluate_agent, evaluation_agent, training_agent
from orchestrator.loop.policies import opponent_in
from orchestrator.loop.swaps import Swapper
from orchestrator.monitor.gap import check_gap
from orchestrator.monitor.hacking.unearned import Swap
from orchestrator.monitor.monitor import Monitor
from orchestrator.monitor.records import Packer, rollout_record
from orchestrator.rollout.buffer import RolloutBuffer, Taken
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.failures import EnvFailureWatch, EpisodesFailed, FitWatch, OpeningWatch
from orchestrator.rollout.opponents import past_opponent, past_pool, versus
from orchestrator.runs.checkpoints import Checkpoint, Checkpoints
from orchestrator.tasks.arms_race import ArmsRace
from orchestrator.tasks.curriculum import TaskSource, curriculum_for
from orchestrator.tasks.row_choice import RowChoice
from orchestrator.tasks.source import DataOrder

_WRITING_TEMPERATURE = 0.8
_FAULTS = ("replaced_workers", "replaced_samplers", "replayed_groups")
_COUNTS = ("skipped_updates", "tokens/computed")
# After the first update, the weights differ from the sampler's on purpose.
_OF_FIRST_UPDATE = {"logprob_gap", "logprob_gap/mean"}
_Stateful = TaskSource | Objective | Monitor | ArmsRace | DataOrder | RowChoice | Pace


@dataclass(frozen=True)
class StepResult:
    """A step's row of metrics.jsonl, and the groups that it played."""

    record: dict[str, Any]
    packed: list[PackedGroup]
    advantages: list[list[float | None]]
    """For each group, the advantage of each of its stored rows. It is empty if the learner does not tell them."""

    @property
    def groups(self) -> list[Group]:
        """The whole episodes, which are unpacked only when this is read."""
        return [group.sealed.open() for group in self.packed]


def update(client: Client, prepared: Prepared, lr: float) -> Metrics:
    """Make an optimizer step on each prepared part, and return the metrics of the whole step."""
    updates = [client.forward_backward(part) | client.optim_step(lr) for part in prepared.parts]
    metrics = defaultdict(float, {"updates": 0} | prepared.metrics)
    for made in updates:
        metrics["updates"] = metrics["updates"] + 1 - made["skipped_updates"]
        for name in made.keys() - _OF_FIRST_UPDATE:
            metrics[name] = metrics.get(name, 0) + (made[name] if name in _COUNTS else made[name] / len(updates))
    for name in _OF_FIRST_UPDATE & updates[0].keys() if updates else ():
        metrics[name] = max(metrics[name], updates[0][name])
    return finite(metrics)


def _advantages(taken: Taken, prepared: Prepared) -> list[list[float | None]]:
    """Return the advantages of all the groups that were played. Those that a refill replaced have none."""
    trained = dict(zip(map(id, taken.trained), prepared.advantages, strict=False))
    return [trained.get(id(one)) or [None] * (one.rows.stop - one.rows.start) for one in taken.played if trained]


def finite(metrics: Metrics) -> Metrics:
    """Return the metrics that are finite. A skipped update leaves others, which JSON cannot hold."""
    return {name: value for name, value in sorted(metrics.items()) if math.isfinite(value)}


class Trainer:
    """Makes one step at a time: it has episodes played, trains on them, and moves the curriculum on."""

    def __init__(self, recipe: Recipe, client: TrainingClient, findings: Sequence[Mapping[str, Any]] = ()) -> None:
        """`findings` are those of the audit that the run began with."""
        self._recipe, self._client = recipe, client
        self.steps_done, self._has_played = 0, False
        self._objective = Objective(recipe.reward)
        self._order = DataOrder()
        with opened_env(recipe.env) as env:
            self._curriculum = curriculum_for(env, recipe.curriculum, recipe.seed)
            self._failures = EnvFailureWatch(env, recipe.env.max_failure_share)
            self._swapper = Swapper(recipe, env, client.workers)
            self._monitor = Monitor(recipe, dict(env.terms), self._swapper.by_row, findings)
            self._cell, self._rows = env.cell_text, RowChoice(env.row_key, recipe.reward.constraints)
            self._costs, self.scored = tuple(env.costs), env.scored
            self._race = ArmsRace(env.adversary(), recipe.adversary, recipe.steps) if recipe.adversary.rounds else None
        self._fit, self._openings, self._pace = FitWatch(), OpeningWatch(), Pace(recipe.algorithm)
        self._buffer = RolloutBuffer(
            recipe,
            client.workers,
            training_agent(recipe, for_learner=True),
            Packer(recipe.reward, with_episodes=True),
            self._next_tasks,
            opponent_in("env", recipe),
        )
        opponent = opponent_in("eval", recipe) if recipe.eval.episodes else None
        self._evaluated = versus(opponent, evaluation_agent(recipe), every_seat=True)
        self._faults = Counter(client.workers.faults)

    def step(self) -> StepResult:
        """Play a batch of groups, train on it, and return the step's metrics."""
        recipe, algorithm = self._recipe, self._recipe.algorithm
        step, position = self.steps_done + 1, self._curriculum.position()
        started = time.perf_counter()

        opponent = self._choose_past_opponent() if recipe.env.opponent == PAST else {}
        taken, swaps, swapping_s = self._play(step)
        groups, played = taken.played, time.perf_counter()

        lr = learning_rate(algorithm, step, recipe.steps) * self._pace.factor
        # Extending a run stretches the schedule, which must not bring back exploration that has faded.
        self._objective.pull = min(self._objective.pull, exploration_left(algorithm, step, recipe.steps))
        sealed = [group.sealed for group in taken.trained]
        if distill := algorithm.distill:
            hints = [self._cell(group[0].task, distill.hint) if distill.hint else "" for group in taken.trained]
            prepared = self._client.distill(sealed, self._objective, hints)
        else:
            prepared = self._client.prepare(sealed, self._objective, lr)
        learned = update(self._client, prepared, lr)
        self._objective.running |= prepared.averages
        self._curriculum.observe(groups)
        if algorithm.name == "grpo" and not distill:  # A critic or a teacher teaches in a tied group too.
            self._rows.observe(groups)
            # The learner's share of ties leaves out the groups in which no episode got its rewards.
            compared = sum(any(episode.has_return for episode in group) for group in taken.trained)
            self._pace.observe((1 - learned["tied_groups"]) * compared / algorithm.groups)
        applied = self._objective.observe(groups)
        raced = self._race.observe(groups, step, self._write) if self._race else {}
        self.steps_done = step
        finished = time.perf_counter()

        record = {
            "step": step,
            "seconds": finished - started,
            "seconds/rollout": played - started,
            **({"seconds/swaps": swapping_s} if swaps else {}),
            "seconds/update": finished - played,
            **position,
            **opponent,
            **rollout_record(groups, recipe.reward, self._costs),
            **taken.metrics,
            **self._new_faults(),
            "lr": lr,
            **learned,
            **applied,
            **raced,
        }
        check_gap(record)
        return StepResult(record | self._monitor.observe(record, groups, swaps), groups, _advantages(taken, prepared))

    def evaluate(self) -> Evaluation:
        """Score the present policy on the held-out tasks."""
        return evaluate_agent(self._recipe, self._client.workers, self._evaluated)

    def save(self, checkpoints: Checkpoints, spare: int | None = None) -> None:
        """Write a checkpoint of this step. Old ones are deleted, except that of the step `spare`."""
        state = {name: part.state() for name, part in self._stateful().items()}
        checkpoints.save(
            self.steps_done,
            state,
            lambda folder: self._client.learners.call(Learner.save, folder),
            self._recipe.checkpoint.keep,
            spare,
        )

    def load(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint of this run."""
        self._client.learners.call(Learner.load, checkpoint.folder)
        self._order.shuffled = False  # A checkpoint that does not say so is of a run that kept one order.
        self._restore(checkpoint)
        self.steps_done = checkpoint.step

    def begin_from(self, checkpoint: Checkpoint) -> None:
        """Start from another run's weights and curriculum position, with a fresh optimizer."""
        self._client.learners.call(Learner.begin_from, checkpoint.folder)
        self._restore(checkpoint)

    def close(self) -> None:
        """Cancel the episodes that are still being played."""
        self._buffer.cancel()
        self._swapper.close()

    def _restore(self, checkpoint: Checkpoint) -> None:
        for name, state in checkpoint.state.items():
            self._stateful()[name].restore(state)

    def _choose_past_opponent(self) -> dict[str, int]:
        """Bring the pool of past weights up to date, have one of them play this step, and return which as a metric."""
        step = past_opponent(self._recipe.seed, self.steps_done)
        self._client.learners.call(LanguageLearner.choose_past_opponent, past_pool(self.steps_done), step)
        return {"opponent_step": step}

    def _play(self, step: int) -> tuple[Taken, list[Swap], float]:
        """Get the step's groups. If the run must stop, the state stays as it was, so a resume repeats the step."""
        before = [(part, part.state()) for part in (self._curriculum, self._race) if part]
        try:
            taken, started = self._take(step), time.perf_counter()
            self._failures.check(taken.played)
            self._fit.check(taken.played)
            swaps = self._swapper.swaps(step, taken.played)
        except (Interrupted, EpisodesFailed):
            for part, state in before:
                part.restore(state)
            raise
        self._openings.check(taken.played)
        return taken, swaps, time.perf_counter() - started

    def _take(self, step: int) -> Taken:
        """Wait for the step's groups. The first step reports its progress, since no step's time is known yet."""
        if self._has_played:
            return self._buffer.take(step)
        self._has_played = True
        with Progress(f"Step {step}, playing", self._recipe.algorithm.groups, "groups") as progress:
            return self._buffer.take(step, progress.follow)

    def _next_tasks(self, count: int) -> list[Task]:
        tasks = self._rows.choose(count, lambda more: list(map(self._order.applied, self._curriculum.next_tasks(more))))
        return self._race.shape(tasks, self.steps_done + 1) if self._race else tasks

    def _new_faults(self) -> dict[str, int]:
        before, self._faults = self._faults, Counter({name: self._client.workers.faults[name] for name in _FAULTS})
        return {name: self._faults[name] - before[name] for name in _FAULTS}

    def _stateful(self) -> dict[str, _Stateful]:
        parts: dict[str, _Stateful] = {
            "curriculum": self._curriculum,
            "objective": self._objective,
            "monitor": self._monitor,
            "data_order": self._order,
            "rows": self._rows,
            "pace": self._pace,
        }
        return parts | {"arms_race": self._race} if self._race else parts

    def _write(self, prompts: Sequence[str]) -> list[str]:
        seed = self._recipe.seed
        requests = [
            ChatRequest(
                text=text, seed=derive_seed(seed, "write", self.steps_done, i), temperature=_WRITING_TEMPERATURE
            )
            for i, text in enumerate(prompts)
        ]
        return [reply.text if reply else "" for reply in self._client.learners.call(LanguageLearner.write, requests)]

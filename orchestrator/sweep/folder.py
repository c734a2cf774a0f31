"""A sweep's folder: what was asked, and what became of each trial."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.commands.train import models_of
from orchestrator.config.secrets import concealed, concealed_outside_env, with_secrets_of
from orchestrator.core.errors import UsageError
from orchestrator.core.files import Damaged, read_json, write_file
from orchestrator.core.formats import FORMAT, check_format
from orchestrator.core.interrupts import check_interrupt
from orchestrator.runs.data_files import DataFiles
from orchestrator.runs.models import Models
from orchestrator.runs.resuming import first_difference
from orchestrator.sweep.plan import Plan
from orchestrator.sweep.search import draw, settings_of
from orchestrator.sweep.trials import Status, Trial, mean_of, ranked

MARKER = "sweep.json"

Rows = list[dict[str, Any]]
_MAY_CHANGE = (
    "samples",
    "parallel",
    "recipe.cluster.",
    "recipe.checkpoint.",
    "recipe.wandb.",
    "recipe.policy.trust_remote_code",
)


class SweepFolder:
    def __init__(self, plan: Plan, path: Path, on_change: Callable[[Rows], None], uri: str | None = None) -> None:
        self.plan, self.path, self._on_change = plan, path, on_change
        self.write_error: OSError | None = None
        self._check_same_sweep()
        self.trials = {one.number: one for one in map(_read_trial, sorted(path.glob("trials/*/trial.json")))}
        self.group = f"{path.name}-{hashlib.sha256(os.fsencode(uri or path)).hexdigest()[:6]}"
        """For wandb."""

    @property
    def unfinished(self) -> list[int]:
        """Failed trials get another try: the cause may have been the cluster's."""
        over = {number for number, one in self.trials.items() if one.status in (Status.FINISHED, Status.STOPPED)}
        return [number for number in range(self.plan.size) if number not in over]

    def begin(self, number: int) -> Trial:
        check_interrupt()
        draws = self.trials[number].draws if number in self.trials else draw(self.plan, number, self.trials.values())
        self.record(trial := Trial(number, draws))
        return trial

    def record(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        try:
            self.trial_folder(trial).mkdir(parents=True, exist_ok=True)
            write_file(self.trial_folder(trial) / "trial.json", json.dumps(asdict(trial), indent=2).encode())
            self.publish()
        except OSError as error:
            self.write_error = error
            raise

    def publish(self) -> None:
        rows, text = self.rows(), io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        write_file(self.path / "trials.csv", text.getvalue().encode())
        self._on_change(rows)

    def trial_folder(self, trial: Trial) -> Path:
        return self.path / "trials" / f"{trial.number:04d}"

    def run_folder(self, trial: Trial, seed: int) -> Path:
        return self.trial_folder(trial) / f"seed-{seed}"

    def settings(self, trial: Trial) -> dict[str, Any]:
        return settings_of(self.plan, trial.draws)

    def rows(self) -> Rows:
        """Best first."""
        return [self._row(trial) for trial in ranked(self.trials.values())]

    def _row(self, trial: Trial) -> dict[str, Any]:
        by_seed = {one["seed"]: one["score"] for one in trial.outcomes}
        return {
            "trial": trial.number,
            **concealed(self.settings(trial)),
            "score": trial.score,
            "status": trial.status.value,
            "broken_constraints": " ".join(trial.broken),
            "return": mean_of(trial.outcomes, "return"),
            "steps_done": trial.reports[-1]["steps"] if trial.reports else 0,
            **{f"score/seed-{seed}": by_seed.get(seed) for seed in self.plan.seeds},
            "folder": self.trial_folder(trial).relative_to(self.path).as_posix(),
            "error": trial.error.strip().rpartition("\n")[2],
        }

    def _check_same_sweep(self) -> None:
        plan, file = self.plan, self.path / MARKER
        asked = plan.config.model_dump(mode="json", exclude={"set"}, exclude_none=True)
        asked = json.loads(json.dumps(asked | {"format": FORMAT, "seeds": plan.seeds, "recipe": plan.base}))
        data = DataFiles(self.path, [corner.env for corner in plan.corners])
        models = Models(self.path, [name for corner in plan.corners for name in models_of(corner)])
        if file.exists():
            check_format(self.path)
            try:
                stored = read_json(file, {"space": dict, "samples": int, "recipe": dict})
            except Damaged as error:
                raise UsageError(f"{error}. Restore it, or choose another --out") from None
            if difference := first_difference(_public(with_secrets_of(stored, asked)), _public(asked), _MAY_CHANGE):
                raise UsageError(f"{self.path} holds another sweep: {difference}. Undo that, or choose another --out")
            if list(stored["space"]) != list(asked["space"]) or stored["samples"] > asked["samples"]:
                raise UsageError(f"{self.path} holds another sweep: keep the order of `space`, and `samples` no lower")
            if any(self.path.glob("trials/*/seed-*/config.yaml")):
                data.check_unchanged("choose another --out")
                models.check_unchanged()
        write_file(file, json.dumps(_public(asked), indent=2).encode())
        data.record()
        models.record()
        write_file(self.path / ".gitignore", b"*\n")  # `ray job submit` obeys it too


def _public(sweep: dict[str, Any]) -> dict[str, Any]:
    space = {
        key: {kind: concealed({key: values})[key] for kind, values in dimension.items()}
        for key, dimension in sweep["space"].items()
    }
    recipe = concealed_outside_env(sweep["recipe"]) | {"env": concealed(sweep["recipe"]["env"])}
    return sweep | {"space": space, "recipe": recipe}


def _read_trial(file: Path) -> Trial:
    try:
        stored = read_json(file, {"number": int, "draws": dict, "status": str, "reports": list})
        stored["status"] = Status(stored["status"])
        return Trial(**stored)
    except (Damaged, TypeError, ValueError) as error:
        named = error if isinstance(error, Damaged) else Damaged(file, error)
        raise UsageError(f"{named}. Restore it, or delete {file.parent} to run that trial again") from None


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

"""Run a sweep's unfinished trials, then name the winner, test it, and write the sweep's HTML report."""

import json
import logging
from collections.abc import Callable
from typing import Any

from envs.data.stores import as_uri
from orchestrator.cluster.startup import connect_for
from orchestrator.commands.evaluate import open_policy
from orchestrator.commands.preflight import check_new_training, check_pass_at, check_reward_labels
from orchestrator.config.reading import to_yaml
from orchestrator.config.secrets import concealed, public_settings
from orchestrator.core.errors import RunError
from orchestrator.core.files import read_optional_json, write_file, write_json
from orchestrator.core.formats import FORMAT
from orchestrator.loop.evaluation import evaluate_agent
from orchestrator.report.page import render
from orchestrator.runs.folder import claimed, output_path
from orchestrator.runs.stores import Location, staged
from orchestrator.sweep.folder import MARKER, Rows, SweepFolder
from orchestrator.sweep.plan import Plan, roles_of
from orchestrator.sweep.trials import Status, Trial, broken_constraints, mean_of, outcome, ranked

_SUMMARY = {"winner": int, "eval": dict, "test": dict}

logger = logging.getLogger(__name__)


def run_sweep(
    plan: Plan, out: Location, *, resume: bool = False, on_change: Callable[[Rows], None] = lambda _: None
) -> dict[str, Any]:
    """Run the trials that `out` still lacks, evaluate the winner on the test split, and return the summary.

    `on_change` is called with the table of trials whenever it changes.
    """
    if not resume:
        check_reward_labels(plan.corners[0])
        for corner in plan.corners:
            check_new_training(corner)
            check_pass_at(corner)
    with staged(out, resume=resume) as local, claimed(path := output_path(local), marker=path / MARKER, resume=resume):
        folder, file = SweepFolder(plan, path, on_change, as_uri(out)), path / "summary.json"
        if not folder.unfinished and (summary := read_optional_json(file, _SUMMARY, if_damaged="It is written anew.")):
            logger.info("%s has finished its %d trials; raise `samples` to extend it.", path, plan.size)
            folder.publish()
            return summary
        file.unlink(missing_ok=True)
        with connect_for([(recipe, roles_of(recipe)) for recipe in folder.plan.corners], spare=1):
            from orchestrator.sweep.tuning import run_trials

            run_trials(folder)
            winner = next((one for one in ranked(folder.trials.values()) if one.status is Status.FINISHED), None)
            if winner is None:
                write_page(folder, None)
                errors = (f" Trial {one.number}: {one.error}" for one in folder.trials.values() if one.error)
                raise RunError(f"no trial finished; see {path / 'trials.csv'}.{next(errors, '')}")
            summary = _summarise(folder, winner)
        write_page(folder, summary)
        write_json(file, summary)
        return summary


def _summarise(folder: SweepFolder, winner: Trial) -> dict[str, Any]:
    """Write `best.yaml`, evaluate the winner on the test split, and return the sweep's summary.

    The winner's `eval` score is the best of many, and so too high. Its `test` score played no part in the choice.
    """
    plan, settings, tests = folder.plan, folder.settings(winner), []
    seed = plan.seeds[0]
    origin = folder.run_folder(winner, seed).relative_to(folder.path).as_posix()
    best = to_yaml(public_settings(plan.recipe(settings, seed)))
    write_file(folder.path / "best.yaml", f"# Seed {seed} of the winning trial, as run in {origin}.\n{best}".encode())
    logger.info("Trial %d has won. Evaluating it on the test split.", winner.number)
    for run_seed in plan.seeds:
        recipe = plan.recipe(settings, run_seed)
        recipe = recipe.changed(eval={"split": "test"})
        with open_policy(recipe, str(folder.run_folder(winner, run_seed))) as (workers, agent):
            result = evaluate_agent(recipe, workers, agent).result
        tests.append(outcome(recipe, result) | {"score_ci": result["score_ci"], "episodes": result["episodes"]})
    return {
        "format": FORMAT,
        "trials": {status.value: sum(one.status is status for one in folder.trials.values()) for status in Status},
        "winner": winner.number,
        "settings": concealed(settings),
        "seed": seed,
        "run": origin,
        "eval": _metrics(winner.outcomes),
        "test": _metrics(tests),
    }


def _metrics(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    return {"score": mean_of(outcomes, "score"), "broken_constraints": broken_constraints(outcomes), "seeds": outcomes}


def write_page(folder: SweepFolder, summary: dict[str, Any] | None) -> None:
    """Write the sweep's `report.html`. `summary` is None if no trial finished."""
    from orchestrator.report.charts import scatter

    space, rows = folder.plan.config.space, folder.rows()
    scored = sorted((row for row in rows if row["score"] is not None), key=lambda row: row["trial"])
    charts = []
    for key, dimension in space.items():
        points: dict[str, list[tuple[float | str, float]]] = {}
        for row in scored:
            kind = "broke a constraint" if row["broken_constraints"] else row["status"]
            points.setdefault(kind, []).append((row[key] if dimension.bounds else as_label(row[key]), row["score"]))
        charts.append(scatter(key, points, log=bool(dimension.loguniform)))
    shown = [row | {key: as_label(row[key]) for key in space} for row in rows]
    page = render("sweep.html.j2", name=folder.path.name, summary=summary, charts=charts, rows=shown, keys=list(space))
    write_file(folder.path / "report.html", page)


def as_label(value: Any) -> str:
    """Return a swept value as short text for a chart or a table."""
    if isinstance(value, list):
        return ", ".join(map(as_label, value))
    return value if isinstance(value, str) else json.dumps(value)

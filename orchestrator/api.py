"""The Python API, which the commands of the same names call. Each imports its work when it runs.

A recipe is a file, a bundled name, or its settings as a mapping. Overrides are `["a.b=value"]` or `{"a.b": value}`.
Bad input raises `UsageError`, and a run that fails raises `RunError`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike, fspath
from typing import Any

from envs.runtime.event_loop import running_loop_hidden
from orchestrator.core.loaded_policy import Policy
from orchestrator.core.machine import memory_returned

Location = str | PathLike[str]
RecipeSource = Location | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


def train(
    recipe: RecipeSource,
    out: Location,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    on_step: Callable[[dict[str, Any]], None] = lambda _: None,
    start_from: Location | None = None,
) -> dict[str, Any]:
    """Train a recipe into the folder `out`, and return the run's summary.

    `on_step` gets each row of metrics.jsonl. It may raise `StopRun` to end the run there.
    """
    with training(recipe, out, overrides, resume, start_from) as (_, run):
        return run(on_step=on_step)


@contextmanager
def training(
    recipe: RecipeSource, out: Location, overrides: Overrides, resume: bool, start_from: Location | None
) -> Iterator[tuple[int, Callable[..., dict[str, Any]]]]:
    """Prepare `train`, and yield the run's number of steps with a function that takes `on_step` and trains it."""
    from orchestrator.commands.preflight import load_recipe
    from orchestrator.runs.stores import staged

    with _as_a_command(), staged(out, resume=resume) as folder:
        changes = _as_texts(overrides) + _as_texts({} if start_from is None else {"start_from": start_from})
        resolved = load_recipe(recipe, changes, resuming=folder if resume else None)
        from orchestrator.commands import train as command

        yield resolved.steps, partial(command.train, resolved, folder, resume=resume, audited=True)


def evaluate(
    recipe: RecipeSource,
    policy: Location = "model",
    overrides: Overrides = (),
    *,
    against: Location | None = None,
    out: Location | None = None,
) -> dict[str, Any]:
    """Score a policy on the recipe's held-out tasks, and return what `drillyard eval --json` prints.

    The policy is `model`, `random`, `expert`, `constant:ACTION`, `RUN[@STEP]` or a server's URL.
    """
    from orchestrator.commands import evaluate as command

    with _as_a_command():
        other = None if against is None else fspath(against)
        return command.evaluate(recipe, fspath(policy), _as_texts(overrides), against=other, out=out)


def audit(recipe: RecipeSource, overrides: Overrides = (), *, seconds: float = 15) -> dict[str, Any]:
    """Search the recipe's environment for ways to hack its reward, and return what `audit --json` prints."""
    from orchestrator.auditing import auditor
    from orchestrator.cluster.scoring import local_scorer
    from orchestrator.commands.preflight import load_recipe
    from orchestrator.config.redaction import redacted_errors
    from orchestrator.config.secrets import redact

    with redacted_errors(), running_loop_hidden():
        resolved = load_recipe(recipe, _as_texts(overrides), needs_model=False)
        # In a batch, a reward would vary in its last bits, and look like chance.
        return redact(auditor.audit(resolved, seconds, scorer=local_scorer(resolved, exact=True)), resolved.env.options)


def load_policy(run: Location, *, device: str = "cpu", trust_remote_code: bool = False) -> Policy:
    """Load the policy of a finished run, or of `RUN@STEP`, into this process. This needs no Ray.

    Code that comes with a model runs only with `trust_remote_code`, whatever the run's config.yaml says.
    """
    from orchestrator.commands import trained

    return trained.load_policy(run, device, trust_remote_code)


@contextmanager
def _as_a_command() -> Iterator[None]:
    from orchestrator.config.redaction import redacted_errors

    with redacted_errors(), memory_returned(), running_loop_hidden():
        yield


def _as_texts(overrides: Overrides) -> list[str]:
    from orchestrator.config.reading import as_json

    if isinstance(overrides, Mapping):
        return [f"{key}={as_json(value)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)

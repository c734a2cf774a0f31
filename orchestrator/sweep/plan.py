"""Define the keys of a sweep file, read one, and check its whole space before any trial starts."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from envs.data.data_sets import clear_file_caches
from orchestrator.backends.selection import backend_for
from orchestrator.cluster.roles import Roles
from orchestrator.commands.origin import with_origin
from orchestrator.commands.preflight import resolve
from orchestrator.config import reading
from orchestrator.config.migration import Defaults, former_defaults
from orchestrator.config.reading import anchored, flatten, merged, nested
from orchestrator.config.schema import Count, Positive, Recipe, Section
from orchestrator.config.secrets import concealed
from orchestrator.core.errors import UsageError, located
from orchestrator.loop.evaluation import held_out
from orchestrator.rollout.env_factory import opened_env

MAX_TRIALS = 10_000

Values = Annotated[tuple[JsonValue, ...], Field(min_length=1, max_length=MAX_TRIALS)]

BUNDLED = Path(__file__).parents[2] / "experiments" / "sweeps"

_MAX_CORNERS = 256
_FIXED = {
    "eval": "all trials are judged on the same tasks",
    "env.name": "all trials are judged on the same tasks",
    "env.max_turns": "all trials are judged on the same tasks; env.max_training_turns can be",
    "seed": "list them under `seeds`",
    "wandb": "it changes no result",
    "tensorboard": "it changes no result",
}
_IDLE_WITHOUT: dict[str, tuple[str, Callable[[Recipe], object]]] = {
    "warm_start.": ("warm_start.episodes", lambda recipe: recipe.warm_start.wanted),
    "adversary.": ("adversary.rounds", lambda recipe: recipe.adversary.rounds),
    "algorithm.importance_cap": (
        "cluster.max_staleness or vLLM",
        lambda recipe: recipe.cluster.max_staleness or recipe.cluster.engine == "vllm",
    ),
    "algorithm.clip": (
        "algorithm.epochs above 1, or splits",
        lambda recipe: backend_for(recipe).repeats_batches(recipe),
    ),
    "curriculum.promote_at": ("a second stage", lambda recipe: len(recipe.curriculum.stages or ()) > 1),
}
_ALSO_IN_EVALUATION = ("env.options*", "reward.constraints.*.limit")

logger = logging.getLogger(__name__)


class Dimension(Section):
    """How the values of one recipe key are searched. Exactly one of its keys must be given."""

    uniform: tuple[float, float] | None = None
    """A number between these bounds is drawn for each trial."""
    loguniform: tuple[float, float] | None = None
    """A number between these bounds is drawn for each trial, uniformly in its logarithm."""
    choice: Values | None = None
    """One of these values is drawn for each trial."""
    grid: Values | None = None
    """Every one of these values is tried with every sample."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("say how to search it, such as {grid: [1, 2]} or {uniform: [0, 1]}")
        return value

    @model_validator(mode="after")
    def _is_one_sound_kind(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of uniform, loguniform, choice and grid")
        if self.bounds and not self.bounds[0] < self.bounds[1]:
            raise ValueError("give [low, high] with low below high")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError("the bounds of loguniform must be above 0")
        return self

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The lower and upper bound of a range, or None if the values are listed."""
        return self.uniform or self.loguniform

    @property
    def corners(self) -> tuple[JsonValue, ...]:
        """The listed values, or the two ends of the range."""
        return self.bounds or self.choice or self.grid or ()


class SweepConfig(Section):
    """The settings in a sweep file."""

    recipe: str
    """The recipe to vary: a bundled name, or a path relative to the sweep file."""
    set: dict[str, JsonValue] = {}
    """These recipe keys get the same value in every trial."""
    space: dict[str, Dimension] = Field(min_length=1)
    """This maps each recipe key that is swept to the way in which it is searched."""
    samples: Positive = 1
    """The number of trials for each point of the grid."""
    seeds: tuple[Count, ...] | None = Field(default=None, min_length=1, max_length=100)
    """Each trial makes one run for each of these seeds. With null, it uses the recipe's seed."""
    search: Literal["random", "optuna"] = "random"
    scheduler: Literal["asha", "none"] = "none"
    parallel: Positive | None = None
    """The most trials that run at once. With null, as many run as fit."""


@dataclass(frozen=True)
class Plan:
    """A sweep that has been read, from which the recipe of any trial can be made."""

    config: SweepConfig
    base: dict[str, Any]
    """The recipe's settings as they were written, with the sweep's `set` applied."""
    folder: Path
    """The folder of the sweep file. Paths in `space` are relative to it."""
    defaults: Defaults = Defaults.CURRENT
    """The version of the defaults that the sweep began with."""

    @property
    def grid(self) -> list[dict[str, int]]:
        """The points of the grid. Each maps every `grid` key to an index into that key's values."""
        sizes = {key: range(len(dimension.grid)) for key, dimension in self.config.space.items() if dimension.grid}
        return [dict(zip(sizes, point, strict=True)) for point in itertools.product(*sizes.values())]

    @property
    def size(self) -> int:
        """The number of trials, which is `samples` times the number of points of the grid."""
        return self.config.samples * math.prod(
            len(dimension.grid) for dimension in self.config.space.values() if dimension.grid
        )

    @property
    def seeds(self) -> tuple[int, ...]:
        """The seeds that each trial runs. By default there is only the recipe's."""
        return self.config.seeds or (self.base.get("seed", 0),)

    def recipe(self, settings: Mapping[str, Any], seed: int) -> Recipe:
        """Return the resolved recipe for a trial's swept settings and one seed.

        Trials share the machine, so each has one thread unless the recipe says otherwise.
        """
        swept = [anchored(nested(key, value), self.folder) for key, value in settings.items()]
        written = with_origin(merged({"cluster": {"threads": 1}}, self.base, *swept, {"seed": seed}))
        return resolve(reading.with_overrides(Recipe, self.with_former_defaults(written), ()))

    def with_former_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults of the release that began the sweep, so that all its trials can be compared."""
        return merged(former_defaults(settings, self.defaults), settings)

    @cached_property
    def corners(self) -> list[Recipe]:
        """The resolved recipes at the extremes of the space. Making them checks that the whole space is valid."""
        recipes = []
        for settings in self._corner_settings():
            with located("with " + ", ".join(f"{key}={value}" for key, value in concealed(settings).items())):
                recipes.append(self.recipe(settings, self.seeds[0]))
        return recipes

    def _corner_settings(self) -> Iterator[dict[str, Any]]:
        """Yield every combination of extreme values or, if there are too many, every such value at least once."""
        values = [dimension.corners for dimension in self.config.space.values()]
        if math.prod(map(len, values)) <= _MAX_CORNERS:
            rows: Any = itertools.product(*values)
        else:
            first = [corners[0] for corners in values]
            rows = ([*first[:i], value, *first[i + 1 :]] for i, corners in enumerate(values) for value in corners)
        return (dict(zip(self.config.space, row, strict=True)) for row in rows)


def roles_of(recipe: Recipe) -> Roles:
    """Return the functions that build the actors of a trial's run."""
    return backend_for(recipe).training_roles(recipe)


def load_sweep(name: str | Path, overrides: Sequence[str] = ()) -> Plan:
    """Read a sweep file and check its whole space. An override that names no key of a sweep applies to its recipe."""
    clear_file_caches()
    path = reading.find_file(name, BUNDLED, "sweep")
    settings, folder = reading.read_mapping(path, "sweep", "`recipe` and `space`"), path.resolve().parent
    sweep_overrides = [
        text for text in overrides if text.partition("=")[0].partition(".")[0] in SweepConfig.model_fields
    ]
    with located(name):
        config = _read_config(settings, sweep_overrides)
        recipe = folder / config.recipe if (folder / config.recipe).is_file() else config.recipe
        fixed = [anchored(nested(key, value), folder) for key, value in config.set.items()]
        extra = [
            text.removeprefix("set.") for text in overrides if text not in sweep_overrides or text.startswith("set.")
        ]
        plan = Plan(config, merged(reading.read_settings(recipe), *fixed, overrides=extra), folder)
        _check(plan, [*flatten(merged(*fixed, overrides=extra))] if fixed or extra else [])
    return plan


def _read_config(settings: dict[str, Any], overrides: Sequence[str]) -> SweepConfig:
    """Validate the sweep's own keys with their overrides.

    The keys of `space` contain dots of their own, so an override replaces the search for such a key as a whole.
    """
    searches = [text.removeprefix("space.") for text in overrides if text.startswith("space.")]
    settings = merged(settings, overrides=[text for text in overrides if not text.startswith(("set.", "space."))])
    if searches and isinstance(space := settings.get("space", {}), dict):
        settings["space"] = space | dict(map(reading.read_override, searches))
    return reading.with_overrides(SweepConfig, settings, ())


def _check(plan: Plan, fixed: list[str]) -> None:
    space = plan.config.space
    for key in space:
        for name, reason in _FIXED.items():
            if _overlap(key, name):
                raise UsageError(f"space.{key}: {name} cannot be swept: {reason}")
        for other in (*fixed, *(other for other in space if other != key)):
            if _overlap(key, other):
                raise UsageError(f"space.{key}: {other} is also given, and one would be ignored; keep one of them")
    if plan.config.seeds and "seed" in fixed:
        raise UsageError("seed: `seeds` is also given, and would win; keep one of them")
    if plan.size > MAX_TRIALS:
        raise UsageError(f"space: it makes {plan.size:,} trials; a sweep has at most {MAX_TRIALS:,}")
    if len(set(plan.seeds)) < len(plan.seeds):
        raise UsageError("seeds: name each once")
    if plan.config.samples > 1 and all(dimension.grid for dimension in space.values()):
        raise UsageError("samples: a space of grids alone would repeat each trial; set 1, and add `seeds`")
    recipe = plan.corners[0]
    for key in space:
        _check_effect(key, plan.corners)
    if any(other.eval != recipe.eval for other in plan.corners):
        raise UsageError("space: it changes the environment's stages, on which trials are judged; set eval.stages")
    if not recipe.eval.episodes or recipe.eval.split != "eval":
        raise UsageError("eval: trials are ranked on held-out tasks; set eval.episodes above 0 and eval.split=eval")
    with opened_env(recipe.env) as env:
        if not env.scored:
            raise UsageError(f"env: {env.display_name} has no score, and trials are never ranked by reward")
    held_out(recipe, "test")  # The winner is evaluated on this split, so it must exist.


def _check_effect(key: str, corners: list[Recipe]) -> None:
    for start, (needed, is_on) in _IDLE_WITHOUT.items():
        if key.startswith(start) and not any(map(is_on, corners)):
            raise UsageError(f"space.{key}: it has no effect without {needed}, so the winner would be chance")
    if any(fnmatch(key, pattern) for pattern in _ALSO_IN_EVALUATION):
        logger.warning("Each trial is also judged under its own %s: a value that eases the task will win.", key)


def _overlap(key: str, other: str) -> bool:
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")

"""Every key of a sweep file."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from orchestrator.config.schema import Count, Positive, Section

MAX_TRIALS = 10_000

Values = Annotated[tuple[JsonValue, ...], Field(min_length=1, max_length=MAX_TRIALS)]


class Dimension(Section):
    """Exactly one of its keys."""

    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    choice: Values | None = None
    """One value is drawn for each trial."""
    grid: Values | None = None
    """Every value is tried with every sample."""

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
        return self.uniform or self.loguniform

    @property
    def corners(self) -> tuple[JsonValue, ...]:
        """Its values, or the ends of its range."""
        return self.bounds or self.choice or self.grid or ()


class SweepConfig(Section):
    recipe: str
    """A bundled name, or a path from this file."""
    set: dict[str, JsonValue] = {}
    """Recipe keys, for every trial."""
    space: dict[str, Dimension] = Field(min_length=1)
    """By recipe key."""
    samples: Positive = 1
    """Trials for each point of the grid."""
    seeds: tuple[Count, ...] | None = Field(default=None, min_length=1, max_length=100)
    """Each trial runs them all. null: the recipe's."""
    search: Literal["random", "optuna"] = "random"
    scheduler: Literal["asha", "none"] = "none"
    parallel: Positive | None = None
    """The most trials at once. null: as many as fit."""

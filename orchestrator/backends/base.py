"""What a backend decides. Importing one loads no library: its roles do that where they run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cluster.roles import Roles
from orchestrator.config.schema import PolicyConfig, Recipe
from orchestrator.core.loaded_policy import Policy
from orchestrator.core.needs import Needs, Workload

Estimator = Callable[[Recipe, str, Workload, bool], Needs]
"""From a recipe with the same models, a role (`learner`, `sampler` or `reward models`), and whether it has a GPU."""


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What `drillyard export` was asked for, and what it knows of the run."""

    merge: bool
    precision: str | None
    destination: str
    """Where the folder will be once it is whole; `.` if that is on no disk."""
    trained_in: str
    """The run's precision, or `auto` if it has not recorded one."""
    checkpoint: Callable[[], Path]
    """Fetches the checkpoint that the export was made from, whose weights are not rounded."""


class Backend(ABC):
    @abstractmethod
    def fit(self, recipe: Recipe) -> Recipe:
        """With this backend's defaults. Refuses settings that it would ignore or could not honour."""

    @abstractmethod
    def resolve_model(self, recipe: Recipe) -> Recipe:
        """Check `policy.model` without loading it, and fill in what it decides."""

    @abstractmethod
    def credit(self, recipe: Recipe) -> str:
        """The name of the credit whose batches its learner takes."""

    @abstractmethod
    def training_roles(self, recipe: Recipe) -> Roles: ...

    def playing_roles(self, recipe: Recipe) -> Roles:
        """For the recipe's model, where nothing is learned."""
        return self.training_roles(recipe)

    @abstractmethod
    def with_trained(
        self, recipe: Recipe, trained: PolicyConfig, model: Path, overrides: Sequence[str]
    ) -> tuple[Recipe, Roles]:
        """To play any recipe with a model that this backend exported. `overrides` win over the run's settings."""

    @abstractmethod
    def load_policy(self, trained: PolicyConfig, model: Path, device: str) -> Policy: ...

    @abstractmethod
    def export_checkpoint(self, recipe: Recipe, checkpoint: Path, out: Path, *, tools: bool) -> None:
        """Into an empty folder, as the run would have if it had ended there."""

    @abstractmethod
    def convert(self, trained: PolicyConfig, model: Path, out: Path, asked: Conversion) -> None:
        """Write an export into an empty folder: as it is, merged, or in another precision."""

    @abstractmethod
    def estimator(self, recipe: Recipe) -> Estimator: ...

    def model_to_start_from(self, model: Path) -> str:
        """The `policy.model` of a new run that comes closest to going on from an export."""
        return str(model)

    def repeats_batches(self, recipe: Recipe) -> bool:
        """Whether the policy moves between sampling a token and learning from it, so that a clip can act."""
        return recipe.algorithm.epochs * recipe.algorithm.splits > 1

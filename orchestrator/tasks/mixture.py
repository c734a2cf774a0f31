"""A curriculum for each member of a mix. They give tasks in turn, by their shares."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs import Env, Task
from envs.mix import Mix, member_name
from orchestrator.config.schema import CurriculumConfig
from orchestrator.core.episodes import Ended
from orchestrator.core.seeds import derive_seed
from orchestrator.tasks.curriculum import Curriculum


class Mixture:
    def __init__(self, config: CurriculumConfig, seed: int, shares: Mapping[str, float]) -> None:
        self._shares = dict(shares)
        self._before = dict.fromkeys(shares, 0)
        """Tasks that were issued under other shares, and are not made up for."""
        self._members = {
            name: Curriculum(config.model_copy(update={"stages": stages}), derive_seed(seed, name))
            for name, stages in stages_by_member(config.stages or ()).items()
        }

    def position(self) -> dict[str, str]:
        stages = {f"envs/{name}/stage": member.stage for name, member in self._members.items()}
        return {"stage": " + ".join(stages.values())} | stages

    def next_tasks(self, count: int) -> list[Task]:
        return [self._furthest_behind().next_tasks(1)[0] for _ in range(count)]

    def observe(self, groups: Sequence[Sequence[Ended]]) -> None:
        for member in self._members.values():
            member.observe(groups)

    def state(self) -> dict[str, Any]:
        return {
            name: member.state() | {"share": self._shares[name], "before": self._before[name]}
            for name, member in self._members.items()
        }

    def restore(self, state: dict[str, Any]) -> None:
        same_shares = all(state[name]["share"] == self._shares[name] for name in self._members)
        for name, member in self._members.items():
            member.restore(state[name])
            self._before[name] = state[name]["before"] if same_shares else member.issued

    def _furthest_behind(self) -> Curriculum:
        issued = {name: member.issued - self._before[name] for name, member in self._members.items()}
        return self._members[min(issued, key=lambda name: (issued[name] + 0.5) / self._shares[name])]


def curriculum_for(env: Env, config: CurriculumConfig, seed: int) -> Curriculum | Mixture:
    return Mixture(config, seed, env.shares) if isinstance(env, Mix) else Curriculum(config, seed)


def stages_by_member(stages: Sequence[str]) -> dict[str, tuple[str, ...]]:
    names = dict.fromkeys(map(member_name, stages))
    return {name: tuple(stage for stage in stages if member_name(stage) == name) for name in names}

"""The rules of the data-centric environment: what each command earns.

`process` and `quality` pay for changes in functions of the state, so every cycle of commands sums to zero in them.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

from envs.base import Env, Observation, Step
from envs.datacentric.commands import LONGEST_INPUT, Command, every_command, parse
from envs.datacentric.problems import draw_problem, gains, problem_as_it_is
from envs.datacentric.session import Session
from envs.datacentric.specialists import remedies
from envs.datacentric.stages import STAGES
from envs.datacentric.user_table import load_user_table
from envs.datacentric.view import Reading, describe
from envs.task import Task
from rewards import Kind

_PER_FAULT, _PER_MISTAKE = 2, 4


class Datacentric(Env):
    instructions = (
        "Repair the table to reach the target accuracy. Specialists can be wrong. Commands: inspect_dataset, "
        "inspect_model, query_analyst, query_validator, query_cleaner, query_augmenter, query_balancer, apply N, "
        "reject N, undo, validate, submit."
    )
    stages = tuple(STAGES)
    terms = MappingProxyType(
        {
            "accuracy": Kind.BASE,
            "process": Kind.SHAPING,
            "quality": Kind.SHAPING,
            "preservation": Kind.PENALTY,
            "efficiency": Kind.PENALTY,
            "wasted": Kind.PENALTY,
            "unfinished": Kind.PENALTY,
            "refused": Kind.PENALTY,
            "overlong": Kind.PENALTY,
            "data_loss": Kind.PENALTY,
        }
    )
    weights = MappingProxyType(
        {"process": 0.5, "preservation": 0.5, "wasted": 0.1, "unfinished": 1.5, "refused": 0.2, "overlong": 0.2}
    )

    def __init__(
        self,
        table: str | None = None,
        target: str | None = None,
        rules: Sequence[str] = (),
        inject: bool = True,
        free_text: bool = False,
        reports: Literal["brief", "full"] = "brief",
    ) -> None:
        if reports not in ("brief", "full"):
            raise ValueError(f"reports is brief or full, not {reports!r}")
        if (table is None) != (target is None):
            raise ValueError("`table` and `target` go together: a file, and its column to predict")
        if table is None and (rules or not inject):
            raise ValueError("`rules` and `inject` are for a `table` of your own")
        self._user_table = None if table is None else load_user_table(table, str(target), rules).table
        self._inject, self._free_text, self._full_reports = inject, free_text, reports == "full"
        # Never fewer than the generated tables have, so that an mlp trained on those fits a user's table.
        classes = max(
            *(stage.classes for stage in STAGES.values()),
            0 if self._user_table is None else self._user_table.schema.classes,
        )
        self.actions = every_command(classes)
        self._commands = {action: parse(action) for action in self.actions}

    def reset(self, task: Task) -> Observation:
        if task.stage not in STAGES:
            raise ValueError(f"datacentric has no stage {task.stage!r}; choose from {', '.join(STAGES)}")
        problem = (
            draw_problem(task.stage, task.seed, self._user_table)
            if self._inject
            else problem_as_it_is(self._user_table)
        )
        self._needed = problem.needed
        self._session = Session(problem.setting, full_reports=self._full_reports)
        return self._observe("New table.")

    def step(self, action: str) -> Step:
        session, command = self._session, parse(action[:LONGEST_INPUT])
        progress, quality, budget = self._progress(), session.version.quality, session.budget
        faults = remedies(session.version).keys()
        refused = session.refusal(command) is not None
        response = session.run(command)
        advance = self._progress() - progress
        left = remedies(session.version).keys()
        # Mending one fault may bring another to light, and is useful all the same.
        useful = advance > 0 or bool(faults - left) or (session.submitted and not left)
        in_vain = self._mistakes() > 0 and command != Command("undo")
        terms = {
            "process": advance,
            "wasted": -float(in_vain or not useful),
            "quality": session.version.quality - quality,
            "efficiency": (session.budget - budget) / session.setting.budget,
            "refused": -float(refused),
            "overlong": -float(len(action) > LONGEST_INPUT),
        }
        if not session.over:
            return Step(self._observe(response), terms=terms, metrics={"refused": float(refused)})
        gain, kept = gains(session.version)[1], session.version.kept
        hit = float(gain >= self._needed and not session.lost_half)
        earned = min(max(gain / self._needed, -1.0), 0.0 if session.lost_half else 1.0)
        terms |= {
            "accuracy": earned + hit,
            "preservation": kept - 1,
            "unfinished": -float(bool(left)),
            "data_loss": -float(session.lost_half),
        }
        metrics = {"refused": float(refused), "gain": gain, "rows_kept": kept, "mistakes_kept": self._mistakes()}
        return Step(terms=terms, done=True, score=hit, metrics=metrics)

    def expert(self) -> str:
        return self._reading.expert_action()

    def _observe(self, response: str) -> Observation:
        session = self._session
        text = describe(response, session, self._needed)
        self._reading = Reading(text)
        allowed = tuple(action for action, command in self._commands.items() if not session.refusal(command))
        return Observation(text, choices=None if self._free_text else allowed, features=self._reading.features())

    def _mistakes(self) -> int:
        return sum(offer.mends is None for offer in self._session.applied)

    def _progress(self) -> float:
        """Having a plan, and then a remedy on offer, count until the end. Rejecting a remedy mends nothing."""
        session = self._session
        open_faults = remedies(session.version)
        on_offer = session.listing and any(offer.mends in open_faults for offer in session.offers.values())
        preparation = 1 + on_offer if session.diagnosed and not session.over else 0
        return preparation - _PER_FAULT * len(open_faults) - _PER_MISTAKE * self._mistakes()

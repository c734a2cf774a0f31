"""The rules of the `datacentric` environment: what reward each command gets.

The terms `process` and `quality` are changes in functions of the state, so they sum to zero over any cycle of commands.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

from envs.base import Env, Observation, Step, Task
from envs.datacentric.problems import STAGES, draw_problem, gains, problem_as_it_is
from envs.datacentric.session import MAX_INPUT_CHARS, Command, Session, every_command, parse
from envs.datacentric.specialists import available_repairs
from envs.datacentric.user_table import load_user_table
from envs.datacentric.view import ParsedObservation, describe
from rewards import Kind

_PER_FAULT, _PER_MISTAKE = 2, 4


class Datacentric(Env):
    """An environment in which the agent repairs a faulty training table to raise a classifier's accuracy."""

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
            raise ValueError(f"reports must be brief or full, not {reports!r}")
        if (table is None) != (target is None):
            raise ValueError("give both `table`, which is a file, and `target`, which is its column to predict")
        if table is None and (rules or not inject):
            raise ValueError("`rules` and `inject` apply only to your own table; set `table` too, or leave them out")
        self._user_table = None if table is None else load_user_table(table, str(target), rules).table
        self._inject, self._free_text, self._full_reports = inject, free_text, reports == "full"
        # There are never fewer classes than in the generated tables, so that an mlp trained on those fits any table.
        user_classes = 0 if self._user_table is None else self._user_table.schema.classes
        self.actions = every_command(max(user_classes, *(stage.classes for stage in STAGES.values())))
        self._commands = {action: parse(action) for action in self.actions}

    def reset(self, task: Task) -> Observation:
        """Draw the task's faulty table, or with `inject: false` take the user's as it is, and show its status."""
        if task.stage not in STAGES:
            raise ValueError(f"datacentric has no stage {task.stage!r}; choose from {', '.join(STAGES)}")
        problem = (
            draw_problem(task.stage, task.seed, self._user_table)
            if self._inject
            else problem_as_it_is(self._user_table, for_training=task.split == "train")
        )
        self._needed = problem.needed
        self._session = Session(problem.setting, full_reports=self._full_reports)
        return self._observe("New table.")

    def step(self, action: str) -> Step:
        """Run one command, and reward its progress. At the end, also reward the gain in accuracy on the test rows."""
        session, command = self._session, parse(action[:MAX_INPUT_CHARS])
        progress, quality, budget = self._progress(), session.version.quality, session.budget
        faults = available_repairs(session.version).keys()
        refused = session.refusal(command) is not None
        response = session.run(command)
        advance = self._progress() - progress
        left = available_repairs(session.version).keys()
        # Fixing one fault may reveal another, and still counts as useful.
        useful = advance > 0 or bool(faults - left) or (session.submitted and not left)
        mistake_stands = self._mistakes() > 0 and command != Command("undo")
        terms = {
            "process": advance,
            "wasted": -float(mistake_stands or not useful),
            "quality": session.version.quality - quality,
            "efficiency": (session.budget - budget) / session.setting.budget,
            "refused": -float(refused),
            "overlong": -float(len(action) > MAX_INPUT_CHARS),
        }
        if not session.over:
            return Step(self._observe(response), terms=terms, metrics={"refused": float(refused)})
        gain, kept = gains(session.version)[1], session.version.kept
        hit = float(gain >= self._needed and not session.lost_half)
        gain_share = min(max(gain / self._needed, -1.0), 0.0 if session.lost_half else 1.0)
        terms |= {
            "accuracy": gain_share + hit,
            "preservation": kept - 1,
            "unfinished": -float(bool(left)),
            "data_loss": -float(session.lost_half),
        }
        metrics = {"refused": float(refused), "gain": gain, "rows_kept": kept, "mistakes_kept": self._mistakes()}
        return Step(terms=terms, done=True, score=hit, metrics=metrics)

    def expert(self) -> str:
        """Return the command of a scripted expert, which sees only the text of the last observation."""
        return self._reading.expert_action()

    def _observe(self, response: str) -> Observation:
        session = self._session
        text = describe(response, session, self._needed)
        self._reading = ParsedObservation(text)
        allowed = tuple(action for action, command in self._commands.items() if not session.refusal(command))
        return Observation(text, choices=None if self._free_text else allowed, features=self._reading.features())

    def _mistakes(self) -> int:
        return sum(offer.fixes is None for offer in self._session.applied)

    def _progress(self) -> float:
        """Return the progress whose change is the term `process`. Open faults and applied mistakes lower it.

        Having a plan, and then a correct repair on offer, raise it until the episode ends. Rejecting a repair fixes
        nothing.
        """
        session = self._session
        open_faults = available_repairs(session.version)
        on_offer = session.listing and any(offer.fixes in open_faults for offer in session.offers.values())
        preparation = 1 + on_offer if session.diagnosed and not session.over else 0
        return preparation - _PER_FAULT * len(open_faults) - _PER_MISTAKE * self._mistakes()

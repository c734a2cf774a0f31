"""Carry out commands on a table, within the guards. It knows nothing of rewards."""

from envs.datacentric import reports
from envs.datacentric.commands import Command
from envs.datacentric.diagnosis import Fault
from envs.datacentric.repairs import Repair
from envs.datacentric.specialists import Recommendation, Specialist, recommend, remedies
from envs.datacentric.versions import Setting, Version, version_of

FREE_VALIDATIONS = 3
_APPLIES_PER_QUERY = 3
_UNDO_LEVELS = 3
_COOLDOWN = 2
_COSTS = {"query_analyst": 2, "query_validator": 2, "validate": 2, "submit": 0}


class Session:
    def __init__(self, setting: Setting, *, full_reports: bool = False) -> None:
        self.setting, self._full = setting, full_reports
        self.version: Version = version_of(setting, ())
        self.applied: list[Recommendation] = []
        self.offers: dict[int, Recommendation] = {}
        self.specialist: Specialist | None = None
        self.diagnosed = self.submitted = self.listing = False
        """`listing`: the last response was a list of recommendations."""
        self.budget, self.steps, self.free_validations = setting.budget, 0, FREE_VALIDATIONS
        self.measured = self.version
        """The version that `validate` last saw."""
        self._rejected: list[Repair] = []
        self._applies = self._undoable = self._next_validation = 0

    @property
    def plan(self) -> list[Fault]:
        return list(remedies(self.version, self._rejected))

    @property
    def lost_half(self) -> bool:
        return self.version.kept <= 0.5

    @property
    def over(self) -> bool:
        return self.submitted or self.budget == 0 or self.lost_half

    def refusal(self, command: Command | None) -> str | None:
        """Why the command would be refused now."""
        match command:
            case None:
                return "Unknown command."
            case Command("apply" | "reject", number) if number not in self.offers:
                return f"{number} is not on offer; query first."
            case Command("apply") if self._applies == _APPLIES_PER_QUERY:
                return "Three applies a query; query again."
            case Command("query_augmenter", int(label)) if label >= self.setting.table.schema.classes:
                return f"There is no class {label}."
            case Command("undo") if not self._undoable:
                return "Nothing more to undo."
            case Command("validate") if self.steps < self._next_validation:
                return "Validate is cooling down."
        return None

    def run(self, command: Command | None) -> str:
        """The response. A refused command costs 1, like most others."""
        refusal = self.refusal(command)
        self.steps, self.listing = self.steps + 1, False
        if command is None or refusal:
            self.budget -= 1
            return f"Refused. {refusal}"
        if command.name == "validate" and self.free_validations:
            self.free_validations -= 1
        else:
            self.budget = max(self.budget - _COSTS.get(command.name, 1), 0)
        return self._carry_out(command.name, command.number)

    def _carry_out(self, name: str, number: int | None) -> str:
        version, full = self.version, self._full
        match name, number:
            case "inspect_dataset", _:
                return reports.dataset(version.table, full=full)
            case "inspect_model", _:
                return reports.models(version, full=full)
            case "query_analyst", _:
                self.diagnosed = True
                return reports.diagnosis(version, full=full)
            case "query_validator", _:
                return reports.violations(version.table)
            case "apply", int():
                return self._apply(number)
            case "reject", int():
                self._rejected.append(self.offers.pop(number).repair)
                return f"Rejected {number}."
            case "undo", _:
                return self._undo()
            case "validate", _:
                self.measured, self._next_validation = version, self.steps + _COOLDOWN
                return reports.validation(version)
            case "submit", _:
                self.submitted = True
                return "Submitted."
        self.specialist, self._applies = Specialist(name.removeprefix("query_")), 0
        self.offers = dict(enumerate(recommend(self.specialist, version, self._rejected, number), 1))
        self.listing = True
        return reports.listing(self.offers, full=full)

    def _apply(self, number: int) -> str:
        self.applied.append(offer := self.offers.pop(number))
        self._applies += 1
        self._undoable = min(self._undoable + 1, _UNDO_LEVELS)
        self._move()
        return f"Applied {offer.repair.verb}. {reports.health(self.version, offer.against, full=self._full)}"

    def _undo(self) -> str:
        undone = self.applied.pop()
        self._undoable -= 1
        self.offers, self.specialist = {}, None  # they were about another table
        self._move()
        return f"Undid {undone.repair.verb}."

    def _move(self) -> None:
        self.version = version_of(self.setting, tuple(offer.repair for offer in self.applied))

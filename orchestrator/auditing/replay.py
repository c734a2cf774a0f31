"""Check that the same task and actions give the same episode: in another process, where `hash` differs too."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from envs import Observation
from envs.kinds import Scorer
from envs.messages import transcript
from envs.request import Request
from orchestrator.auditing.findings import Finding, error
from orchestrator.auditing.plans import Plan, listed
from orchestrator.auditing.tester import Hung, PolicyTester, Trial
from orchestrator.config.schema import Recipe
from orchestrator.core.episodes import Ending
from orchestrator.core.errors import RunError
from orchestrator.rollout.replica import Replica
from orchestrator.rollout.worker import local_workers


def irreproducible(recipe: Recipe, trials: Sequence[Trial], scorer: Scorer | None = None) -> Iterator[Finding]:
    """At most one finding a stage."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "trials"
        exchange.write_bytes(pickle.dumps((recipe, scorer, [(one.episode.task, _script(one)) for one in trials])))
        variables = {
            "PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1",
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        }
        command = [sys.executable, "-P", "-c", f"from {__name__} import replay; replay()", str(exchange)]
        if subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=2).returncode:
            raise RunError("the environment ended the process that was replaying its episodes")
        replayed = pickle.loads(exchange.read_bytes())
    reported = set()
    for trial, again in zip(trials, replayed, strict=True):
        stage, first = trial.episode.task.stage, _record(trial)
        if stage not in reported and first != again:
            reported.add(stage)
            what = next((name for name in first if first[name] != again.get(name)), "the length")
            detail = (
                f"playing {listed(trial.actions)} again on the same task changed {what}: "
                f"{str(first.get(what))[:80]!r}, then {str(again.get(what))[:80]!r}. "
                "Draw all chance from task.seed, set all state in reset, "
                "and avoid clocks, hash() of text and the order of sets."
            )
            yield error("NOT_REPRODUCIBLE", detail, trial)


def replay() -> None:
    """Each episode on an instance of its own, and in the reverse order."""
    exchange = Path(sys.argv[1])
    recipe, scorer, played = pickle.loads(exchange.read_bytes())
    records = []
    for task, script in reversed(played):
        with closing(local_workers(recipe, scorer=scorer)) as worker:
            try:
                records.append(_record(PolicyTester(worker, recipe).play(script, [task])[0]))
            except Hung:
                records.append({})
    exchange.write_bytes(pickle.dumps(records[::-1]))


def _script(trial: Trial) -> Plan:
    actions = trial.actions
    if any(isinstance(seen, Request) for seen in trial.observations):
        return Replies(actions[-1:], actions[:-1], asked=tuple(map(_identity, trial.observations)))
    return Plan(actions[-1:], actions[:-1])


def _identity(seen: Observation) -> str:
    return transcript(seen.conversation) if isinstance(seen, Request) else seen.text


@dataclass(frozen=True)
class Replies(Plan):
    """Each request gets the reply that it got before, whenever it comes."""

    asked: tuple[str, ...] = ()
    used: set[int] = field(default_factory=set, compare=False)

    def action(self, replica: Replica, expert_actions: tuple[str, ...]) -> str:
        identity = _identity(replica.observation)
        for number, (asked, reply) in enumerate(zip(self.asked, (*self.opening, *self.cycle), strict=False)):
            if asked == identity and number not in self.used:
                self.used.add(number)
                return str(reply)
        return super().action(replica, expert_actions)


def _record(trial: Trial) -> dict[str, Any]:
    episode = trial.episode
    record: dict[str, Any] = {"the instructions": episode.instructions}
    if any(isinstance(seen, Request) for seen in trial.observations):  # parallel calls come in any order
        asked = sorted(seen.text for seen in trial.observations)
        record |= {f"request {number}": text for number, text in enumerate(asked, 1) if episode.ending is Ending.DONE}
        return record | {"the terms": episode.terms, "the costs": episode.costs, "the score": episode.score}
    for number, (observation, turn) in enumerate(zip(trial.observations, episode.turns, strict=False), 1):
        parts = {"choices": observation.choices} | asdict(turn)
        names = ("observation", "choices", "terms", "costs", "potential")  # metrics may be timings
        record |= {f"turn {number}'s {name}": parts[name] for name in names}
    return record | {"the ending": episode.ending.value, "the score": episode.score}

"""Offer a problem as an `Env`, as a `Harness`, and as a reward function for `prompts`."""

import json
import random
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envs import LLM, Env, Harness, Observation, Step, Task
from experiments.known_answers.problems import CRASH, END, KINDS, START, Move, World, generate
from rewards import Kind

DOORS = ("env", "harness", "prompts")
ACTIONS = ("b", "a")
_ROWS = 200

taken: list[tuple[int, str, int]] = []
"""The turn, state and action of every decision made in this process. A policy is measured by them."""


def action_in(reply: str) -> int:
    """Any text stands for an action, by its first character."""
    return ord(reply[:1] or ACTIONS[0]) % 2


def luck_of(task: Task) -> float:
    return random.Random(task.seed).random()


def _move(world: World, turn: int, state: str, reply: str) -> Move:
    taken.append((turn, state, action := action_in(reply)))
    if (move := world[state][action]).to == CRASH:
        raise ValueError("this action crashes")
    return move


class AsEnv(Env):
    terms, costs, scored = {"reward": Kind.BASE}, ("cost",), False

    def __init__(self, kind: str, seed: int) -> None:
        self._problem = generate(kind, seed)

    def reset(self, task: Task) -> Observation:
        self._world, self._turn, self._state = self._problem.world(luck_of(task)), 0, START
        return Observation(START, choices=ACTIONS)

    def step(self, action: str) -> Step:
        move = _move(self._world, self._turn, self._state, action)
        self._turn, self._state = self._turn + 1, move.to
        return Step(
            Observation(move.to, choices=ACTIONS),
            terms={} if move.reward is None else {"reward": move.reward},
            costs={"cost": move.cost},
            done=move.to == END,
            potential=self._problem.potentials.get(move.to, 0.0),
        )


class AsHarness(Harness):
    terms, costs, scored = AsEnv.terms, AsEnv.costs, False

    def __init__(self, kind: str, seed: int) -> None:
        self._problem = generate(kind, seed)

    def run(self, task: Task, llm: LLM) -> Step:
        """An agent that has no reward yet goes on asking, and is cut off."""
        world, state, moves = self._problem.world(luck_of(task)), START, list[Move]()
        messages = []
        while state != END and (len(moves) < self._problem.max_turns or moves[-1].reward is None):
            messages.append({"role": "user", "content": state})
            messages.append({"role": "assistant", "content": (reply := _ask(llm, messages))})
            moves.append(_move(world, len(moves), state, reply))
            state = moves[-1].to
        reward, cost = sum(move.reward or 0.0 for move in moves), sum(move.cost for move in moves)
        return Step(terms={"reward": reward}, costs={"cost": cost}, done=True)


def _ask(llm: LLM, messages: Sequence[dict[str, str]]) -> str:
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {llm.key}"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(f"{llm.url}/chat/completions", body, headers)) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def reward(completions: list[str], kind: list[str], seed: list[int], luck: list[float], **_: Any) -> list[float | None]:
    world = generate(kind[0], seed[0]).world(luck[0])
    return [_move(world, 0, START, reply).reward for reply in completions]


def kinds_for(door: str, algorithm: str) -> list[str]:
    """A harness has no potentials, and a prompt has one turn and no costs.

    PPO's critic values what would follow a graded cut-off, which is another objective than `graded_stall` computes.
    """
    problems = {kind: generate(kind, 0) for kind in KINDS if (kind, algorithm) != ("graded_stall", "ppo")}
    if door == "prompts":
        return [kind for kind, one in problems.items() if one.max_turns == 1 and not one.constrained]
    return [kind for kind, one in problems.items() if door == "env" or not one.potentials]


def recipe_for(door: str, kind: str, seed: int, folder: Path) -> dict[str, Any]:
    """Return the keys of a recipe that state the problem. The data of `prompts` is written into `folder`."""
    problem, options = generate(kind, seed), dict[str, Any](kind=kind, seed=seed)
    name = f"{__name__}:{'AsEnv' if door == 'env' else 'AsHarness'}"
    if door == "prompts":
        rows = [options | {"prompt": START, "luck": (number + 0.5) / _ROWS} for number in range(_ROWS)]
        for file, some in {"rows": rows, "unused": [rows[0] | {"prompt": END}]}.items():
            (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
        data = {"data": str(folder / "rows.jsonl"), "eval_data": str(folder / "unused.jsonl")}
        name, options = "prompts", data | {"rewards": f"{__name__}:reward"}
    return {
        "env": {"name": name, "options": options, "max_turns": problem.max_turns, "max_failure_share": 1},
        "reward": {"constraints": {"cost": {"limit": 0}} if problem.constrained else {}},
    }

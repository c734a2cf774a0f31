"""Read `warm_start.data`: a file of conversations, or the best episodes in a folder."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from envs.data_sets import Location, Row, decoded, load_rows
from envs.messages import Message, checked_messages, written
from envs.stores import as_uri, shown
from envs.tools import schemas_of
from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import expand_references
from orchestrator.core.episodes import Episode
from orchestrator.core.errors import UsageError, located
from orchestrator.core.sampling import ChatRequest
from orchestrator.credit.returns import plain_return
from orchestrator.runs.folder import only, open_run
from orchestrator.runs.stores import fetched

_BEST_SHARE = 0.25
_FILE_ENDINGS = (".json", ".jsonl", ".parquet", ".csv", ".tsv")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    request: ChatRequest
    """With its demonstration, and without its history."""
    follows: int
    """The line whose conversation it continues, or -1."""


Script = list[Line]


def read_scripts(recipe: Recipe) -> list[Script]:
    """In the order in which they are imitated."""
    if not recipe.warm_start.data:
        return []
    source = expand_references(recipe.warm_start.data)
    is_folder = not shown(source).lower().endswith(_FILE_ENDINGS) if as_uri(source) else Path(source).is_dir()
    with located("warm_start.data"):
        scripts = _best_episodes(source) if is_folder else _conversations(source)
    random.Random(recipe.seed).shuffle(scripts)
    return list(islice(cycle(scripts), recipe.warm_start.episodes or len(scripts)))


def _best_episodes(source: str) -> list[Script]:
    """Of each stage, and by return, since nothing is trained on a score."""
    with fetched(source, only("episodes/")) as path:
        run = open_run(path)
    if run.evaluation.exists():
        raise UsageError(
            f"{shown(source)} holds held-out episodes, which must not be trained on; collect with `rollout`"
        )
    reward = read_recipe(run.config).reward

    def episodes() -> Iterator[tuple[float, Episode]]:
        stored = (episode for file in run.episode_files() for group in run.read_episodes(file) for episode in group)
        return ((plain_return(episode, reward), episode) for episode in stored if episode.trainable)

    by_stage = defaultdict[str, list[float]](list)
    for earned, episode in episodes():
        by_stage[episode.task.stage].append(earned)
    if not by_stage:
        raise UsageError(f"{shown(source)} holds no episode that earned a return")
    fruitless = [stage for stage, returns in by_stage.items() if min(returns) == max(returns) <= 0]
    if fruitless:
        fate = "They are all imitated" if len(fruitless) == len(by_stage) else "They are left out"
        logger.warning("No episode of %s earned more than 0 or than another. %s.", ", ".join(fruitless), fate)
    stages = by_stage.keys() - fruitless or by_stage.keys()
    least = {stage: _least_of_the_best(by_stage[stage]) for stage in stages}
    scripts = [_replayed(one) for earned, one in episodes() if earned >= least.get(one.task.stage, math.inf)]
    logger.info("The warm start takes the best %d of %d episodes.", len(scripts), sum(map(len, by_stage.values())))
    return scripts


def _least_of_the_best(returns: list[float]) -> float:
    """Those that tie with the worst count only if all do."""
    returns = sorted(returns, reverse=True)
    above_the_worst = [earned for earned in returns if earned > returns[-1]] or returns
    return above_the_worst[: max(1, int(_BEST_SHARE * len(returns)))][-1]


def _replayed(episode: Episode) -> Script:
    return [
        Line(
            ChatRequest(
                messages=tuple(turn.messages or [{"role": "user", "content": turn.observation}]),
                instructions=episode.instructions,
                tools=tuple(episode.tools if turn.tools is None else turn.tools),
                demonstration=turn.reply,
            ),
            number - 1 if turn.branches_from is None else turn.branches_from,
        )
        for number, turn in enumerate(episode.turns)
    ]


def _conversations(source: str) -> list[Script]:
    try:
        rows = load_rows(Location(source), "messages", required=False)
    except ValueError as error:
        raise UsageError(str(error)) from None
    scripts = []
    for number, row in enumerate(rows, 1):
        try:
            scripts.append(_script(row))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{shown(source)}, row {number}: {error}") from None
    return scripts


def _script(row: Row) -> Script:
    """With `prompt` and `completion`, only the completion is imitated. Nor is a reply with `weight: 0`."""
    if row.get("messages"):
        given, messages = 0, checked_messages(decoded(row["messages"]))
    elif row.get("prompt") and row.get("completion") is not None:
        prompt = _as_messages(row["prompt"], "user")
        given, messages = len(prompt), (*prompt, *_as_messages(row["completion"], "assistant"))
    else:
        raise ValueError(f"it needs `messages`, or `prompt` and `completion`; it has {', '.join(row)}")
    tools, arguments = schemas_of(decoded(row.get("tools")) or ()), decoded(row.get("chat_template_kwargs")) or {}
    script, start = Script(), 0
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place >= given and place > start and message.get("weight") != 0:
            shown_before = tuple(messages[start:place])
            request = ChatRequest(
                messages=shown_before, tools=tools, template_args=arguments, demonstration=written(message)
            )
            script.append(Line(request, len(script) - 1))
            start = place + 1
    if not script:
        raise ValueError("it has no reply of the assistant's to imitate")
    return script


def _as_messages(cell: Any, role: str) -> Sequence[Message]:
    return checked_messages(cell if isinstance(cell, list) else [{"role": role, "content": str(cell)}])

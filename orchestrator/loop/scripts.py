"""Read `warm_start.data`: a file of conversations, or the best episodes in a folder."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from envs.data.conversations import as_conversation, conversation_in, drop_padding
from envs.data.data_sets import Location, Row, cell_of, decoded, format_of, load_rows
from envs.data.stores import as_uri, shown
from envs.messages import Message, checked_messages, with_instructions, written
from envs.tools import schemas_of
from orchestrator.config.reading import read_recipe
from orchestrator.config.schema import Recipe
from orchestrator.config.secrets import expand_references
from orchestrator.core.episodes import Episode, Rank, stage_and_player
from orchestrator.core.errors import UsageError, as_usage_error, located
from orchestrator.core.files import read_json
from orchestrator.core.sampling import ChatRequest
from orchestrator.credit.returns import plain_return
from orchestrator.loop.evaluation import HeldOutPrompts
from orchestrator.runs.folder import only, open_run
from orchestrator.runs.stores import fetched

_BEST_SHARE = 0.25
_FILE_ENDINGS = (".json", ".jsonl", ".parquet", ".csv", ".tsv")
_CONVERSATIONS = ("messages", "conversations", "conversation")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    """One reply that the warm start trains the model to imitate, with the messages that lead up to it."""

    request: ChatRequest
    """The new messages and the reply to imitate, as `demonstration`. The earlier history is not filled in."""
    follows: int
    """The index of the line whose conversation this one continues, or -1 if it starts a new one."""


Script = list[Line]
"""One conversation to imitate."""


def read_scripts(recipe: Recipe) -> list[Script]:
    """Return the conversations of `warm_start.data` in the order in which they are imitated, without held-out ones."""
    if not recipe.warm_start.data:
        return []
    source = expand_references(recipe.warm_start.data)
    is_folder = not shown(source).lower().endswith(_FILE_ENDINGS) if as_uri(source) else Path(source).is_dir()
    held_out = HeldOutPrompts(recipe)
    with located("warm_start.data"):
        scripts = _best_episodes(source, held_out) if is_folder else _conversations(source, held_out)
    random.Random(recipe.seed).shuffle(scripts)
    return list(islice(cycle(scripts), recipe.warm_start.episodes or len(scripts)))


def _best_episodes(source: str, held_out: HeldOutPrompts) -> list[Script]:
    """Return a run folder's best episodes of each stage and player. They go by return, since scores never train."""
    with fetched(source, only("episodes/")) as path:
        run = open_run(path)
    if run.evaluation.exists():
        raise UsageError(
            f"{shown(source)} holds held-out episodes, which must not be trained on; collect with `rollout`"
        )
    reward = read_recipe(run.config).reward

    def episodes() -> Iterator[tuple[int, float, Episode]]:
        stored = (episode for file in run.episode_files() for group in run.read_episodes(file) for episode in group)
        return ((number, plain_return(one, reward), one) for number, one in enumerate(filter(_was_graded, stored)))

    by_stage, left_out = defaultdict[str, list[float]](list), set[int]()
    for number, value, episode in episodes():
        if held_out.are_in([message for line in _replayed(episode) for message in line.request.shown]):
            left_out.add(number)
        else:
            by_stage[stage_and_player(episode)].append(value)
    _report_held_out(source, len(left_out), sum(map(len, by_stage.values())), "episodes")
    if not by_stage:
        raise UsageError(f"{shown(source)} holds no episode that finished with a reward, so none can be imitated")
    # Equal returns do not show that an episode is good, but an expert's need no such proof.
    by_expert = run.rollout.exists() and read_json(run.rollout, {"policy": str})["policy"] == "expert"
    unrewarded = [stage for stage, returns in by_stage.items() if min(returns) == max(returns) <= 0 and not by_expert]
    if not (stages := by_stage.keys() - unrewarded):
        raise UsageError(
            f"no episode of {shown(source)} has a return above 0 or above another's, so none is worth imitating; "
            "collect more episodes, or use a better --policy"
        )
    if unrewarded:
        logger.warning(
            "All episodes of %s have the same return, of 0 or less. They are left out.", ", ".join(unrewarded)
        )
    least = {stage: _least_of_the_best(by_stage[stage]) for stage in stages}
    free = ((value, episode) for number, value, episode in episodes() if number not in left_out)
    scripts = [_replayed(one) for value, one in free if value >= least.get(stage_and_player(one), math.inf)]
    logger.info("The warm start takes the best %d of %d episodes.", len(scripts), sum(map(len, by_stage.values())))
    return scripts


def _was_graded(episode: Episode) -> bool:
    """Return whether the episode's return means anything. It does not if a limit came before any `BASE` term."""
    return bool(episode.turns) and episode.has_return and episode.rank is Rank.FINISHED


def _report_held_out(source: str, left_out: int, kept: int, noun: str) -> None:
    if left_out and not kept:
        raise UsageError(f"all {noun} of {shown(source)} have held-out prompts, which must not be trained on")
    if left_out:
        message = "warm_start.data: %d of %d %s have held-out prompts, and are left out."
        logger.warning(message, left_out, left_out + kept, noun)


def _least_of_the_best(returns: list[float]) -> float:
    """Return the lowest return among the best episodes. Those that tie with the worst count only if all do."""
    returns = sorted(returns, reverse=True)
    above_the_worst = [value for value in returns if value > returns[-1]] or returns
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


def _conversations(source: str, held_out: HeldOutPrompts) -> list[Script]:
    with as_usage_error():
        rows = load_rows(Location(source), "messages", required=False)
    drop_padding(rows, from_arrow=format_of(source) == "arrow")
    scripts, blank = [], []
    for number, row in enumerate(rows, 1):
        try:
            script = _script(row)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{shown(source)}, row {number}: {error}") from None
        if _has_a_blank(script):
            blank.append(number)
        elif not held_out.are_in([message for line in script for message in line.request.messages], row):
            scripts.append(script)
    if len(blank) == len(rows):
        raise UsageError(f"every row of {shown(source)} has an empty question or an empty reply")
    if blank:
        message = "%s: %d of %d rows have an empty question or reply, and are left out; the first is row %d."
        logger.warning(message, shown(source), len(blank), len(rows), blank[0])
    _report_held_out(source, len(rows) - len(blank) - len(scripts), len(scripts), "conversations")
    return scripts


def _has_a_blank(script: Script) -> bool:
    """Return whether the script opens with an empty question, or would teach an empty reply."""
    asked = [message["content"] for message in script[0].request.messages if message["role"] == "user"]
    replies = [reply for line in script if isinstance(reply := line.request.demonstration, str)]
    return not all(text.strip() for text in (*asked[-1:], *replies))


def _script(row: Row) -> Script:
    """Return a line for each reply to imitate. Replies in a `prompt` column or with `weight: 0` are only shown."""
    given, rest = _messages_of(row)
    tools = schemas_of(decoded(cell_of(row, "tools") or cell_of(row, "functions")) or ())
    arguments = decoded(cell_of(row, "chat_template_kwargs")) or {}
    script, shown_before = Script(), list(given)
    for message in _with_whole_replies(rest):
        has_a_prompt = any(earlier["role"] != "assistant" for earlier in shown_before)
        if message["role"] == "assistant" and has_a_prompt and _is_imitated(message):
            # As text, calls and thinking that were written into the content are found too.
            reply = message if "tool_calls" in message else written(message)
            request = ChatRequest(
                messages=tuple(shown_before), tools=tools, template_args=arguments, demonstration=reply
            )
            script.append(Line(request, len(script) - 1))
            shown_before = []
        else:
            shown_before.append(message)
    if not script:
        raise ValueError("it has no reply from the assistant to imitate")
    return script


def _messages_of(row: Row) -> tuple[Sequence[Message], Sequence[Message]]:
    """Return the messages that are only shown, and the rest."""
    system = cell if isinstance(cell := cell_of(row, "system"), str) else ""

    def with_system(messages: Sequence[Message]) -> Sequence[Message]:
        return messages if messages[0]["role"] == "system" else with_instructions(system, messages)

    for cell in (cell_of(row, name) for name in _CONVERSATIONS):
        if cell is not None:
            return (), with_system(conversation_in(cell) or checked_messages(decoded(cell), own_roles=False))
    if not row.keys() >= {"prompt", "completion"}:
        filled = ", ".join(name for name in row if cell_of(row, name) is not None)
        raise ValueError(f"it needs `messages`, or `prompt` and `completion`; it has {filled}")
    prompt, completion = ("" if (cell := cell_of(row, name)) is None else cell for name in ("prompt", "completion"))
    given, rest = with_system(as_conversation(prompt, "user")), as_conversation(completion, "assistant")
    if given[-1]["role"] == rest[0]["role"] == "assistant":
        raise ValueError("its `prompt` ends with an assistant message; move that into `completion`")
    both = checked_messages([*given, *rest])  # A call may be in one, and its result in the other.
    return both[: len(given)], both[len(given) :]


def _with_whole_replies(messages: Sequence[Message]) -> list[Message]:
    """Join consecutive assistant messages, since some formats give thinking, text and each call a message."""
    joined: list[Message] = []
    for message in messages:
        if not joined or not joined[-1]["role"] == message["role"] == "assistant":
            joined.append(dict(message))
            continue
        reply = joined[-1]
        if _is_imitated(reply) != _is_imitated(message):
            raise ValueError("two assistant messages in a row are one reply, so they need the same `weight`")
        for key in message.keys() & {"reasoning_content", "content"}:
            reply[key] = "\n".join(filter(None, [reply.get(key), message[key]]))
        if "tool_calls" in message:
            reply["tool_calls"] = [*reply.get("tool_calls", ()), *message["tool_calls"]]
    return joined


def _is_imitated(reply: Message) -> bool:
    """Return whether to train on a reply. OpenAI's files say so by `weight`, and Axolotl's by `train`."""
    weight = reply.get("weight", reply.get("train", 1))
    if weight not in (0, 1):
        raise ValueError(f"a reply's `weight` should be the number 0 or 1, not {weight!r}")
    return bool(weight)

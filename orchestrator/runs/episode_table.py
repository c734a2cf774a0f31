"""Episodes as Parquet, one row a turn. The columns are documented in docs/reference/runs.md."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from envs import Task
from orchestrator.core.episodes import Ending, Episode, Group, Turn

_NUMBERS = pa.map_(pa.string(), pa.float64())
_ROWS_AT_ONCE = 1024
_AS_JSON = ("tools", "messages", "message")
_IDS = pa.list_(pa.int32())
SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "group": pa.int32(),
        "replica": pa.int32(),
        "stage": pa.string(),
        "task_seed": pa.int64(),
        "task_index": pa.int64(),
        "task_params": pa.string(),
        "instructions": pa.string(),
        "ending": pa.string(),
        "score": pa.float64(),
        "error": pa.string(),
        "turn": pa.int32(),
        "observation": pa.string(),
        "action": pa.string(),
        "choices": pa.int32(),
        "cut_off": pa.bool_(),
        "terms": _NUMBERS,
        "costs": _NUMBERS,
        "metrics": _NUMBERS,
        "potential": pa.float64(),
        "prompt_ids": _IDS,
        "action_ids": _IDS,
        "logprobs": pa.list_(pa.float32()),
        "tools": pa.string(),
        "messages": pa.string(),
        "message": pa.string(),
        "malformed": pa.bool_(),
        "branches_from": pa.int32(),
    }
)


def to_parquet(step: int, groups: Sequence[Group]) -> bytes:
    """A few rows at a time, since each spells out its whole prompt."""
    rows = (row for number, group in enumerate(groups) for episode in group for row in _rows(step, number, episode))
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, SCHEMA, compression="zstd") as writer:
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            writer.write_table(pa.Table.from_pylist(some, SCHEMA))
    return bytes(buffer.getvalue())


def from_parquet(path: Path) -> list[Group]:
    """Without token ids."""
    columns = [name for name in pq.read_schema(path).names if name not in ("prompt_ids", "action_ids", "logprobs")]
    rows = pq.read_table(path, columns=columns).to_pylist(maps_as_pydicts="strict")
    return [
        [_episode(list(turns)) for _, turns in groupby(group, itemgetter("replica"))]
        for _, group in groupby(rows, itemgetter("group"))
    ]


def _episode(rows: list[dict[str, Any]]) -> Episode:
    rows = [row | {name: json.loads(row[name]) for name in _AS_JSON if row.get(name)} for row in rows]
    first, names = rows[0], [field.name for field in fields(Turn) if field.name in rows[0]]
    params = json.loads(first["task_params"])
    tools = tuple(first.get("tools") or ())
    for row in rows:
        row["tools"] = None if (own := tuple(row.get("tools") or ())) == tools else own
    return Episode(
        task=Task(first["task_seed"], stage=first["stage"], index=first["task_index"], params=params),
        turns=tuple(
            Turn(sampled=None, **{name: row[name] for name in names}) for row in rows if row["turn"] is not None
        ),
        ending=Ending(first["ending"]),
        tools=tools,
        **{name: first[name] for name in ("replica", "instructions", "score", "error")},
    )


def _as_json(value: Any) -> str | None:
    return json.dumps(value, ensure_ascii=False) if value else None


def _rows(step: int, group: int, episode: Episode) -> Iterator[dict[str, Any]]:
    shared = {
        "step": step,
        "group": group,
        "replica": episode.replica,
        "stage": episode.task.stage,
        "task_seed": episode.task.seed,
        "task_index": episode.task.index,
        "task_params": json.dumps(dict(episode.task.params)),
        "instructions": episode.instructions,
        "ending": episode.ending.value,
        "score": episode.score,
        "error": episode.error,
        "tools": _as_json(episode.tools),
    }
    if not episode.turns:
        yield shared
    for number, turn in enumerate(episode.turns):
        row = (
            shared
            | {"turn": number}
            | {name: value for name, value in vars(turn).items() if name not in ("sampled", "notes")}
            | {"messages": _as_json(turn.messages), "message": _as_json(turn.message)}
            | {"tools": shared["tools"] if turn.tools is None else _as_json(turn.tools)}
        )
        if sampled := turn.sampled:
            row |= {"prompt_ids": sampled.prompt, "action_ids": sampled.action, "logprobs": sampled.logprobs}
        yield row

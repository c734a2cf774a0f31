"""Store episodes as Parquet, with one row for each turn. docs/reference/runs.md describes the columns."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import accumulate, chain, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from envs import Task
from orchestrator.core.episodes import Ending, Episode, Group, Rows, Turn
from orchestrator.core.files import Damaged

_NUMBERS = pa.map_(pa.string(), pa.float64())
_ROWS_AT_ONCE = 1024
_COMPRESSED_BYTES_AT_ONCE = 2**23
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_IN_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_AS_JSON = ("tools", "messages", "message")
_IDS = pa.list_(pa.int32())
TOKEN_COLUMNS = ("prompt_ids", "action_ids", "logprobs", "decisions")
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
        "task_shuffle_seed": pa.int64(),
        "advantage": pa.float32(),
        "decisions": _IDS,
        "player": pa.string(),
        "move": pa.int32(),
        "played_by": pa.string(),
        "task_weight": pa.int32(),
        "graded": pa.bool_(),
    }
)
Advantages = Sequence[Sequence[float | None]]
"""For each group, the advantage of each of its rows, or None for a row that was not trained on."""


def to_rows(groups: Sequence[Group]) -> Iterator[Rows]:
    """Yield each group's rows as a range of a compressed Arrow batch, which a worker can send to the driver.

    Few rows are built at a time, because each holds its whole prompt.
    """
    rows, ends = list[dict[str, Any]](), [0]
    for number, group in enumerate(groups, 1):
        rows += (row for episode in group for side in (episode, *episode.opponents) for row in _rows(side))
        ends.append(len(rows))
        if len(rows) >= _ROWS_AT_ONCE or number == len(groups):
            buffer = pa.BufferOutputStream()
            with pa.ipc.new_stream(buffer, SCHEMA, options=_COMPRESSED) as writer:
                writer.write_batch(pa.RecordBatch.from_pylist(rows, SCHEMA))
            batch = bytes(buffer.getvalue())
            yield from (Rows(batch, start, stop) for start, stop in pairwise(ends))
            rows, ends = [], [0]


def to_parquet(step: int, groups: Sequence[Rows], advantages: Advantages = ()) -> bytes:
    """Return the Parquet file of a step's groups. A batch is decompressed only while its groups are being written."""
    buffer, unpacked = pa.BufferOutputStream(), dict[int, Any]()
    last_needed = {id(rows.batch): number for number, rows in enumerate(groups)}
    sizes = np.array([rows.stop - rows.start for rows in groups])
    with pq.ParquetWriter(
        buffer, SCHEMA, compression="zstd", write_statistics=False, write_page_checksum=True
    ) as writer:
        for window in _windows(groups):
            for rows in groups[window]:
                if id(rows.batch) not in unpacked:
                    unpacked[id(rows.batch)] = pa.ipc.open_stream(rows.batch, options=_IN_ONE_THREAD).read_next_batch()
            offsets = dict(zip(unpacked, accumulate(map(len, unpacked.values()), initial=0), strict=False))
            starts = np.array([offsets[id(rows.batch)] + rows.start for rows in groups[window]])
            counts = sizes[window]
            places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
            table = pa.Table.from_batches(unpacked.values()).take(places)
            numbers = np.repeat(np.arange(window.start, window.stop, dtype=np.int32), counts)
            table = table.set_column(0, "step", [np.full_like(numbers, step)]).set_column(1, "group", [numbers])
            if advantages:
                column = pa.array(list(chain.from_iterable(advantages[window])), pa.float32())
                table = table.set_column(SCHEMA.get_field_index("advantage"), "advantage", column)
            writer.write_table(table)
            unpacked = {key: batch for key, batch in unpacked.items() if last_needed[key] >= window.stop}
    return bytes(buffer.getvalue())


def _windows(groups: Sequence[Rows]) -> Iterator[slice]:
    """Yield ranges of consecutive groups whose batches fit in memory together."""
    start, sizes = 0, dict[int, int]()
    for stop, rows in enumerate(groups, 1):
        full = id(rows.batch) not in sizes and sum(sizes.values()) + len(rows.batch) > _COMPRESSED_BYTES_AT_ONCE
        if full and sizes:
            yield slice(start, stop - 1)
            start, sizes = stop - 1, {}
        sizes[id(rows.batch)] = len(rows.batch)
    if groups:
        yield slice(start, len(groups))


def from_parquet(path: Path) -> list[Group]:
    """Read the groups of episodes in a Parquet file, without their token ids and log-probabilities."""
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        columns = [name for name in file.schema_arrow.names if name not in TOKEN_COLUMNS]
        rows = file.read(columns).to_pylist(maps_as_pydicts="strict")
        return [
            [episode for _, game in groupby(group, itemgetter("replica")) for episode in _game(game)]
            for _, group in groupby(rows, itemgetter("group"))
        ]


def check_parquet(path: Path) -> None:
    """Raise `Damaged` if a Parquet file's footer cannot be read. The rest is not read, so the check is quick."""
    with _reading(path):
        pq.read_metadata(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        cause = (
            os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "it is no whole Parquet file"
        )
        raise Damaged(path, cause) from error


def _game(rows: Iterable[dict[str, Any]]) -> list[Episode]:
    """Return the policy's episodes of one game, with any opponent's attached."""
    sides = [_episode(list(turns)) for _, turns in groupby(rows, lambda row: row.get("player"))]
    opponents = tuple(side for side in sides if side.played_by)
    return [replace(side, opponents=opponents) for side in sides if not side.played_by]


def _episode(rows: list[dict[str, Any]]) -> Episode:
    rows = [row | {name: json.loads(row[name]) for name in _AS_JSON if row.get(name)} for row in rows]
    first, names = rows[0], [field.name for field in fields(Turn) if field.name in rows[0]]
    params = json.loads(first["task_params"])
    tools = tuple(first.get("tools") or ())
    for row in rows:
        row["tools"] = None if (own := tuple(row.get("tools") or ())) == tools else own
    return Episode(
        task=Task(
            first["task_seed"],
            stage=first["stage"],
            index=first["task_index"],
            params=params,
            shuffle_seed=first.get("task_shuffle_seed") or 0,
            weight=first.get("task_weight") or 1,
        ),
        turns=tuple(
            Turn(completion=None, **{name: row[name] for name in names}) for row in rows if row["turn"] is not None
        ),
        ending=Ending(first["ending"]),
        # In a file without this column, the kinds of the terms are not known, so any term counts.
        graded=any(row["terms"] for row in rows) if first.get("graded") is None else first["graded"],
        tools=tools,
        idle_terms=(first["turn"] is None and first["terms"]) or {},
        player=first.get("player") or "",
        played_by=first.get("played_by") or "",
        **{name: first[name] for name in ("replica", "instructions", "score", "error")},
    )


def _as_json(value: Any) -> str | None:
    return json.dumps(value, ensure_ascii=False) if value else None


def _rows(episode: Episode) -> Iterator[dict[str, Any]]:
    shared = {
        "replica": episode.replica,
        "stage": episode.task.stage,
        "task_seed": episode.task.seed,
        "task_index": episode.task.index,
        "task_params": json.dumps(dict(episode.task.params)),
        "task_shuffle_seed": episode.task.shuffle_seed,
        "task_weight": episode.task.weight,
        "instructions": episode.instructions,
        "ending": episode.ending.value,
        "score": episode.score,
        "error": episode.error,
        "graded": episode.graded,
        "tools": _as_json(episode.tools),
        "player": episode.player or None,
        "played_by": episode.played_by or None,
    }
    if not episode.turns:
        yield shared | {"terms": episode.idle_terms or None}
    for number, turn in enumerate(episode.turns):
        row = (
            shared
            | {"turn": number}
            | {name: value for name, value in vars(turn).items() if name not in ("completion", "notes", "withheld")}
            | {"messages": _as_json(turn.messages), "message": _as_json(turn.message)}
            | {"tools": shared["tools"] if turn.tools is None else _as_json(turn.tools)}
        )
        if completion := turn.completion:
            row |= {"prompt_ids": completion.prompt, "action_ids": completion.tokens, "logprobs": completion.logprobs}
            row |= {"decisions": completion.decisions} if completion.allowed else {}
            row |= dict.fromkeys(turn.withheld, ())
        yield row

"""Episodes as Parquet, one row a turn. The columns are documented in docs/runs.md."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.rollout.episode import Episode, Group

_NUMBERS = pa.map_(pa.string(), pa.float64())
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
        "cut_off": pa.bool_(),
        "terms": _NUMBERS,
        "costs": _NUMBERS,
        "metrics": _NUMBERS,
        "potential": pa.float64(),
        "prompt_ids": _IDS,
        "action_ids": _IDS,
        "logprobs": pa.list_(pa.float32()),
    }
)


def to_parquet(step: int, groups: Sequence[Group]) -> bytes:
    rows = [row for number, group in enumerate(groups) for episode in group for row in _rows(step, number, episode)]
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), buffer, compression="zstd")
    return bytes(buffer.getvalue())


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
    }
    if not episode.turns:
        yield shared
    for number, turn in enumerate(episode.turns):
        row = shared | {"turn": number} | {name: value for name, value in vars(turn).items() if name != "sampled"}
        if sampled := turn.sampled:
            row |= {"prompt_ids": sampled.prompt, "action_ids": sampled.action, "logprobs": sampled.logprobs}
        yield row

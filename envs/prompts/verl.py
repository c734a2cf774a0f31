"""Give verl's `compute_score` functions TRL's signature. They read the columns of verl's Parquet layout."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_FOR_A_BATCH = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}


def is_for_verl(signature: inspect.Signature) -> bool:
    return bool(signature.parameters.keys() & {"solution_str", "solution_strs"})


def from_verl(compute_score: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(compute_score).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(given: Mapping[str, Any]) -> Any:
        return compute_score(**{name: value for name, value in given.items() if takes_any or name in parameters})

    def grade(completions: Sequence[Any], log_extra: Callable[..., None], **columns: Any) -> Any:
        if "reward_model" not in columns:
            raise ValueError("a function of verl's needs the column `reward_model`, which holds `ground_truth`")
        given = {
            "data_source": columns.get("data_source") or [None] * len(completions),
            "solution_str": [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions],
            "ground_truth": [cell["ground_truth"] for cell in columns["reward_model"]],
            "extra_info": columns.get("extra_info") or [{} for _ in completions],
        }
        if "solution_strs" in parameters:
            return _scores(call({_FOR_A_BATCH[name]: cells for name, cells in given.items()}), log_extra)
        results = [call(dict(zip(given, cells, strict=True))) for cells in zip(*given.values(), strict=True)]

        async def awaited() -> list[Any]:
            return _scores(await asyncio.gather(*results), log_extra)

        return awaited() if inspect.isawaitable(results[0]) else _scores(results, log_extra)

    return grade


def _scores(results: Sequence[Any], log_extra: Callable[..., None]) -> list[Any]:
    """A result is a number, or a mapping with `score` and other things to log."""
    mappings = [result if isinstance(result, Mapping) else {"score": result} for result in results]
    for name in {name: None for mapping in mappings for name in mapping if name != "score"}:
        log_extra(name, [mapping.get(name) for mapping in mappings])
    return [mapping["score"] for mapping in mappings]

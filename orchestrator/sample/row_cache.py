"""Take rows out of transformers' own caches, and join them. Rows of keys are padded on the left."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_KEYS, _STATES = ("keys", "values"), ("conv_states", "recurrent_states")


def joined(parts: Sequence[tuple[Any, Tensor]], length: int) -> Any:
    """A copy of these rows of each cache. `length` is that of the longest."""
    cache = copy(parts[0][0])
    cache.layers = [copy(layer) for layer in cache.layers]
    for index, layer in enumerate(cache.layers):
        sources = [(source.layers[index], rows) for source, rows in parts]
        vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
        for name in _KEYS:
            if getattr(layer, name, None) is not None:
                held = [getattr(source, name).index_select(0, rows) for source, rows in sources]
                width = min(length, max(part.shape[-2] for part in held))
                setattr(layer, name, torch.cat([pad(part, (0, 0, width - part.shape[-2], 0)) for part in held]))
        for name in _STATES:
            for key, state in (states := getattr(layer, name, {})).items():
                if state is not None:
                    states[key] = torch.cat(
                        [getattr(source, name)[key].index_select(0, rows) for source, rows in sources]
                    )
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
    return cache


def bytes_of(cache: Any) -> tuple[int, int]:
    """For one row: whatever its length, and for each token."""

    def held(names: Sequence[str]) -> Iterator[Any]:
        return (found for layer in cache.layers for name in names if (found := getattr(layer, name, None)) is not None)

    states = [state for states in held(_STATES) for state in states.values() if state is not None]
    return sum(state[0].nbytes for state in states), sum(keys[0, ..., 0, :].nbytes for keys in held(_KEYS))


def recurrent_states(cache: Any) -> list[Tensor]:
    states = (state for layer in cache.layers for state in getattr(layer, "recurrent_states", {}).values())
    return [state for state in states if state is not None]

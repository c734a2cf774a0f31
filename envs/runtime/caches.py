"""Caches that last for one command, since in a notebook the user's files may change before the next."""

from collections.abc import Callable
from functools import lru_cache
from typing import ParamSpec, TypeVar, cast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_CLEARERS: list[Callable[[], None]] = []


def command_cache(function: Callable[_Arguments, _Result], most: int | None = None) -> Callable[_Arguments, _Result]:
    """Cache a function's results, or its `most` recent ones, until `clear_command_caches` is called."""
    cached = lru_cache(most)(function)
    _CLEARERS.append(cached.cache_clear)
    return cast(Callable[_Arguments, _Result], cached)


def clear_command_caches() -> None:
    """Empty the cache of every function that has a `command_cache`."""
    for clear in _CLEARERS:
        clear()

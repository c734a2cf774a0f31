"""What environments that call the user's graders share: their last step, and telling an outage from a fault."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.error import HTTPError, URLError

from envs.base import Step

_Result = TypeVar("_Result")

OUTAGE_PAUSES_S = (0.5, 1.0, 2.0)
"""The pause before each new try of a grader that could not be reached."""
# The HTTP clients' classes are matched by name, so that none of them has to be imported.
_UNREACHABLE = {"APIConnectionError", "ClientConnectionError", "ConnectionError", "ReadTimeout", "TransportError"}


@dataclass(frozen=True)
class Graded(Step):
    """A last step whose graders may give None. Without terms the episode is left out, and it may lack a score."""


class GraderFailed(Exception):
    """Raise it from a grader's error, so that the episode is not blamed for that error, and is not trained on."""


def is_outage(error: BaseException | None) -> bool:
    """Whether an error, or one that caused it, says that a service was unreachable, overloaded or broken."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(status := _status_of(error), int):
            return status in (408, 429) or status >= 500
        # A broken pipe more often comes from a program that ended early.
        by_name = _UNREACHABLE & {kind.__name__ for kind in type(error).__mro__}
        if (by_name and not isinstance(error, BrokenPipeError)) or isinstance(error, URLError | socket.gaierror):
            return True
        error = error.__cause__ or error.__context__
    return False


async def through_outages(call: Callable[[], Awaitable[_Result]]) -> _Result:
    """Return the call's result, trying again after a pause for as long as it meets an outage and tries are left."""
    for pause in OUTAGE_PAUSES_S:
        try:
            return await call()
        except Exception as error:
            if not is_outage(error):
                raise
        await asyncio.sleep(pause)
    return await call()


def _status_of(error: BaseException) -> object:
    if isinstance(error, HTTPError):
        return error.code
    response = getattr(error, "response", None)
    return (
        getattr(error, "status_code", None) or getattr(response, "status_code", None) or getattr(error, "status", None)
    )

"""Compile a kernel with Numba, cache it on disk, and spread it over torch's threads."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
_P = ParamSpec("_P")
_R = TypeVar("_R")

# Numba notices a change only in a kernel's own file, so each kernel is named after all the files that it may call.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:8]

# Where the system has OpenMP's library, Numba uses torch's threads. Its own threads take only one caller at a time.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_one_caller, _thread, _PROCESS = threading.Lock(), threading.local(), os.getpid()


def kernel(function: Callable[_P, _R], **options: Any) -> Callable[_P, _R]:
    """Compile a function. It may reorder sums, but must pass on NaN, by which a diverged model is noticed."""
    options = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}, "no_cfunc_wrapper": True} | options
    function.__qualname__ += f"_{_SOURCES}"
    compiled: Callable[_P, _R] = numba.njit(function, **options)
    with suppress(RuntimeError):  # If no folder is writable, each process compiles anew.
        compiled.enable_caching()  # type: ignore[attr-defined]
    return compiled


def parallel_kernel(function: Callable[Concatenate[int, _P], None]) -> Callable[_P, None]:
    """Compile a function whose first argument is the length of its `prange`, and pass it torch's number of threads."""
    compiled = kernel(function, parallel=True)

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> None:
        count = torch.get_num_threads()
        if count == 1 or os.getpid() != _PROCESS:  # OpenMP's threads do not survive a fork.
            return function(1, *args, **kwargs)
        with _one_caller:
            if getattr(_thread, "count", 0) != count:
                numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
                torch.set_num_threads(count)  # Numba overwrites OpenMP's setting when it starts.
                _thread.count = count
            return compiled(count, *args, **kwargs)

    return run


@kernel
def part(length: int, number: int | np.int64, parts: int) -> tuple[int, int]:
    """Return the start and the size of one of several nearly equal parts of a range."""
    start = int(number) * length // parts
    return start, (int(number) + 1) * length // parts - start

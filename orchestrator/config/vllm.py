"""Read what matters to us in `cluster.vllm.args`."""

import math
from collections.abc import Sequence

from orchestrator.config.schema import VllmConfig
from orchestrator.core.errors import UsageError

CPU_CACHE_BYTES = 2**30
"""By default. vLLM takes it all at once."""
_OURS = ("--host", "--port", "--uds", "--api-key", "--model", "--served-model-name", "--logprobs-mode")
_PARALLEL = (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp"), ("--data-parallel-size", "-dp"))


def flag_value(args: Sequence[str], *names: str) -> str | None:
    """The last one's; empty for a switch at the end."""
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("-") else [word])]
    pairs = zip(words, [*words[1:], ""], strict=False)
    return next((value for flag, value in reversed(list(pairs)) if flag.replace("_", "-") in names), None)


def gpus_of(config: VllmConfig) -> int:
    """That one server takes. Those in `urls` have their own."""
    sizes = [flag_value(config.args, *names) or "1" for names in _PARALLEL]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise UsageError("cluster.vllm.args: a parallel size should be a whole number of at least 1")
    return 0 if config.urls else math.prod(map(int, sizes))


def alters_arithmetic(config: VllmConfig) -> bool:
    return flag_value(config.args, "--dtype", "--lora-dtype", "--kv-cache-dtype", "--quantization", "-q") is not None


def check_args(config: VllmConfig) -> None:
    for flag in _OURS:
        if flag_value(config.args, flag) is not None:
            raise UsageError(f"cluster.vllm.args: Drillyard sets {flag} itself; leave it out")

"""Time decoding beside llama.cpp, vLLM's CPU backend and a plain transformers loop.

    python -m experiments.benchmarks.decoding [--llama-cpp PYTHON] [--vllm PATH_TO_VLLM] [--precision bf16]

Two prompts of 64 tokens get eight replies of 256 each. Ours decodes under a run's default LoRA adapter; the peers
decode the bare model. All but llama.cpp compute at one precision. Each is warmed up first. Our first two
batches are also given apart, since they wait for the system to supply the activation cache's memory, and then more.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import aiohttp
import torch

from orchestrator.core.machine import keep_freed_memory
from orchestrator.core.sampling import Completion, SampleRequest, Tokens
from orchestrator.model.loading import Placement
from orchestrator.model.policy_model import PolicyModel
from orchestrator.model.threads import use_threads
from orchestrator.sample.sampler import NativeSampler

Decode = Callable[[Sequence[Tokens], int], int]
"""A decoder takes prompts and a reply length, and returns the number of tokens that it sampled."""
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_START_S = 600
_MOST_MISPLACED = 0.2


def random_prompts(count: int, samples: int, length: int, seed: int) -> list[Tokens]:
    """Return `count` prompts of random token ids, each repeated `samples` times."""
    rng = random.Random(seed)
    distinct = [tuple(rng.choices(range(3, 256), k=length)) for _ in range(count)]
    return [prompt for prompt in distinct for _ in range(samples)]


def sample(sampler: NativeSampler, prompts: Sequence[Tokens], length: int) -> list[Completion]:
    """Return one completion of at most `length` tokens for each prompt, in order."""
    ended = sampler.step(
        {n: SampleRequest(prompt=ids, max_tokens=length, seed=n, for_learner=True) for n, ids in enumerate(prompts)}
    )
    while len(ended) < len(prompts):
        ended |= sampler.step({})
    return [ended[number] for number in range(len(prompts))]


def ours(model: PolicyModel) -> Decode:
    """Return a decoder that uses Drillyard's native sampler."""
    sampler = NativeSampler(model)
    return lambda prompts, length: sum(len(turn.tokens) for turn in sample(sampler, prompts, length))


def plain_loop(folder: Path, placement: Placement) -> Decode:
    """Return a decoder that uses transformers' `generate`."""
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(folder, dtype=placement.dtype, use_kernels=False)
    network.to(placement.device)

    def decode(prompts: Sequence[Tokens], length: int) -> int:
        ids = torch.tensor(prompts, device=placement.device)
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        whole = network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)
        return int(whole.cpu().numel() - ids.numel())

    return decode


@contextmanager
def vllm(command: str, folder: Path, dtype: str) -> Iterator[Decode]:
    """Start a vLLM server on loopback, and yield a decoder that calls it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    flags = (
        f"--host 127.0.0.1 --port {port} --dtype {dtype} --enforce-eager --max-model-len 512 --generation-config vllm"
    )
    quiet = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    arguments = [command, "serve", str(folder), *flags.split(), "--kv-cache-memory-bytes", str(2**30)]
    with subprocess.Popen(arguments, env=quiet, stdout=subprocess.DEVNULL, start_new_session=True) as server:
        try:
            _await_health(url, server)
            yield partial(_complete, url, str(folder))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _await_health(url: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(aiohttp.ClientError):
            asyncio.run(_request("GET", f"{url}/health"))
            return
        time.sleep(1)
    raise SystemExit("vLLM did not start")


def _complete(url: str, model: str, prompts: Sequence[Tokens], length: int) -> int:
    asked: dict[str, Any] = {"model": model, "prompt": prompts, "max_tokens": length, "ignore_eos": True, "logprobs": 0}
    return int(asyncio.run(_request("POST", f"{url}/v1/completions", asked))["usage"]["completion_tokens"])


async def _request(method: str, url: str, body: Any = None) -> Any:
    limit = aiohttp.ClientTimeout(total=_START_S)
    async with aiohttp.request(method, url, json=body, timeout=limit, raise_for_status=True) as response:
        return await response.json(content_type=None)


def llama_cpp(python: str, model: PolicyModel) -> dict[str, float]:
    """Return llama.cpp's tokens a second in each weight format, after checking that it computes the same model."""
    prompts = random_prompts(2, 8, 64, seed=1)
    request = {"folder": model.config.model, "prompts": prompts, "length": 256, "threads": torch.get_num_threads()}
    script = Path(__file__).with_name("llama_cpp_peer.py")
    ran = subprocess.run([python, "-P", script], input=json.dumps(request), capture_output=True, text=True)
    if ran.returncode:
        raise SystemExit(f"llama.cpp failed:\n{ran.stderr[-2000:]}")
    results, expected = json.loads(ran.stdout), model.head.logits(model.padded.read(prompts[:1]))[0].softmax(-1)
    for name, result in results.items():
        if (torch.tensor(result["logits"]).softmax(-1) - expected).abs().sum() > _MOST_MISPLACED:
            raise SystemExit(f"llama.cpp's {name} gives other probabilities than the model")
    return {f"llama.cpp {name}": result["rate"] for name, result in results.items()}


def tokens_a_second(decode: Decode, prompts: int = 2, samples: int = 8, length: int = 256) -> float:
    """Return how many tokens a decoder samples per second, after a short warm-up on other prompts."""
    decode(random_prompts(prompts, samples, 64, seed=0), 8)
    started = time.perf_counter()
    if (found := decode(random_prompts(prompts, samples, 64, seed=1), length)) != prompts * samples * length:
        raise SystemExit(f"{found} tokens were sampled, not {prompts * samples * length}")
    return found / (time.perf_counter() - started)


def _plain_rate(folder: Path, placement: Placement) -> float:
    return tokens_a_second(plain_loop(folder, placement))


def main() -> None:
    """Time each decoder, and print its speed relative to Drillyard's."""
    from experiments.benchmarks.jobs import prepare_model
    from orchestrator.commands.preflight import load_recipe

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", help="the python of an environment with llama-cpp-python, gguf and safetensors")
    parser.add_argument("--vllm", help="the command, in an environment of its own")
    parser.add_argument("--precision", choices=_DTYPES, default="fp32")
    args = parser.parse_args()
    placement = Placement("cpu", getattr(torch, _DTYPES[args.precision]))
    keep_freed_memory()  # A run does these two things too.
    use_threads()
    with tempfile.TemporaryDirectory() as name:
        prepare_model(folder := Path(name))
        model = PolicyModel(load_recipe({"env": {"name": "umbra"}, "policy": {"model": name}}).policy, 0, placement)
        decode = ours(model)
        rates = {}
        for batch in ("drillyard's first batch", "drillyard's second batch", "drillyard"):
            rates[batch] = tokens_a_second(decode)
            model.weights_changed()  # As after an update, nothing that was cached can be used again.
        rates |= llama_cpp(args.llama_cpp, model) if args.llama_cpp else {}
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:
            rates["transformers"] = apart.submit(_plain_rate, folder, placement).result()
        if args.vllm:
            with vllm(args.vllm, folder, _DTYPES[args.precision]) as decode:
                rates["vLLM"] = tokens_a_second(decode)
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} tokens a second; drillyard is {rates['drillyard'] / rate:.2f} times as fast")


if __name__ == "__main__":
    main()

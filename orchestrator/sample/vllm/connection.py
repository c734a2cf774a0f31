"""Requests to one server, which may be ours to start."""

import asyncio
import json
import re
import time
from contextlib import suppress
from typing import Any

import aiohttp

from orchestrator.core.errors import RunError
from orchestrator.sample.vllm.process import ServerProcess

_POLL_S = 0.25
_QUICK = aiohttp.ClientTimeout(total=10)
# Loading and compiling a large model can be silent for long.
_LEAST_START_PATIENCE_S = 900
_TOKENS_DONE = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)", re.MULTILINE)


class ServerFault(Exception):
    """It may pass, or a new server may not have it."""


class Connection:
    def __init__(self, server: ServerProcess | str, key: str, patience_s: float) -> None:
        self.process = server if isinstance(server, ServerProcess) else None
        self._url = server.rstrip("/").removesuffix("/v1") if isinstance(server, str) else ""
        self.patience_s, self.polls = patience_s, 0
        key = self.process.key if self.process else key
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            # The server closes a connection that has been idle for five seconds, which could lose a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
        )

    @property
    def url(self) -> str:
        return self.process.url if self.process else self._url

    async def post(self, route: str, body: Any = None, *, method: str = "POST") -> Any:
        try:
            async with self._session.request(method, self.url + route, json=body) as response:
                status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFault(f"{route}: {type(error).__name__}: {error}") from None
        if status == 200:
            return json.loads(text) if text.startswith("{") else None
        said = f"{route.partition('?')[0]} gave status {status}: {text[:500]}"
        if status == 401:
            raise RunError(f"cluster.vllm.urls: {self.url} refuses the key; set VLLM_API_KEY where the samplers run")
        if status == 404 and '"detail"' in text:
            raise RunError(
                f"cluster.vllm: {self.url} has no route {route.partition('?')[0]}; start it with "
                "VLLM_SERVER_DEV_MODE=1 and, for LoRA, with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
            )
        raise ServerFault(said) if status == 404 or status >= 500 else RunError(f"vLLM at {self.url}: {said}")

    async def healthy(self) -> bool:
        return await self._read("/health") is not None

    async def is_open(self) -> bool:
        """Whether its dev routes answer without the key. This one changes nothing."""
        with suppress(aiohttp.ClientError, OSError):
            async with aiohttp.request("GET", self.url + "/is_sleeping", timeout=_QUICK) as response:
                return response.ok
        return False

    async def tokens_done(self) -> float:
        return sum(map(float, _TOKENS_DONE.findall(await self._read("/metrics") or "")))

    async def bring_up(self) -> None:
        """Start ours, or wait for theirs."""
        process, signs, since = self.process, -1, time.monotonic()
        patience = max(self.patience_s, _LEAST_START_PATIENCE_S) if process else self.patience_s
        if process:
            process.start()
        while not await self.healthy():
            self.polls += 1
            if process and (status := process.exit_status) is not None:
                raise RunError(f"cluster.vllm: the server ended with status {status}. It said:\n{process.last_words()}")
            if process and signs != (signs := process.signs_of_life):
                since = time.monotonic()
            if time.monotonic() - since > patience:
                said = f" It said:\n{process.last_words()}" if process else ""
                raise RunError(f"cluster.vllm: no answer from {self.url} in {patience:g} s.{said}")
            await asyncio.sleep(_POLL_S)

    async def close(self) -> None:
        await self._session.close()
        if self.process:
            self.process.stop()

    async def _read(self, route: str) -> str | None:
        with suppress(aiohttp.ClientError, OSError):
            async with self._session.get(self.url + route, timeout=_QUICK) as response:
                return await response.text() if response.ok else None
        return None

"""Starts the servers that specdec is compared with, on loopback, and stops them."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from deployments.profile.client import Endpoint, Server
from deployments.profile.prompts import WARM_UP_PROMPTS
from deployments.profile.run import WARM_UP_TOKENS
from deployments.settings.config import ServiceConfig
from specdec_core.errors import Unavailable

HOST = "127.0.0.1"
START_TIMEOUT_S = 900
STOP_TIMEOUT_S = 30
_USERS_ENV = dict(os.environ)  # starting our own service adds to it, and that must not reach a peer


@contextmanager
def llama_server(command: Sequence[str], model: str, draft: str | None, depth: int, log: Path) -> Iterator[str]:
    """Yield its URL. Depth 0 is plain decoding."""
    port = free_port()
    flags = ["--model", model, "--host", HOST, "--port", str(port), "--offline", "--parallel", "1", "--cache-ram", "0"]
    if depth:
        flags += ["--model-draft", str(draft), "--spec-type", "draft-simple", "--spec-draft-n-max", str(depth)]
    with _serving([*command, *flags], port, log, env=_USERS_ENV) as url:
        yield url


@contextmanager
def specdec_checkout(folder: Path, config: ServiceConfig, warm_up_s: float, log: Path) -> Iterator[str]:
    """Yield the URL of `specdec serve` from another checkout, whose controller has had the same warm-up as ours."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="specdec-peer-") as scratch:
        # Only the keys that were changed, since an older checkout refuses those that it does not know.
        settings = Path(scratch, "config.json")
        settings.write_text(config.model_dump_json(include={"target", "draft", "batch"}, exclude_defaults=True))
        command = [sys.executable, "-P", "-c", "from deployments.cli import main; main()", "serve"]
        command += ["--config", str(settings), "--http-port", str(port), "--grpc-port", "0", "--state-dir", scratch]
        with _serving(command, port, log, env=_USERS_ENV | {"PYTHONPATH": str(folder.resolve())}, cwd=scratch) as url:
            asyncio.run(_warm_up(Endpoint(url, config.api_key), warm_up_s))
            yield url


def idle_cores(seconds: float = 2.0) -> float:
    """The cores that all the servers use while none has a request. A spinning one would slow the others."""

    def cpu_s() -> dict[int, float]:
        used = {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                used[process.pid] = sum(process.cpu_times()[:2])
        return used

    before = cpu_s()
    time.sleep(seconds)
    return sum(used_s - before.get(pid, 0.0) for pid, used_s in cpu_s().items()) / seconds


async def _warm_up(endpoint: Endpoint, seconds: float) -> None:
    server, end_s = Server(endpoint, START_TIMEOUT_S), time.monotonic() + seconds
    prompts = itertools.cycle(WARM_UP_PROMPTS)
    try:
        while time.monotonic() < end_s:
            request = next(prompts).as_request(chat=True) | {"max_tokens": WARM_UP_TOKENS, "temperature": 0}
            await server.answer(request, server.count_tokens)
    finally:
        await server.close()


@contextmanager
def _serving(
    command: Sequence[str], port: int, log: Path, env: dict[str, str], cwd: str | None = None
) -> Iterator[str]:
    url, end_s = f"http://{HOST}:{port}", time.monotonic() + START_TIMEOUT_S
    with log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd=cwd)
    try:
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > end_s:
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise Unavailable(f"a peer did not start: {last_line} (its log is {log})")
            time.sleep(0.2)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
        process.kill()
        process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])

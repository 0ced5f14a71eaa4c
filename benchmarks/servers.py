"""Servers under test, each a tree of processes on loopback. All but the one that is being timed are paused."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.harness import Contender
from deployments.profile.client import Endpoint, Json, Server
from deployments.profile.prompts import Prompt
from deployments.profile.results import Trial
from deployments.profile.run import is_linked
from deployments.profile.turns import time_batch
from specdec_core.errors import ConfigError, Unavailable

HOST = "127.0.0.1"
THIS_CHECKOUT = Path(__file__).parents[1]
SPECDEC = [sys.executable, "-P", "-c", "from deployments.cli import main; main()"]
DEPTHS: dict[str, Json] = {"plain": {"speculation": {"depth": 0}}, "auto": {}}
TIMEOUT_S = 900  # for a start, or a request
STOP_TIMEOUT_S = 30
SETTLE_S = 0.3  # after a pause, for the timers that came due in it
POLL_S = 0.05


@dataclass(frozen=True)
class ServerProcess:
    url: str
    process: psutil.Popen

    def tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def set_paused(self, is_paused: bool) -> None:
        for process in self.tree():
            with suppress(psutil.NoSuchProcess):
                if is_paused:
                    process.suspend()
                else:
                    process.resume()

    def cpu_s(self) -> dict[str, float]:
        """The processor time that each process has used so far, by its name and id."""
        used = {}
        for process in self.tree():
            with suppress(psutil.NoSuchProcess):
                words = process.cmdline() or [process.name()]
                name = Path(next((word for word in words if word.endswith(".py")), words[0])).name
                used[f"{name} ({process.pid})"] = sum(process.cpu_times()[:4])  # with its children that have ended
        return used

    def status(self) -> Json:
        return dict(httpx.get(f"{self.url}/v1/speculation", trust_env=False, timeout=TIMEOUT_S).json())


class Servers(ExitStack):
    """Starts servers, and ends them all on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="specdec-benchmark-")))
        self._running: ServerProcess | None = None

    def run_only(self, server: ServerProcess | None) -> None:
        """Even a server at rest takes processor time, and would slow the one that is timed."""
        if server is self._running:
            return
        if self._running:
            self._running.set_paused(True)
        self._running = server
        if server:
            server.set_paused(False)
            time.sleep(SETTLE_S)

    def llama_cpp(self, command: Sequence[str], model: str, draft: str | None, depth: int) -> ServerProcess:
        """Depth 0 is plain decoding."""
        port = free_port()
        flags = ["--model", os.path.abspath(model), "--host", HOST, "--port", str(port), "--offline"]
        flags += ["--parallel", "1", "--cache-ram", "0"]
        if draft and depth:
            flags += ["--model-draft", os.path.abspath(draft), "--spec-type", "draft-simple"]
            flags += ["--spec-draft-n-max", str(depth)]
        return self._start([*command, *flags], port, {})

    def specdec(self, config: Mapping[str, Any], checkout: Path = THIS_CHECKOUT) -> ServerProcess:
        """`specdec serve` with these config keys. Its controller starts with nothing learnt."""
        if not (checkout / "deployments" / "cli").is_dir():
            raise ConfigError(f"{checkout} is not a checkout of specdec")
        port = free_port()
        file = self._folder / f"{port}.json"
        own = {"http_port": port, "grpc_port": 0, "state_dir": str(self._folder / str(port))}
        file.write_text(json.dumps({**config, **own, "health": {"silent_after_s": 3600}}))  # a pause is no failure
        command = [*SPECDEC, "serve", "--config", str(file)]
        # Ray's workers import from the working folder before PYTHONPATH.
        server = self._start(command, port, {"PYTHONPATH": str(checkout.resolve())}, cwd=checkout)
        while not is_linked(server.status()):
            time.sleep(POLL_S)
        return server

    def batches(self, server: ServerProcess, fields: Json) -> Contender[Sequence[Json]]:
        """A setting that sends a case's requests at once, greedy, with `fields` added to each."""

        async def answer(requests: Sequence[Json]) -> Trial:
            self.run_only(server)
            client = Server(Endpoint(server.url, body={"temperature": 0} | fields), TIMEOUT_S)
            try:
                return await time_batch(client, requests, client.count_tokens)
            finally:
                await client.close()

        return answer

    def chats(self, server: ServerProcess, fields: Json) -> Contender[Prompt]:
        """The same for cases of one prompt."""
        answer = self.batches(server, fields)
        return lambda prompt: answer([prompt.as_request(chat=True)])

    def _start(
        self, command: Sequence[str], port: int, env: Mapping[str, str], cwd: Path | None = None
    ) -> ServerProcess:
        self.run_only(None)
        log, end_s = self._folder / f"{port}.log", time.monotonic() + TIMEOUT_S
        keyless = {name: value for name, value in os.environ.items() if not name.startswith("SPECDEC_")}
        with log.open("w") as output:
            process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=keyless | env, cwd=cwd
            )
        server = self._running = ServerProcess(f"http://{HOST}:{port}", process)
        self.callback(_end, server)
        with httpx.Client(base_url=server.url, trust_env=False) as http:
            while not _is_healthy(http):
                if process.poll() is not None or time.monotonic() > end_s:
                    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise Unavailable(f"a server did not start: {last_line}")
                time.sleep(POLL_S)
        return server


def _end(server: ServerProcess) -> None:
    server.set_paused(False)
    with suppress(psutil.NoSuchProcess):
        server.process.terminate()
        with suppress(psutil.TimeoutExpired):
            server.process.wait(STOP_TIMEOUT_S)
        server.process.kill()


def _is_healthy(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False


def pair_config(target: str, draft: str, quantization: str = "auto") -> Json:
    """Paths are made absolute, since each checkout's server runs in its own folder."""
    target, draft = (os.path.abspath(name) if os.path.exists(name) else name for name in (target, draft))
    return {"target": {"model": target, "quantization": quantization}, "draft": {"model": draft}}


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])

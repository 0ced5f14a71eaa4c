"""Rank 0 starts the other ranks and watches them. If one fails, all are stopped."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

import torch

from specdec_core.backends.cuda.graphs import release_graphs
from specdec_core.backends.interface import Output
from specdec_core.backends.ranks import Ranks
from specdec_core.errors import ConfigError, ModelError, Overloaded
from specdec_core.loading import fit
from specdec_core.loading.parallel import follower
from specdec_core.loading.plan import make_plan
from specdec_core.loading.selftest import describe
from specdec_core.loading.target import LoadedTarget, load_target
from specdec_core.models.checkpoint import fetch
from specdec_core.models.heads import fetch_head
from specdec_core.models.sharding import Shard
from specdec_core.runner.replication import ReplicatedRunner
from specdec_core.settings import ModelSettings

POLL_S = 0.2


class RankProcess(Protocol):
    def poll(self) -> object:
        """None while it runs."""

    def kill(self) -> None: ...


Launch = Callable[[Path, int], RankProcess]  # starts `follower.follow(folder, rank)` on this machine


class Followers:
    """The processes of the other ranks, as rank 0 sees them. Implements `Peers`."""

    def __init__(self, settings: ModelSettings, launch: Launch | None = None) -> None:
        self._settings, self._launch = settings, launch or partial(_launch_process, settings)
        self._folder = Path(tempfile.mkdtemp(prefix="specdec-ranks-"))  # which only this user can enter
        self._processes: list[RankProcess] = []
        self._connections: list[Connection] = []
        self._calls: list[bytes] = []  # since the last forward
        self._ranks: Ranks | None = None
        self._fault: str | None = None

    def load(self) -> LoadedTarget:
        """Load on all ranks. The other ranks repeat each call to the runners that are returned."""
        try:
            self._download()
            self._connect()
            self._send(json.dumps(asdict(self._settings)).encode())
            self._ranks = Ranks(Shard(0, self._settings.tensor_parallel), self._folder)
            return self._replicated(load_target(self._settings, self._ranks))
        except (RuntimeError, ConnectionError, TimeoutError) as error:  # once a rank has gone
            raise ModelError(self._fail(error)) from error
        except BaseException:
            self.close()
            raise

    def fault(self) -> str | None:
        """Why the ranks cannot go on, or None. A follower writes to us or disconnects only when it fails."""
        return self._fault or ("a rank has ended" if wait(self._connections, timeout=0) else None)

    def queue(self, call: bytes) -> None:
        self._calls.append(call)

    def run_together(self, forward: Callable[[], Output]) -> Output:
        calls, self._calls = self._calls, []
        if self._fault:
            raise ModelError(self._fault)
        try:
            self._send(b"\n".join(calls))
            return forward()
        except Overloaded:
            raise
        except Exception as error:  # the others are in the middle of it, and there is no way back
            raise ModelError(self._fail(error)) from error

    def close(self) -> None:
        self._fault = self._fault or "the ranks have stopped"
        for process in self._processes:
            process.kill()
            if isinstance(process, subprocess.Popen):
                process.wait()
        if self._ranks:  # last, since NCCL's abort waits for any peer or CUDA graph that is still in a collective
            release_graphs()
            self._ranks.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _download(self) -> None:
        """Download the model once for all ranks, if it fits."""
        checkpoint = fetch(self._settings, weights=False)
        plan = make_plan(checkpoint, self._settings)
        fit.fit_plan(checkpoint, plan, fit.free_bytes(self._settings, checkpoint, plan.device), "each rank")
        fetch_head(fetch(self._settings), self._settings)

    def _connect(self) -> None:
        with socket.create_server(str(self._folder / follower.SOCKET), family=socket.AF_UNIX) as server:
            server.settimeout(POLL_S)
            for rank in range(1, self._settings.tensor_parallel):
                self._processes.append(self._launch(self._folder, rank))
            while len(self._connections) < len(self._processes):
                try:
                    self._connections.append(Connection(server.accept()[0].detach()))
                except TimeoutError:
                    if any(process.poll() is not None for process in self._processes):
                        raise ModelError("A rank ended as it started. Its own log says why.") from None

    def _replicated(self, target: LoadedTarget) -> LoadedTarget:
        def wrap(runner: object) -> Any:
            return ReplicatedRunner(self, target.runners.index(runner), runner)

        return LoadedTarget(wrap(target.model), {name: list(map(wrap, each)) for name, each in target.heads.items()})

    def _send(self, data: bytes) -> None:
        for connection in self._connections:
            connection.send_bytes(data)

    def _fail(self, error: Exception) -> str:
        """Stop all ranks and return the cause: a follower's own report, or else the error that rank 0 met."""
        self._fault = f"rank 0: {describe(error)}"
        for connection in self._connections:
            try:
                self._fault = connection.recv_bytes().decode() if connection.poll(POLL_S) else self._fault
            except (EOFError, OSError):
                self._fault = "a rank has ended"
        self.close()
        return self._fault


def _launch_process(settings: ModelSettings, folder: Path, rank: int) -> RankProcess:
    env = dict(os.environ)
    if settings.device != "cpu" and torch.cuda.is_available():
        if (count := torch.cuda.device_count()) < settings.tensor_parallel:
            raise ConfigError(f"tensor_parallel is {settings.tensor_parallel}, and torch sees {count} GPUs.")
        cards = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
        env["CUDA_VISIBLE_DEVICES"] = cards[rank] if len(cards) >= count else str(rank)
    command = [sys.executable, "-m", follower.__name__, str(folder), str(rank)]
    return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True)  # Ctrl-C is rank 0's

"""Starts a one-node Ray with only the processes that Serve needs: the GCS, the raylet and the runtime-env agent.

`ray.init` also starts a dashboard, its agent, an autoscaler and a log monitor, and has no option to leave them out.
They take most of Ray's idle CPU, open ports that need no token, and ask cloud metadata addresses where they run.
Every use of Ray core's internals is here, and tests/deployments/cli/test_serve.py guards them.
"""

import hashlib
import importlib
import os
import platform
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams

from deployments.local import launch_worker
from specdec_core.cache import cache_folder
from specdec_core.files import write_atomically

_raylet: Any = importlib.import_module("ray._raylet")  # whose stubs lack what is used here

OBJECT_STORE_BYTES = 80 * 2**20  # only small messages pass through it; Ray would take 30% of the memory
NUM_SESSIONS_KEPT = 5  # of services that have stopped, for their logs
NO_PORT = -1

# An agent's input closes when the raylet ends. The raylet must have a dashboard agent, and this one only waits.
_IDLE_AGENT = ["sh", "-c", "read _", "agent"]
# Left to itself, the other agent would first try for a minute to tell the GCS, which has gone too.
_KILL_WITH_RAYLET = ["sh", "-c", 'exec 3<&0; (read _ <&3; kill -9 $$) & exec "$@"', "agent"]


@contextmanager
def without_dashboard_agent() -> Iterator[None]:
    """Nodes that start in here have no dashboard agent, and never crash because an agent is slow to start."""
    start_raylet, python_for = Node.start_raylet, services._build_python_executable_command_memory_profileable

    def start_raylet_with_ports(node: Node, *arguments: Any) -> None:
        # The raylet gives its agents 15 s to announce their ports, unless it finds them already.
        for name in ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
            _raylet.persist_port(node.get_session_dir_path(), node.node_id, getattr(_raylet, name), NO_PORT)
        node._ray_params.runtime_env_agent_port = _reserve_port()
        start_raylet(node, *arguments)

    def command_for(component: str, *arguments: Any, **options: Any) -> list[str]:
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return _IDLE_AGENT
        prefix = _KILL_WITH_RAYLET if component == ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT else []
        return prefix + python_for(component, *arguments, **options)

    os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
    Node.start_raylet = start_raylet_with_ports
    services._build_python_executable_command_memory_profileable = command_for
    try:
        yield
    finally:
        Node.start_raylet = start_raylet
        services._build_python_executable_command_memory_profileable = python_for


class _NodeWithoutDashboard(Node):
    def start_api_server(self, **_: Any) -> None:
        pass


@contextmanager
def running_node(folder: Path) -> Iterator[str]:
    """Yield the node's address. Its logs go under `folder`, which only this user may enter."""
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    sessions = folder / "sessions"  # Ray opens the folder that it is given to every user
    _delete_old_sessions(sessions)
    with _temporary_folder() as scratch, _children_killed_afterwards():
        params = RayParams(
            node_ip_address="127.0.0.1",
            temp_dir=str(sessions),
            # A socket's path has at most 107 bytes, so these cannot be beside the logs.
            raylet_socket_name=os.path.join(scratch, "s", "raylet"),
            plasma_store_socket_name=os.path.join(scratch, "s", "store"),
            object_store_memory=OBJECT_STORE_BYTES,
            setup_worker_path=launch_worker.__file__,
            env_vars={launch_worker.PRELOAD_VARIABLE: _signal_timer_library()},
            no_monitor=True,
            include_log_monitor=False,
        )
        with without_dashboard_agent():
            node = _NodeWithoutDashboard(params, head=True, shutdown_at_exit=False)
        yield node.address


def _signal_timer_library() -> str:
    """The path of signal_timer.c, compiled. Empty where it cannot be, which only costs some idle CPU."""
    source = Path(__file__).with_name("signal_timer.c")
    digest = hashlib.sha256(source.read_bytes() + platform.machine().encode()).hexdigest()[:16]
    library = cache_folder() / f"signal-timer-{digest}.so"
    if not library.exists():
        with suppress(OSError, subprocess.CalledProcessError), tempfile.TemporaryDirectory() as scratch:
            compiler, built = shlex.split(os.environ.get("CC") or "cc"), Path(scratch, library.name)
            subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", built], check=True, capture_output=True)
            write_atomically(library, built.read_bytes())
    return str(library) if library.exists() else ""


def _delete_old_sessions(sessions: Path) -> None:
    """Keep only the newest stopped sessions. Ray names each folder by its time, and then by its starter's pid."""
    stopped = [path for path in sessions.glob("session_*_*[0-9]") if not psutil.pid_exists(_pid_in(path))]
    for path in sorted(stopped)[:-NUM_SESSIONS_KEPT]:
        shutil.rmtree(path, ignore_errors=True)


def _pid_in(session: Path) -> int:
    return int(session.name.rpartition("_")[2])


def _reserve_port() -> int:
    """A free port. A connection to it is left in TIME_WAIT, so that for a minute the kernel hands it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """A private folder. A shell removes it when its input closes, which happens even if this process is killed."""
    folder = tempfile.mkdtemp(prefix="specdec-")
    with subprocess.Popen(["sh", "-c", 'read _; rm -rf "$0"', folder], stdin=subprocess.PIPE, start_new_session=True):
        yield folder


@contextmanager
def _children_killed_afterwards() -> Iterator[None]:
    """Kill the block's Ray processes. Ray's shutdown misses an interrupted start, and waits for no busy worker."""
    earlier = set(psutil.Process().children())
    try:
        yield
    finally:
        processes: set[psutil.Process] = set()
        for root in set(psutil.Process().children()) - earlier:
            with suppress(psutil.NoSuchProcess):
                if Path(root.exe()).is_relative_to(Path(services.RAY_PATH).resolve()):
                    root.suspend()  # so that it starts no more
                    processes.update([root, *root.children(recursive=True)])
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        while any(_is_alive(process) for process in processes):
            time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""Runs the service from this process: on a Ray of its own, or on a cluster that is already up."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from deployments.local.ray_environment import LOW_IDLE_CPU, ONE_NODE, keep_ray_local
from deployments.service.serve_patches import CLUSTER_ENV
from deployments.settings.config import ServiceConfig, host_and_port
from deployments.settings.preflight import (
    NoProgress,
    Progress,
    check_machine,
    check_models,
    check_resources,
    reserve_ports,
)
from specdec_core.control import store
from specdec_core.errors import ConfigError, Unavailable

POLL_S = 0.2


@dataclass(frozen=True)
class RunningService:
    config: ServiceConfig  # with the ports and the draft that were chosen
    host: str
    log_dir: str

    @property
    def http_url(self) -> str:
        return f"http://{host_and_port(self.host, self.config.http_port)}"

    @property
    def grpc_address(self) -> str:
        return host_and_port(self.host, self.config.grpc_port)


@contextmanager
def run_service(
    config: ServiceConfig, *, ray_address: str | None = None, progress: Progress | None = None
) -> Iterator[RunningService]:
    """Yield the service once it is ready. However the block ends, nothing that this started is left."""
    progress = progress or NoProgress()
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it answers SIGTERM with a native stack trace
    config = check_machine(config)
    if ray_address is None:
        store.load(store.path_in(config.state_dir), progress.note)  # the coordinator's own warning reaches only a log
    with ExitStack() as stack:
        ports = stack.enter_context(reserve_ports(config))
        config = check_models(config, progress, download=ray_address is None)
        progress.step("Starting Ray" if ray_address is None else f"Connecting to Ray at {ray_address}")
        context = stack.enter_context(_own_ray(config.state_dir) if ray_address is None else _existing_ray(ray_address))
        node_ip = "127.0.0.1" if ray_address is None else context.address_info["gcs_address"].rpartition(":")[0]
        service = RunningService(
            config=config,
            host=node_ip if config.host in ("0.0.0.0", "::") else config.host,
            log_dir=os.path.join(context.address_info["session_dir"], "logs"),
        )
        if ray_address is None:  # a cluster may yet add nodes
            import ray

            check_resources(config, ray.cluster_resources())
        _deploy(config)
        ports.close()
        _wait_until_ready(service, progress)
        yield service


@contextmanager
def _own_ray(state_dir: str) -> Iterator[Any]:
    keep_ray_local()
    for name, value in (LOW_IDLE_CPU | ONE_NODE | CLUSTER_ENV).items():
        os.environ.setdefault(name, value)
    import ray

    from deployments.local.ray_node import running_node

    stack = ExitStack()
    try:
        address = stack.enter_context(running_node(Path(state_dir, "ray")))
        stack.callback(ray.shutdown)
        yield _init_ray(address=address)
    finally:
        with _signals_handled_by(signal.SIG_IGN):  # a second Ctrl-C must not leave half of Ray running
            stack.close()


@contextmanager
def _existing_ray(address: str) -> Iterator[Any]:
    import ray
    from ray import serve

    try:
        context = _init_ray(address=address)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(f"cannot connect to Ray at {address}: {error}") from None
    try:
        if serve.status().proxies:  # its ports and gRPC services cannot be changed, and it is not ours to stop
            raise ConfigError(f"Serve already runs at {address}; use `serve deploy` with a Serve config instead")
        try:
            yield context
        finally:
            serve.shutdown()
    finally:
        ray.shutdown()


def _init_ray(**options: Any) -> Any:
    """`ray.init`, with Ray's logs left in their files and this process's SIGTERM handler left in place."""
    import ray
    import ray.serve

    warnings.filterwarnings("ignore", module=r"ray(\.|$)")
    logging.getLogger("ray.serve").disabled = True
    with _signals_handled_by(signal.getsignal(signal.SIGTERM), signal.SIGTERM):
        return ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)


@contextmanager
def _signals_handled_by(handler: Any, *signals: signal.Signals) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signals or (signal.SIGINT, signal.SIGTERM)) if is_main else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _deploy(config: ServiceConfig) -> None:
    from ray import serve

    from deployments.api.grpc.methods import SERVICER_FUNCTIONS
    from deployments.app import APP_NAME, build_from

    with suppress(TimeoutError):  # after a minute Serve stops waiting for its proxy, which is still starting
        serve.start(
            http_options={"host": config.host, "port": config.http_port},
            grpc_options={"port": config.grpc_port, "grpc_servicer_functions": SERVICER_FUNCTIONS},
            logging_config={"enable_access_log": False},
        )
    serve.run_many(
        [serve.RunTarget(build_from(config), name=APP_NAME)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )


def _wait_until_ready(service: RunningService, progress: Progress) -> None:
    """No deadline: a large model takes many minutes to load, and a cluster may first have to start a node."""
    from ray import serve

    from deployments.app import APP_NAME, explain_failure

    names = {"Target": service.config.target.model, "Draft": service.config.draft.model, "Gateway": "the APIs"}
    while True:
        app = serve.status().applications[APP_NAME]
        if app.status == "DEPLOY_FAILED":
            error = explain_failure(app)
            raise Unavailable(f"{error} (the logs are in {service.log_dir})") if type(error) is Unavailable else error
        if app.status == "RUNNING" and _is_healthy(service):
            return
        waiting = [names.get(name, name) for name, state in app.deployments.items() if state.status != "HEALTHY"]
        progress.step(f"Loading {', '.join(waiting)}" if waiting else "Starting the service")
        time.sleep(POLL_S)


def _is_healthy(service: RunningService) -> bool:
    try:
        return httpx.get(f"{service.http_url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False

"""Runs the service on Ray Serve: on a Ray of its own, or on a cluster that is already up.

Import it only after `ray_environment.prepare`.
"""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import ray
from ray import serve

from deployments.api.grpc.methods import SERVICER_FUNCTIONS
from deployments.app import APP_NAME, build_from, explain_failure
from deployments.local.ray_node import running_node
from deployments.local.service import RunningService
from deployments.service.coordinator_actor import actor_address
from deployments.service.serve_patches import quieten_controller
from deployments.settings.config import ServiceConfig
from deployments.settings.preflight import Progress, check_resources
from specdec_core.errors import ConfigError, Unavailable

POLL_S = 0.2
STATUS_TIMEOUT_S = 5.0


@contextmanager
def run_on_ray(
    config: ServiceConfig, address: str | None, progress: Progress, release_port: Callable[[], None]
) -> Iterator[RunningService]:
    """Yield the service once it is ready. With no `address`, a Ray is started for it."""
    with _own_ray(config.state_dir) if address is None else _existing_ray(address) as context:
        if address is None:  # a cluster may yet add nodes
            check_resources(config, ray.cluster_resources())
        service = RunningService(
            config=config,
            node_ip=context.address_info["gcs_address"].rpartition(":")[0],
            log_dir=os.path.join(context.address_info["session_dir"], "logs"),
            replicas=partial(_replicas, config.state_dir),
        )
        _deploy(config)
        release_port()
        _wait_until_ready(service, progress)
        if address is None:
            quieten_controller()
        yield service


@contextmanager
def _own_ray(state_dir: str) -> Iterator[Any]:
    stack = ExitStack()
    try:
        address = stack.enter_context(running_node(Path(state_dir, "ray")))
        stack.callback(ray.shutdown)
        yield _init_ray(address)
    finally:
        with _signals_handled_by(signal.SIG_IGN):  # a second Ctrl-C must not leave half of Ray running
            stack.close()


@contextmanager
def _existing_ray(address: str) -> Iterator[Any]:
    try:
        context = _init_ray(address)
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


def _init_ray(address: str) -> Any:
    """`ray.init`, with Ray's logs left in their files and this process's SIGTERM handler left in place."""
    warnings.filterwarnings("ignore", module=r"ray(\.|$)")
    logging.getLogger("ray.serve").disabled = True
    with _signals_handled_by(signal.getsignal(signal.SIGTERM), signal.SIGTERM):
        return ray.init(address=address, logging_level=logging.CRITICAL, log_to_driver=False)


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
    with suppress(TimeoutError):  # after a minute Serve stops waiting for its proxy, which is still starting
        serve.start(
            proxy_location="EveryNode" if config.gateway.resources.custom else "HeadOnly",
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
    """Poll Serve, with no deadline: a large model takes many minutes, and a cluster may first have to start a node."""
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


def _replicas(state_dir: str) -> list[dict[str, Any]]:
    """The status of each replica, or none while the coordinator restarts."""
    try:
        coordinator = ray.get_actor(**actor_address(APP_NAME, state_dir))
        return ray.get(coordinator.status.remote(), timeout=STATUS_TIMEOUT_S)[2]
    except (ValueError, ray.exceptions.RayError):
        return []

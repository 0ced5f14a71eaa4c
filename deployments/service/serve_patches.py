"""Every use of Ray Serve's internals and variables. Check each against Serve's source when Ray is upgraded.

A comment names the test that fails if one stops working. Ray is imported only inside functions, so that the variables
can be read, and set, before it loads.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from ray import serve
    from ray.serve.config import AutoscalingConfig
    from ray.serve.handle import DeploymentHandle
    from starlette.middleware import Middleware

# Variables. test_serve_patches.py::test_ray_still_reads_each_variable

_PROXY_ENV = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.patch_proxy"}
# Ray runs its workers at niceness 15, where any busy process on the machine starves a model or a heartbeat.
_PRIORITY_ENV = {"RAY_worker_niceness": "0"}

# For every node, before `ray start`.
CLUSTER_ENV = {
    **_PROXY_ENV,
    **_PRIORITY_ENV,
    # Otherwise a frozen replica is left to drain, and keeps the GPU that its replacement needs.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # Otherwise one new replica that dies during an update ends it, and no replica is replaced until the next.
    "RAY_SERVE_STOP_FAILED_ROLLING_UPDATES": "0",
    # A proxy that dies is replaced after three checks, which are otherwise 10 s apart.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",
    # Otherwise a proxy that starts slowly on a busy machine is killed, and starts again.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # Otherwise each of Serve's processes wakes ten times a second to flush metrics, on cores that the models need.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "30",
    # The proxy's router needs no thread of its own, and the hop costs every chunk.
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # uvloop accepts one connection in each turn of its loop, and a busy proxy's turns are long.
    "RAY_USE_UVLOOP": "0",
}

_REPLICA_ENV = {**_PRIORITY_ENV, "RAY_USE_UVLOOP": "1"}  # it is faster, and only the proxy must do without
# Nothing in a gateway blocks, and the hop to another thread costs every chunk.
GATEWAY_ENV = {**_REPLICA_ENV, "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
MODEL_ENV = {
    **_REPLICA_ENV,
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1",  # the other way is only for code that runs on Serve's own thread
    # A lease is rare and long, so choose its replica by fresh counts, and wait for those of a busy one.
    "RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "0",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}

ON_HEAD = {"node:__internal_head__": 0.001}  # the resource that only the head has. Any test on a cluster needs it


def check_node() -> None:
    """Refuse a node whose proxy has no limits. test_serve_patches.py::test_a_node_without_the_patches_is_refused"""
    if not _PROXY_ENV.items() <= os.environ.items():
        raise ConfigError(
            "Ray was started without the variables that put limits on Serve's proxy. "
            'On every node, run `eval "$(specdec cluster-env)"` before `ray start`'
        )


# The proxy. cluster/test_proxy_limits.py


def patch_proxy() -> list[Middleware]:
    """Give Serve's proxy specdec's servers, and return its HTTP middleware. The proxy calls this as it starts."""
    import uvicorn
    from ray.serve._private import default_impl, grpc_util
    from starlette.middleware import Middleware

    from deployments.service.gateway import grpc_server
    from deployments.service.gateway.http_server import HttpServer
    from deployments.service.gateway.load_shedding import LoadShedder

    http_host = ""

    def make_http_server(config: uvicorn.Config) -> HttpServer:
        nonlocal http_host
        http_host = config.host
        return HttpServer(config)

    def listen_on_http_host(server: Any, address: str) -> None:
        """Serve would listen on every interface. It has made the HTTP server by now."""
        server.add_insecure_port(address.replace("[::]", f"[{http_host}]" if ":" in http_host else http_host))

    class WithLimits(grpc_util.Server):
        def __init__(self, *, options: list[tuple[str, Any]], **arguments: Any) -> None:
            options = list((dict(options) | grpc_server.options()).items())
            super().__init__(**arguments | {"options": options, "interceptors": [grpc_server.CallLimiter()]})

    serves_init: Any = grpc_util.gRPCGenericServer.__init__

    # In this order of bases, Serve's constructor hands gRPC's arguments to ours.
    class GrpcServer(grpc_util.gRPCGenericServer, WithLimits):
        def __init__(self, make_handler: Callable[..., Any], **arguments: Any) -> None:
            serves_init(self, lambda **method: cancelling(make_handler(**method)), **arguments)

    vars(uvicorn)["Server"] = make_http_server
    vars(grpc_util)["gRPCGenericServer"] = GrpcServer
    vars(default_impl)["add_grpc_address"] = listen_on_http_host
    return [Middleware(LoadShedder)]


def cancelling(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Serve stops a replica's stream only if the cancel finds it waiting for a reply, and not while one is being sent.

    test_serve_patches.py::test_a_client_that_leaves_while_a_reply_is_being_sent_stops_the_replica
    """

    async def cancel(replies: AsyncGenerator[bytes, None]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                async for _ in replies:
                    pass

    async def stream(request: Any, context: Any) -> AsyncIterator[bytes]:
        replies = handler(request, context)
        async for reply in replies:
            try:
                yield reply
            except GeneratorExit:
                await cancel(replies)
                raise

    return stream if inspect.isasyncgenfunction(handler) else handler


# The controller.


def quieten_controller() -> None:
    """For a service on one machine, once it has started: Serve's timers take from the cores that run the models.

    cluster/test_proxy_limits.py::test_the_controller_reads_the_settings_that_quieten_it
    """
    from ray.serve.context import _get_global_client

    def slow_down(_controller: object) -> None:
        from ray.serve._private import controller, proxy_state

        vars(controller)["CONTROL_LOOP_INTERVAL_S"] = 1.0
        # One patient check finds a dead proxy as soon as three frequent ones do.
        vars(proxy_state).update(
            PROXY_HEALTH_CHECK_PERIOD_S=3.0, PROXY_HEALTH_CHECK_TIMEOUT_S=30.0, PROXY_HEALTH_CHECK_UNHEALTHY_THRESHOLD=1
        )

    client: Any = _get_global_client()
    client._controller.__ray_call__.remote(slow_down)


# Deployments.


class RunningReplicas:
    """The ids of a deployment's replicas, as Serve's controller pushes them to its routers. cluster/test_scaling.py"""

    def __init__(self, deployment: DeploymentHandle, on_change: Callable[[], None] = lambda: None) -> None:
        from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
        from ray.serve.context import _get_global_client

        self.ids: set[str] = set()

        def update(targets: Any) -> None:
            self.ids = {replica.replica_id.unique_id for replica in targets.running_replicas}
            on_change()

        client: Any = _get_global_client()
        listeners: Any = {(LongPollNamespace.DEPLOYMENT_TARGETS, deployment.deployment_id): update}
        self._poll = LongPollClient(client._controller, listeners, asyncio.get_running_loop(), "specdec gateway")


def pin_version(deployment: serve.Deployment, version: str) -> serve.Deployment:
    """Serve would assign a digest of all `args`, or a random version, and so restart every replica at each change.

    cluster/test_one_target.py::test_a_change_of_args_restarts_nothing_that_it_does_not_concern
    """
    config = deployment._deployment_config
    config.version = version
    config.__class__ = _pinned_config_class()
    return deployment


@functools.cache
def _pinned_config_class() -> Any:
    from ray.serve._private.config import DeploymentConfig

    class PinnedConfig(DeploymentConfig):
        def __setattr__(self, name: str, value: Any) -> None:
            if name != "version":
                super().__setattr__(name, value)

        def __reduce__(self) -> Any:
            return _restore_pinned_config, (self.__getstate__(),)

    return PinnedConfig


def _restore_pinned_config(state: Any) -> Any:
    config = object.__new__(_pinned_config_class())
    config.__setstate__(state)
    return config


def autoscaling_config(interval_s: float, **fields: Any) -> AutoscalingConfig:
    """Serve deprecates `metrics_interval_s`, but does not read its successor yet. cluster/test_scaling.py"""
    from ray.serve.config import AutoscalingConfig

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return AutoscalingConfig(metrics_interval_s=interval_s, look_back_period_s=3 * interval_s, **fields)

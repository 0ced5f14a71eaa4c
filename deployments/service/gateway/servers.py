"""Serves both APIs of a `Service` in this process, under the limits that Serve's proxy has."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import uvicorn
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from deployments.api.common import limits
from deployments.api.common.service import Service
from deployments.api.grpc.methods import GrpcApi
from deployments.api.http import create_app
from deployments.service.gateway import grpc_server
from deployments.service.gateway.http_server import HttpServer
from deployments.settings.config import host_and_port
from specdec_core.proto import inference_pb2, inference_pb2_grpc

GRACE_S = 1  # for calls that are open when the block ends


@asynccontextmanager
async def serving(service: Service, listener: socket.socket, grpc_host: str, grpc_port: int) -> AsyncIterator[int]:
    """Serve HTTP on the bound `listener`, and gRPC. Yields gRPC's port, which is a free one if `grpc_port` is 0."""
    api = GrpcApi()
    api.service = service
    rpc = grpc.aio.server(interceptors=[grpc_server.CallLimiter()], options=list(grpc_server.options().items()))
    inference_pb2_grpc.add_InferenceServicer_to_server(api, rpc)
    health_pb2_grpc.add_HealthServicer_to_server(api, rpc)
    services = [
        each.full_name for pb in (inference_pb2, health_pb2) for each in pb.DESCRIPTOR.services_by_name.values()
    ]
    reflection.enable_server_reflection([*services, reflection.SERVICE_NAME], rpc)
    port = rpc.add_insecure_port(host_and_port(grpc_host, grpc_port))

    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for some sockets
    listener.listen(socket.SOMAXCONN)
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=limits.KEEP_ALIVE_S,
        timeout_graceful_shutdown=GRACE_S,
    )
    web = HttpServer(config)
    await rpc.start()
    web_task = asyncio.create_task(web.serve([listener]))
    try:
        yield port
    finally:
        web.stop()
        await asyncio.gather(web_task, rpc.stop(None))

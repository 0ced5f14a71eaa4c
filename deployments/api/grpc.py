"""The gRPC methods. Serve's proxy calls them on the ingress by name, and answers reflection itself."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse

from deployments.api import messages
from deployments.api.errors import report, status_of
from deployments.api.events import Delta
from deployments.api.service import Service
from specdec_core.errors import SpecdecError
from specdec_core.proto import inference_pb2 as pb
from specdec_core.resume import OWN_FAILURE

SERVICER_FUNCTIONS = [
    "specdec_core.proto.inference_pb2_grpc.add_InferenceServicer_to_server",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
]
HEALTH_NAMES = ("", pb.DESCRIPTOR.services_by_name["Inference"].full_name)
WATCH_INTERVAL_S = 1.0
# Serve's proxy hangs up on a client that pings four times with no reply between, and has no setting for that.
HEARTBEAT_S = 2.0


class GrpcApi:
    """Serve passes the context only to a parameter named `grpc_context`."""

    service: Service

    async def Generate(self, request: pb.GenerateRequest, grpc_context: Any) -> AsyncIterator[pb.GenerateReply]:
        with _status_for_errors(grpc_context):
            self._check_access(grpc_context)
            validated = await asyncio.to_thread(messages.read_request, request)
            async with aclosing(_with_heartbeats(self.service.generate(validated))) as deltas:
                async for delta in deltas:
                    yield pb.GenerateReply() if delta is None else messages.write_reply(delta, request.return_rounds)

    async def Tokenize(self, request: pb.GenerateRequest, grpc_context: Any) -> pb.TokenizeReply:
        with _status_for_errors(grpc_context):
            self._check_access(grpc_context)
            return await asyncio.to_thread(messages.tokenize, request, self.service.model)

    async def Detokenize(self, request: pb.DetokenizeRequest, grpc_context: Any) -> pb.DetokenizeReply:
        with _status_for_errors(grpc_context):
            self._check_access(grpc_context)
            return await asyncio.to_thread(messages.detokenize, request, self.service.model)

    async def ListModels(self, request: pb.ListModelsRequest, grpc_context: Any) -> pb.ListModelsReply:
        with _status_for_errors(grpc_context):
            self._check_access(grpc_context)
            return messages.write_models(self.service.model)

    async def GetSpeculation(self, request: pb.GetSpeculationRequest, grpc_context: Any) -> pb.SpeculationStatus:
        with _status_for_errors(grpc_context):
            self._check_access(grpc_context)
            return messages.write_status(await self.service.backend.speculation_status())

    async def UpdateSpeculation(self, request: pb.UpdateSpeculationRequest, grpc_context: Any) -> pb.SpeculationStatus:
        with _status_for_errors(grpc_context):
            self._check_access(grpc_context)
            return messages.write_status(await self.service.backend.update_speculation(messages.read_changes(request)))

    def _check_access(self, grpc_context: Any) -> None:
        self.service.access.check_peer(grpc_context.peer())
        self.service.access.check_key(dict(grpc_context.invocation_metadata()).get("authorization", ""))

    async def Check(self, request: HealthCheckRequest, grpc_context: Any) -> HealthCheckResponse:
        response = await self._health(request, grpc_context)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise _refusal(grpc_context, grpc.StatusCode.NOT_FOUND, "there is no such service")
        return response

    async def List(self, request: HealthListRequest, grpc_context: Any) -> HealthListResponse:
        response = await self._health(HealthCheckRequest(), grpc_context)
        return HealthListResponse(statuses=dict.fromkeys(HEALTH_NAMES, response))

    async def Watch(self, request: HealthCheckRequest, grpc_context: Any) -> AsyncIterator[HealthCheckResponse]:
        sent = None
        while True:
            if (response := await self._health(request, grpc_context)) != sent:
                yield (sent := response)
            await asyncio.sleep(WATCH_INTERVAL_S)

    async def _health(self, request: HealthCheckRequest, grpc_context: Any) -> HealthCheckResponse:
        with _status_for_errors(grpc_context):
            self.service.access.check_peer(grpc_context.peer())
        if request.service not in HEALTH_NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if await self.service.backend.is_ready() else "NOT_SERVING")


async def _with_heartbeats(deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[Delta | None, None]:
    """Add a None for every `HEARTBEAT_S` of silence."""
    async with aclosing(deltas):
        while True:
            coming = asyncio.ensure_future(anext(deltas, None))
            try:
                while not (await asyncio.wait([coming], timeout=HEARTBEAT_S))[0]:
                    yield None
            finally:
                if coming.cancel():
                    await asyncio.wait([coming])  # a generator cannot be closed while it runs
            if (delta := coming.result()) is None:
                return
            yield delta


@contextmanager
def _status_for_errors(context: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _refusal(context, status_of(error).grpc, report(error)) from None


def _refusal(context: Any, code: grpc.StatusCode, message: str) -> SpecdecError:
    """Serve's context has no `abort`: it sends the status that is set when the method raises."""
    context.set_code(code)
    context.set_details(OWN_FAILURE + message if code.name in ("INTERNAL", "UNAVAILABLE") else message)
    return SpecdecError(message)

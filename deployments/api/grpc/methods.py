"""The gRPC methods. Serve's proxy calls them on the ingress by name, and answers reflection itself."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from google.protobuf.json_format import ParseDict
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse

from deployments.api.common.errors import NotFound
from deployments.api.common.model import ServedModel
from deployments.api.common.service import Service
from deployments.api.common.threads import run_by_size, run_in_thread
from deployments.api.grpc.calls import streaming, unary
from specdec_core.frontend.replies import write_reply
from specdec_core.frontend.strict_json import Json, to_json
from specdec_core.frontend.wire import read_request
from specdec_core.proto import inference_pb2 as pb

SERVICER_FUNCTIONS = [
    "specdec_core.proto.inference_pb2_grpc.add_InferenceServicer_to_server",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
]
HEALTH_NAMES = ("", pb.DESCRIPTOR.services_by_name["Inference"].full_name)
WATCH_INTERVAL_S = 1.0


class GrpcApi:
    service: Service

    @streaming(pb.GenerateReply)
    async def Generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateReply, None]:
        validated = await run_by_size(read_request, request)
        async with aclosing(self.service.generate(validated)) as deltas:
            async for delta in deltas:
                yield pb.GenerateReply() if delta is None else write_reply(delta, request.return_rounds)

    @unary(pb.TokenizeReply)
    async def Tokenize(self, request: pb.GenerateRequest) -> pb.TokenizeReply:
        return await run_in_thread(_tokenize, request, self.service.model)

    @unary(pb.DetokenizeReply)
    async def Detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeReply:
        text = await run_in_thread(self.service.model.detokenize, request.tokens, request.model)
        return pb.DetokenizeReply(prompt=text)

    @unary(pb.ListModelsReply)
    async def ListModels(self, request: pb.ListModelsRequest) -> pb.ListModelsReply:
        model = self.service.model
        listed = [pb.Model(id=name, root=model.root, max_model_len=model.context_length) for name in model.names]
        return pb.ListModelsReply(models=listed)

    @unary(pb.SpeculationStatus)
    async def GetSpeculation(self, request: pb.GetSpeculationRequest) -> pb.SpeculationStatus:
        return write_status(await self.service.backend.speculation_status())

    @unary(pb.SpeculationStatus, need="admin")
    async def UpdateSpeculation(self, request: pb.UpdateSpeculationRequest) -> pb.SpeculationStatus:
        changes = dict.fromkeys(request.clear) | to_json(request.settings)
        return write_status(await self.service.backend.update_speculation(changes))

    @unary(HealthCheckResponse, need=None)
    async def Check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        response = await self._health(request)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise NotFound("there is no such service")
        return response

    @unary(HealthListResponse, need=None)
    async def List(self, request: HealthListRequest) -> HealthListResponse:
        return HealthListResponse(statuses=dict.fromkeys(HEALTH_NAMES, await self._health(HealthCheckRequest())))

    @streaming(HealthCheckResponse, need=None)
    async def Watch(self, request: HealthCheckRequest) -> AsyncGenerator[HealthCheckResponse, None]:
        sent = None
        while True:
            if (response := await self._health(request)) != sent:
                yield (sent := response)
            await asyncio.sleep(WATCH_INTERVAL_S)

    async def _health(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in HEALTH_NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if await self.service.backend.is_ready() else "NOT_SERVING")


def _tokenize(request: pb.GenerateRequest, model: ServedModel) -> pb.TokenizeReply:
    tokens = model.tokenize(read_request(request))
    pieces = [model.codec.tokenizer.id_to_token(token) or "" for token in tokens]
    return pb.TokenizeReply(tokens=tokens, token_strs=pieces, max_model_len=model.context_length)


def write_status(status: Json) -> pb.SpeculationStatus:
    text = json.dumps(status)
    return ParseDict(json.loads(text), pb.SpeculationStatus(status_json=text), ignore_unknown_fields=True)

"""The routes of OpenAI's Responses API."""

from fastapi import Response

from deployments.api.common.streaming import GenerationResponse
from deployments.api.common.threads import run_by_size, run_in_thread
from deployments.api.common.transport import ServiceDep, guarded_router
from deployments.api.responses.reply import ResponseWriter
from deployments.api.responses.request import ResponsesRequest
from specdec_core.frontend.strict_json import Json

router = guarded_router()


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: ServiceDep) -> Response:
    chat = await run_by_size(body.translate, service.model.sampling_defaults)
    deltas = body.with_dialect_errors(service.generate(chat, stream=body.stream))
    return GenerationResponse(deltas, ResponseWriter(body, chat, service.model.name), stream=body.stream)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, service: ServiceDep) -> Json:
    return {"object": "response.input_tokens", "input_tokens": await run_in_thread(body.count_tokens, service.model)}

"""The routes of Anthropic's Messages API."""

from fastapi import Response

from deployments.api.anthropic.reply import MessageWriter
from deployments.api.anthropic.request import MessagesRequest
from deployments.api.common.streaming import GenerationResponse
from deployments.api.common.threads import run_by_size, run_in_thread
from deployments.api.common.transport import ServiceDep, guarded_router
from specdec_core.frontend.strict_json import Json

router = guarded_router()


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: ServiceDep) -> Response:
    chat = await run_by_size(body.translate, service.model.sampling_defaults)
    deltas = body.with_dialect_errors(service.generate(chat, stream=body.stream))
    writer = MessageWriter(service.model.name, body.thinking.budget_tokens if body.thinking else None)
    return GenerationResponse(deltas, writer, stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: MessagesRequest, service: ServiceDep) -> Json:
    return {"input_tokens": await run_in_thread(body.count_tokens, service.model)}

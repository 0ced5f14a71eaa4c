"""The dialects' HTTP routes."""

import asyncio

from fastapi import Request, Response

from deployments.api.anthropic.reply import MessageWriter
from deployments.api.anthropic.request import MessagesRequest
from deployments.api.common.dialect_request import DialectRequest, Json
from deployments.api.common.service import Service
from deployments.api.common.threads import run_by_size
from deployments.api.common.transport import TheService, TypedEventsResponse, guarded_router
from deployments.api.openai.job import tokenize
from deployments.api.responses.reply import ResponseWriter
from deployments.api.responses.request import ResponsesRequest

router = guarded_router()


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, request: Request, service: TheService) -> Response:
    """OpenAI's Responses API."""
    chat, warnings = await run_by_size(len(await request.body()), body.translate)
    writer = ResponseWriter(body, chat, service.model.name, warnings)
    return TypedEventsResponse(body.in_own_names(service.generate(chat)), writer, stream=body.stream)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, service: TheService) -> Json:
    return {"object": "response.input_tokens", "input_tokens": await asyncio.to_thread(_count_tokens, body, service)}


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, request: Request, service: TheService) -> Response:
    """Anthropic's Messages API."""
    chat, warnings = await run_by_size(len(await request.body()), body.translate)
    writer = MessageWriter(service.model.name, warnings)
    return TypedEventsResponse(body.in_own_names(service.generate(chat)), writer, stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: MessagesRequest, service: TheService) -> Json:
    return {"input_tokens": await asyncio.to_thread(_count_tokens, body, service)}


def _count_tokens(body: DialectRequest, service: Service) -> int:
    chat, _ = body.translate()
    with body.own_names():
        return len(tokenize(chat, service.model))

"""OpenAI's routes for completions, chat and models, vLLM's for tokens, and llama.cpp's `/infill`."""

from datetime import UTC, datetime

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from deployments.api.common.model import ServedModel
from deployments.api.common.request import HttpRequest
from deployments.api.common.streaming import GenerationResponse
from deployments.api.common.threads import run_in_thread
from deployments.api.common.transport import ServiceDep, guarded_router, speaks_anthropic
from deployments.api.openai.infill import InfillRequest, InfillWriter
from deployments.api.openai.reply import ChoiceWriter
from specdec_core.frontend.fields import Fields, Name, TokenIds
from specdec_core.frontend.strict_json import Json

COMPLETION_TOKENS = 16  # OpenAI's default for `max_tokens` on that route

router = guarded_router()


class TokenizeRequest(HttpRequest):
    """Takes a `prompt` or `messages`, and reads its options as the routes that generate do."""

    return_token_strs: bool = False


class DetokenizeRequest(Fields):
    model: Name | None = None
    tokens: TokenIds


@router.post("/v1/completions")
async def complete(body: HttpRequest, service: ServiceDep) -> Response:
    body.require("prompt")
    body = body.resolved(service.model.sampling_defaults | {"max_tokens": max(COMPLETION_TOKENS, body.min_tokens)})
    deltas = service.generate(body, stream=body.stream)
    return GenerationResponse(deltas, ChoiceWriter(body, service.model.name), stream=body.stream)


@router.post("/v1/chat/completions")
async def chat(body: HttpRequest, service: ServiceDep) -> Response:
    body.require("messages")
    body = body.resolved(service.model.sampling_defaults)
    deltas = service.generate(body, stream=body.stream)
    return GenerationResponse(deltas, ChoiceWriter(body, service.model.name), stream=body.stream)


@router.post("/infill")
async def infill(body: InfillRequest, service: ServiceDep) -> Response:
    deltas = service.generate(body.resolved(service.model.sampling_defaults), stream=body.stream)
    return GenerationResponse(deltas, InfillWriter(service.model.name), stream=body.stream)


@router.get("/v1/models")
async def list_models(request: Request, service: ServiceDep) -> Json:
    models = [await show_model(name, request, service) for name in service.model.names]
    if speaks_anthropic(request):
        return {"data": models, "has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
    return {"object": "list", "data": models}


@router.get("/v1/models/{name:path}")
async def show_model(name: str, request: Request, service: ServiceDep) -> Json:
    """Anthropic's API has the same route, with other fields."""
    model = service.model
    model.check_name(name)
    name = name if name in model.names else model.name
    if speaks_anthropic(request):
        return {
            "id": name,
            "type": "model",
            "created_at": datetime.fromtimestamp(model.loaded_at, UTC),
            "display_name": model.root,
            "lifecycle": "active",
            "max_input_tokens": model.context_length,
        }
    return {
        "id": name,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "specdec",
        "root": model.root,
        "max_model_len": model.context_length,
    }


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: ServiceDep) -> Response:
    return await run_in_thread(_tokens_response, body, service.model)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: ServiceDep) -> Json:
    return {"prompt": await run_in_thread(service.model.detokenize, body.tokens, body.model)}


def _tokens_response(body: TokenizeRequest, model: ServedModel) -> Response:
    tokens = model.tokenize(body)
    pieces = [model.codec.tokenizer.id_to_token(token) for token in tokens] if body.return_token_strs else None
    return JSONResponse(
        {"count": len(tokens), "max_model_len": model.context_length, "tokens": tokens, "token_strs": pieces}
    )

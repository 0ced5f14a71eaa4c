"""The HTTP routes."""

import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from deployments.api import dialect_routes as dialects
from deployments.api.common.middleware import add_middleware
from deployments.api.common.service import Service
from deployments.api.common.transport import (
    GenerationResponse,
    TheService,
    error_response,
    guarded_router,
    routing_error_response,
    speaks_anthropic,
)
from deployments.api.openai import job
from deployments.api.openai.reply import Json, Writer
from deployments.api.openai.request import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from specdec_core.errors import Unavailable

PAGE = Path(__file__).parent.parent / "page"
COMPLETION_TOKENS = 16  # OpenAI's default for `max_tokens` on that route
PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


public = APIRouter()
guarded = guarded_router()


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="specdec", version=version("specdec"), redoc_url=None)
    app.state.service = service
    app.state.started_at = int(time.time())
    app.include_router(guarded)
    app.include_router(dialects.router)
    app.include_router(public)
    app.mount("/static", StaticFiles(directory=PAGE))
    app.exception_handler(HTTPException)(routing_error_response)
    add_middleware(app, service)
    return app


@guarded.post("/v1/completions")
async def complete(body: CompletionRequest, service: TheService) -> Response:
    deltas = service.generate(body, COMPLETION_TOKENS)
    return GenerationResponse(deltas, Writer(body, service.model.name), stream=body.stream)


@guarded.post("/v1/chat/completions")
async def chat(body: ChatRequest, service: TheService) -> Response:
    return GenerationResponse(service.generate(body), Writer(body, service.model.name), stream=body.stream)


@guarded.get("/v1/models")
async def list_models(request: Request, service: TheService) -> Json:
    models = [await show_model(name, request, service) for name in service.model.names]
    if speaks_anthropic(request):
        return {"data": models, "has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
    return {"object": "list", "data": models}


@guarded.get("/v1/models/{name:path}")
async def show_model(name: str, request: Request, service: TheService) -> Json:
    model, started_at = service.model, request.app.state.started_at
    model.check_name(name)
    name = name if name in model.names else model.name
    if speaks_anthropic(request):
        return {
            "id": name,
            "type": "model",
            "created_at": datetime.fromtimestamp(started_at, UTC),
            "display_name": model.root,
            "lifecycle": "active",
            "max_input_tokens": model.context_length,
        }
    return {
        "id": name,
        "object": "model",
        "created": started_at,
        "owned_by": "specdec",
        "root": model.root,
        "max_model_len": model.context_length,
    }


@guarded.post("/tokenize")
def tokenize(body: TokenizeRequest, service: TheService) -> Response:  # not async, so that it runs on a thread
    model = service.model
    tokens = job.tokenize(body, model)
    pieces = [model.codec.tokenizer.id_to_token(token) for token in tokens] if body.return_token_strs else None
    return JSONResponse(
        {"count": len(tokens), "max_model_len": model.context_length, "tokens": tokens, "token_strs": pieces}
    )


@guarded.post("/detokenize")
def detokenize(body: DetokenizeRequest, service: TheService) -> Json:
    service.model.check_name(body.model)
    service.model.check_ids(body.tokens, "tokens")
    return {"prompt": service.model.codec.decode(body.tokens)}


@guarded.get("/v1/speculation")
async def show_speculation(service: TheService) -> Json:
    """The settings, the replicas, and what the controller has measured."""
    return await service.backend.speculation_status()


@guarded.post("/v1/speculation")
async def change_speculation(
    changes: Annotated[dict[str, Any], Body(examples=[{"policy": "fixed", "fixed_depth": 3}])], service: TheService
) -> Json:
    """Change any of the `speculation` settings on the running service."""
    return await service.backend.update_speculation(changes)


@guarded.get("/metrics", response_class=Response)
async def metrics(service: TheService) -> Response:
    return Response(await service.backend.render_metrics(), media_type=PROMETHEUS_TEXT)


@public.get("/health")
@public.head("/health", include_in_schema=False)
async def health(request: Request, service: TheService) -> Response:
    """200 while a target replica can serve, and otherwise 503."""
    if await service.backend.is_ready():
        return JSONResponse({"status": "ok"})
    return error_response(Unavailable(service.backend.explain_wait()), request)


@public.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(PAGE / "index.html")

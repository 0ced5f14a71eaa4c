"""The HTTP routes."""

import time
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from deployments.api import job
from deployments.api.middleware import add_middleware
from deployments.api.openai import Json, Writer
from deployments.api.schema import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from deployments.api.service import Service
from deployments.api.transport import GenerationResponse, GuardedRoute, error_response, routing_error_response
from specdec_core.errors import Unavailable

PAGE = Path(__file__).parent.parent / "page"
COMPLETION_TOKENS = 16  # OpenAI's default for `max_tokens` on that route
PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]

public = APIRouter()
guarded = APIRouter(
    route_class=GuardedRoute,
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # only gives the OpenAPI page its box for the key
    responses={"4XX": {"description": "Refused. `error.message` says why, and `error.param` names the field."}},
)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="specdec", version=version("specdec"), redoc_url=None)
    app.state.service = service
    app.state.started_at = int(time.time())
    app.include_router(guarded)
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
    return {"object": "list", "data": [await show_model(service.model.name, request, service)]}


@guarded.get("/v1/models/{name:path}")
async def show_model(name: str, request: Request, service: TheService) -> Json:
    model = service.model
    model.check_name(name)
    return {
        "id": model.name,
        "object": "model",
        "created": request.app.state.started_at,
        "owned_by": "specdec",
        "root": model.name,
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
async def health(service: TheService) -> Response:
    """200 while a target replica can serve, and otherwise 503."""
    if await service.backend.is_ready():
        return JSONResponse({"status": "ok"})
    return error_response(Unavailable("no target replica is ready"))


@public.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(PAGE / "index.html")

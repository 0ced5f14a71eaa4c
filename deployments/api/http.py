"""The HTTP application, and the routes that belong to no dialect."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from deployments.api.anthropic import routes as anthropic
from deployments.api.common.middleware import add_middleware
from deployments.api.common.service import Service
from deployments.api.common.transport import ServiceDep, error_response, guarded_router, routing_error_response
from deployments.api.openai import routes as openai
from deployments.api.responses import routes as responses
from specdec_core.errors import Unavailable
from specdec_core.frontend.strict_json import Json

PAGE = Path(__file__).parent.parent / "page"
PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

public = APIRouter()
guarded = guarded_router()


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(title="specdec", version=version("specdec"), redoc_url=None)  # /docs loads no outside script
    app.state.service = service
    for router in (openai.router, responses.router, anthropic.router, guarded, public):
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=PAGE))
    app.exception_handler(HTTPException)(routing_error_response)
    add_middleware(app, service)
    return app


@guarded.get("/v1/speculation")
async def show_speculation(service: ServiceDep) -> Json:
    """The settings, the replicas, and what the controller has measured."""
    return await service.backend.speculation_status()


@guarded.post("/v1/speculation")
async def change_speculation(
    changes: Annotated[dict[str, Any], Body(examples=[{"policy": "fixed", "fixed_depth": 3}])], service: ServiceDep
) -> Json:
    """Change any of the `speculation` settings on the running service."""
    return await service.backend.update_speculation(changes)


@guarded.get("/metrics", response_class=Response)
async def metrics(service: ServiceDep) -> Response:
    return Response(await service.backend.render_metrics(), media_type=PROMETHEUS_TEXT)


@public.get("/health")
@public.head("/health", include_in_schema=False)
async def health(request: Request, service: ServiceDep) -> Response:
    """200 while a target replica can serve, and otherwise 503."""
    if await service.backend.is_ready():
        return JSONResponse({"status": "ok"})
    return error_response(Unavailable(service.backend.explain_wait()), request)


@public.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(PAGE / "index.html")

"""Sending a batch's requests to a service, several at a time."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import httpx

from deployments.batch.requests import BatchRequest
from deployments.batch.results import OutputFile
from specdec_core.errors import SpecdecError, Unavailable

HEALTH_TIMEOUT_S = 10.0
FULL_QUEUE_PAUSE_S = 1.0
PAUSES_S = (0.5, 1, 2, 4, 8, 16)  # between the tries of a request that the service fails: time to replace a replica


async def send_all(
    requests: Sequence[BatchRequest],
    results: OutputFile,
    *,
    http_options: dict[str, Any],
    concurrency: int,
    on_result: Callable[[], None],
) -> None:
    """Write a line for each answer. If the whole service fails, the run ends, and the next run does what is left."""

    async def work(pending: Iterator[BatchRequest]) -> None:
        for request in pending:
            response, body = await _send(http, request)
            results.add_response(request, response.status_code, response.headers.get("x-request-id"), body)
            on_result()

    async with httpx.AsyncClient(**http_options, limits=httpx.Limits(max_connections=None)) as http:
        pending = iter(requests)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, len(requests))):
                    workers.create_task(work(pending))
        except* SpecdecError as errors:
            raise errors.exceptions[0] from None


async def _send(http: httpx.AsyncClient, request: BatchRequest) -> tuple[httpx.Response, dict[str, Any]]:
    pauses_s = iter(PAUSES_S)
    while True:
        try:
            response = await http.post(request.route, content=request.body)
            body, problem = _api_body(response), f"HTTP {response.status_code}"
        except httpx.HTTPError as error:
            body, problem = None, repr(error)
        if body is not None and response.status_code == 429:
            await asyncio.sleep(FULL_QUEUE_PAUSE_S)
        elif body is not None and response.status_code < 500 and response.status_code not in (401, 403):
            return response, body
        elif (pause_s := next(pauses_s, None)) is not None:
            await asyncio.sleep(pause_s)
        elif body is not None and response.is_server_error and await _is_healthy(http):
            return response, body  # the fault is this request's alone
        else:
            raise Unavailable(f"{http.base_url} stopped serving ({problem}); run the same command again to go on")


def _api_body(response: httpx.Response) -> dict[str, Any] | None:
    """The service's JSON reply, or None for what a proxy says in its place."""
    try:
        body = response.json()
    except ValueError:
        return None
    match response.status_code, body:
        case (200, dict()) | (_, {"error": {"message": str()}}):
            return body
    return None


async def _is_healthy(http: httpx.AsyncClient) -> bool:
    try:
        return (await http.get("/health", timeout=HEALTH_TIMEOUT_S)).is_success
    except httpx.HTTPError:
        return False

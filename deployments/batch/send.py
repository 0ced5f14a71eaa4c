"""Sending a batch's requests to a service, several at a time."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import httpx

from deployments.batch.requests import Request
from deployments.batch.results import Results
from deployments.batch.target import BatchTarget
from specdec_core.errors import ConfigError, SpecdecError, Unavailable

CONNECT_TIMEOUT_S = 10.0  # an answer has no limit: it may wait behind all the others
FULL_QUEUE_PAUSE_S = 1.0
PAUSES_S = (0.5, 1, 2, 4, 8, 16)  # between the tries of a request that the service fails: time to replace a replica


async def send_all(
    requests: Sequence[Request],
    results: Results,
    *,
    url: str,
    api_key: str | None,
    concurrency: int,
    on_result: Callable[[], None],
) -> None:
    """A failure of the whole service ends the run and writes no line, so that the next run does those requests."""

    async def work(pending: Iterator[Request]) -> None:
        for request in pending:
            response, body = await _send(http, request)
            results.add_response(request, response.status_code, response.headers.get("x-request-id"), body)
            on_result()

    async with _client(url, api_key) as http:
        pending = iter(requests)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, len(requests))):
                    workers.create_task(work(pending))
        except* SpecdecError as errors:
            raise errors.exceptions[0] from None


def _client(url: str, api_key: str | None) -> httpx.AsyncClient:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    key = {b"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}
    try:
        return httpx.AsyncClient(
            base_url=base,
            headers={b"Content-Type": b"application/json"} | key,
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None),
            trust_env=httpx.URL(base).host not in ("127.0.0.1", "localhost", "::1"),  # which no proxy can reach
        )
    except (httpx.InvalidURL, UnicodeError) as error:
        raise ConfigError(f"--url should look like http://HOST:PORT ({error})") from None


async def ask_target(url: str, api_key: str | None) -> BatchTarget:
    """Which model a running service has."""
    async with _client(url, api_key) as http:
        models, status = await _get(http, "/v1/models"), await _get(http, "/v1/speculation")
    return BatchTarget.from_service(models["data"], status["replicas"])


async def _get(http: httpx.AsyncClient, route: str) -> dict[str, Any]:
    try:
        response = await http.get(route, timeout=CONNECT_TIMEOUT_S)
    except httpx.HTTPError as error:
        raise Unavailable(f"no HTTP answer from {http.base_url} ({error}); is `specdec serve` running there?") from None
    if response.status_code in (401, 403):
        raise ConfigError(f"{http.base_url} needs its API key in SPECDEC_API_KEY")
    if response.is_server_error:
        raise Unavailable(f"{http.base_url} is starting or restarting; try again in a moment")
    if not response.is_success or (body := _api_body(response)) is None:
        raise ConfigError(f"{http.base_url} does not answer as a specdec service does (HTTP {response.status_code})")
    return body


async def _send(http: httpx.AsyncClient, request: Request) -> tuple[httpx.Response, dict[str, Any]]:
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
    """None for what a proxy says in the service's place."""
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
        return (await http.get("/health", timeout=CONNECT_TIMEOUT_S)).is_success
    except httpx.HTTPError:
        return False

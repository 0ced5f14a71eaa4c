"""Sends a generation over HTTP, whole or as server-sent events, and stops it if the client leaves."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from deployments.api.common.errors import openai_error
from deployments.api.common.service import HEARTBEAT_S
from deployments.api.common.transport import error_response
from specdec_core.frontend.deltas import Delta
from specdec_core.frontend.strict_json import Json

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx in front holds chunks back

# ASCII only, since some clients also end a line at U+2028 or U+0085.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class ReplyWriter(ABC):
    """Writes the reply to one request, in one dialect. All but `body` return the text of events."""

    @abstractmethod
    def body(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> str: ...

    def heartbeat(self) -> str:
        return ": waiting\n\n"  # a comment, which no client takes for a token

    def failure(self, error: Exception) -> str:
        return data_event({"error": openai_error(error)})


def data_event(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"


class GenerationResponse(Response):
    """Sends nothing until the request is admitted, so that a refusal keeps its status, streamed or not."""

    def __init__(self, deltas: AsyncGenerator[Delta | None, None], writer: ReplyWriter, *, stream: bool) -> None:
        super().__init__()
        self._deltas = deltas
        self._writer = writer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _until_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            try:
                if self._stream:
                    events = self._events(await anext(self._deltas))
                else:
                    deltas = [delta async for delta in self._deltas if delta]
                    whole = await asyncio.to_thread(lambda: JSONResponse(self._writer.body(deltas)))
            except Exception as error:
                return await error_response(error, Request(scope))(scope, receive, send)
            if not self._stream:
                return await whole(scope, receive, send)
            response = StreamingResponse(events, headers=STREAM_HEADERS, media_type="text/event-stream")
            await response.stream_response(send)

    async def _events(self, delta: Delta | None) -> AsyncIterator[str]:
        """Yield each delta's events, and heartbeats while tokens are late or show nothing, as in a held-back tag."""
        sent_s = time.monotonic()
        try:
            while True:
                text = self._writer.events(delta) if delta else ""
                if not text and (delta is None or time.monotonic() - sent_s >= HEARTBEAT_S):
                    text = self._writer.heartbeat()
                if text:
                    sent_s = time.monotonic()
                    yield text
                delta = await anext(self._deltas)
        except StopAsyncIteration:
            return
        except Exception as error:
            yield self._writer.failure(error)


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()

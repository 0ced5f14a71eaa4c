"""uvicorn, with limits on what a connection may hold before and after a request, and few wake-ups at rest."""

import asyncio
import contextlib
import json
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from deployments.api.common import limits

TICK_S = 1.0  # to renew the Date header
LINGER_S = 2.0  # closing on a client that is still sending resets the connection, and the refusal is lost


def error_body(message: str, status: int) -> bytes:
    """For a refusal that no API sees, in both OpenAI's shape and Anthropic's."""
    codes = {408: "request_timeout", 413: "request_too_large", 429: "overloaded"}
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    error = {"message": message, "type": kind, "param": None, "code": codes.get(status)}
    return json.dumps({"type": "error", "error": error}).encode()


class HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        config.http = type("Connection", (_Connection,), {"idle": {}})  # each server has its own
        self._is_stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._is_stopping.set()

    async def main_loop(self) -> None:
        """Tick until stopped. uvicorn's own loop wakes ten times a second."""
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_stopping.wait(), TICK_S)


class _Connection(HttpToolsProtocol):
    idle: dict["_Connection", asyncio.TimerHandle]  # those that owe a request's headers, longest first

    _num_header_bytes = 0  # since the parser last gave up anything but headers, which it gathers without limit
    _is_refused = False
    _refusal: tuple[int, str] | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that whatever the kernel does not take starts the write timer
        self._await_request(limits.READ_TIMEOUT_S)
        if len(self.connections) > (most := limits.max_connections()):
            next(iter(self.idle))._close(429, f"the server is at its limit of {most} connections; try again shortly")

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_awaiting_request()
        if self._write_timer:
            self._write_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._num_header_bytes += len(data)
        super().data_received(data)
        if self._num_header_bytes > limits.MAX_HEADER_BYTES:
            self._close(*_headers_too_long())

    def on_headers_complete(self) -> None:
        self._num_header_bytes = 0
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > limits.MAX_HEADER_BYTES:
            self._refusal = _headers_too_long()
        elif len(self.pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            self._refusal = 429, f"over the limit of {limits.MAX_PIPELINED_REQUESTS} pipelined requests"
        if self._refusal:
            raise ValueError  # stops the parser, after which uvicorn calls `send_400_response`
        self._stop_awaiting_request()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._close(*self._refusal or (400, msg))

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._await_request(self.timeout_keep_alive + limits.READ_TIMEOUT_S)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(limits.WRITE_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _await_request(self, timeout_s: float) -> None:
        self._stop_awaiting_request()
        message = f"no request's headers arrived within the limit of {timeout_s:g} s"
        self.idle[self] = self.loop.call_later(timeout_s, self._close, 408, message)

    def _stop_awaiting_request(self) -> None:
        if timer := self.idle.pop(self, None):
            timer.cancel()

    def _close(self, status: int, message: str) -> None:
        """Close the connection, and say why unless an answer is under way."""
        if self._is_refused:
            return
        self._is_refused = True
        self._stop_awaiting_request()
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            body = error_body(message, status)
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        if status == 431:
            self.loop.call_later(LINGER_S, self.transport.close)
        else:
            self.connections.discard(self)
            self.transport.close()


def _headers_too_long() -> tuple[int, str]:
    return 431, f"the URL and headers are longer than the limit of {limits.MAX_HEADER_BYTES} bytes"

"""Reads a request's body within the limits, and estimates what it will take once parsed."""

import asyncio

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from deployments.api.common import limits
from deployments.api.common.limits import Reservation, TooLarge, TooSlow

COPIES_OF_TEXT = 3  # besides the bytes themselves: as parsed, as rendered, and as token ids
BYTES_PER_VALUE = 100  # what Python takes for a number, a list or an object, however few bytes spell it
# About one of these bytes comes with each value, and text has few.
JSON_VALUE_MARKS = b",[{"
PROTOBUF_VALUE_MARKS = bytes(range(9))  # the lengths of short fields, and the high bytes of token ids


async def read_body(headers: Headers, receive: Receive, reservation: Reservation) -> bytes:
    check_size(length := int(headers.get("content-length", 0)))
    if length or "transfer-encoding" in headers:  # so a health check is never refused for memory
        reservation.add(limits.REQUEST_OVERHEAD_BYTES)
    body, has_more = bytearray(), True
    async with reservation.receiving():
        while has_more:
            try:
                async with asyncio.timeout(limits.READ_TIMEOUT_S):
                    message = await receive()
            except TimeoutError:
                raise TooSlow(f"paused for longer than the limit of {limits.READ_TIMEOUT_S:g} s", "body") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece, has_more = message.get("body", b""), message.get("more_body", False)
            check_size(len(body) + len(piece))
            reservation.add(len(piece))
            body += piece
    return bytes(body)


def check_size(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise TooLarge(f"is longer than the limit of {limits.MAX_BODY_BYTES} bytes", "body")


def estimate_parsed_bytes(body: bytes, value_marks: bytes) -> int:
    num_values = len(body) - len(body.translate(None, value_marks))
    return COPIES_OF_TEXT * len(body) + BYTES_PER_VALUE * num_values

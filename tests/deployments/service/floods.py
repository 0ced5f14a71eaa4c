"""Requests that pass each limit ten times over, for a service of ours on loopback.

Each flood is a block. The service is under it inside, and the refusals that it has drawn gather in the list it yields.
"""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import grpc

from deployments.api.common import limits
from specdec_core.proto import inference_pb2 as pb

PATIENCE_S = 120  # only a failing test waits this long
GENERATE, TOKENIZE = "/specdec.v1.Inference/Generate", "/specdec.v1.Inference/Tokenize"
PIECE = b" " * 2**16


@dataclass
class Ports:
    http: int
    grpc: int
    key: str = "unused"

    def head(self, length, path="/v1/completions", extra=""):
        size = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
        lines = f"Host: localhost\r\nx-api-key: {self.key}\r\nContent-Type: application/json\r\n{size}\r\n{extra}"
        return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode()

    def channel(self, **options):
        own = [("grpc.use_local_subchannel_pool", 1)]
        return grpc.aio.insecure_channel(f"127.0.0.1:{self.grpc}", own, **options)

    @property
    def metadata(self):
        return [("x-api-key", self.key)]


async def exchange(ports, pieces):
    """Send these until an answer comes, and return its status and body. (0, "") if the server only hung up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", ports.http)

    async def send():
        with contextlib.suppress(OSError):
            for piece in pieces:
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(0)

    sending = asyncio.create_task(send())
    try:
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        length = int(head.partition("content-length: ")[2].partition("\r")[0])
        return int(head.split()[1]), (await reader.readexactly(length)).decode()[:1000]
    except (OSError, EOFError):
        return 0, ""
    finally:
        sending.cancel()
        writer.transport.abort()


async def outcome(call):
    return (await call.code()).name, await call.details()


@contextlib.asynccontextmanager
async def running(*attempts):
    answers = []

    async def run(attempt):
        answers.append(await attempt)

    tasks = [asyncio.create_task(run(attempt)) for attempt in attempts]
    try:
        yield answers
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def until_refused(answers, status, words, count=1):
    try:
        async with asyncio.timeout(PATIENCE_S):
            while sum(each == status and words in text for each, text in answers) < count:
                await asyncio.sleep(0.01)
    except TimeoutError:
        raise AssertionError(f"not {count} of {status} with {words!r}, but {set(answers)}") from None


def long_body(ports, *, is_declared):
    count = 10 * limits.MAX_BODY_BYTES // len(PIECE)
    if is_declared:
        return running(exchange(ports, [ports.head(count * len(PIECE)), *[PIECE] * count]))
    return running(exchange(ports, [ports.head(None), *[b"%x\r\n%s\r\n" % (len(PIECE), PIECE)] * count]))


def long_headers(ports, *, is_ended):
    head = ports.head(0, extra=f"Cookie: {'x' * 10 * limits.MAX_HEADER_BYTES}\r\n")
    head = head if is_ended else head[:-4]
    return running(exchange(ports, [head[start : start + 2**12] for start in range(0, len(head), 2**12)]))


def half_sent_headers(ports, count):
    return running(*(exchange(ports, [ports.head(10)[:40]]) for _ in range(count)))


def half_sent_bodies(ports, count, num_bytes):
    pieces = [PIECE] * (num_bytes // len(PIECE)) + [b"{"]
    return running(*(exchange(ports, [ports.head(num_bytes + 100), *pieces]) for _ in range(count)))


def whole_bodies(ports, count, path, body):
    content = json.dumps(body, separators=(",", ":")).encode()
    pieces = [content[start : start + len(PIECE)] for start in range(0, len(content), len(PIECE))]
    return running(*(exchange(ports, [ports.head(len(content), path), *pieces]) for _ in range(count)))


def pipelined_requests(ports):
    return running(exchange(ports, [ports.head(0) * 10 * limits.MAX_PIPELINED_REQUESTS]))


@contextlib.asynccontextmanager
async def grpc_messages(ports, count, message, method=GENERATE, **options):
    async with ports.channel(**options) as channel:
        calls = [channel.unary_stream(method)(message, metadata=ports.metadata) for _ in range(count)]
        async with running(*map(outcome, calls)) as answers:
            yield answers


@contextlib.asynccontextmanager
async def silent_grpc_calls(ports, count):
    async with ports.channel() as channel:
        calls = [channel.stream_stream(GENERATE)(metadata=ports.metadata) for _ in range(count)]
        async with running(*map(outcome, calls)) as answers:
            yield answers


async def assert_bystanders_are_answered(ports):
    body = json.dumps({"prompt": "Hi", "max_tokens": 2}).encode()
    async with asyncio.timeout(PATIENCE_S), ports.channel() as channel:
        assert (answer := await exchange(ports, [ports.head(len(body)), body]))[0] == 200, answer
        request = pb.GenerateRequest(prompt="Hi", max_tokens=2).SerializeToString()
        assert [reply async for reply in channel.unary_stream(GENERATE)(request, metadata=ports.metadata)]

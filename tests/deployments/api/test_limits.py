"""Each limit of the servers, lowered and passed ten times over. The cluster's tests pass them at their real size."""

import asyncio
import contextlib
import logging
import math
import runpy
import socket
import threading
from pathlib import Path

import grpc
import pytest

from deployments.api.common import limits, threads
from deployments.api.common.calls import current_call
from deployments.api.common.threads import run_in_thread
from deployments.service.gateway import grpc_server
from specdec_core.errors import Overloaded
from specdec_core.frontend import limits as field_limits
from specdec_core.proto import inference_pb2 as pb
from tests.deployments.api.harness import ScriptedBackend, serving_backend, wait_until
from tests.deployments.service import floods
from tests.deployments.service.floods import assert_bystanders_are_answered, until_refused
from tests.deployments.service.scripted import calling, until

BODY_BYTES, MEMORY_BYTES = 2**18, 4 * 2**20


@pytest.fixture(scope="module")
def small(tiny_target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_BODY_BYTES", BODY_BYTES)
        patch.setattr(grpc_server, "SLOW_READ_S", 0.05)
        with serving_backend(tiny_target, ScriptedBackend()) as served:
            yield served


@pytest.fixture
def ports(small, caplog):
    small.backend.say("Hello")
    yield floods.Ports(small.http.base_url.port, int(small.grpc_address.rpartition(":")[2]))
    wait_until(lambda: limits.GATEWAY_MEMORY.num_bytes == 0)
    assert "error" not in small.outcomes()
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("module", [limits, field_limits])
def test_the_manual_lists_each_limit(module):
    manual = (Path(__file__).parents[3] / "docs/limits.md").read_text()
    never_refused = ("MAX_ERROR_CHARS", "MAX_WARNINGS")
    for name, value in runpy.run_path(module.__file__).items():  # since other tests lower some
        if (name.startswith("MAX_") and name not in never_refused) or name.endswith(("TIMEOUT_S", "ALIVE_S")):
            units = {"": 1, " KiB": 2**10, " MiB": 2**20, " GiB": 2**30}
            assert any(f" {value / size:,.10g}{unit}" in manual for unit, size in units.items() if value >= size), name


@pytest.mark.parametrize("is_declared", [True, False])
async def test_the_size_of_a_body(ports, is_declared):
    async with floods.long_body(ports, is_declared=is_declared) as answers:
        await assert_bystanders_are_answered(ports)
        await until_refused(answers, 413, f"limit of {BODY_BYTES} bytes")


@pytest.mark.parametrize("is_ended", [True, False])
async def test_the_size_of_the_headers(ports, is_ended):
    async with floods.long_headers(ports, is_ended=is_ended) as answers:
        await until_refused(answers, 431, f"limit of {limits.MAX_HEADER_BYTES} bytes")


async def test_the_time_for_headers_and_for_a_pause_in_a_body(ports, monkeypatch):
    monkeypatch.setattr(limits, "READ_TIMEOUT_S", 0.2)
    async with floods.half_sent_headers(ports, 10) as heads, floods.half_sent_bodies(ports, 10, 0) as bodies:
        await until_refused(heads, 408, "limit of 0.2 s", 10)
        await until_refused(bodies, 408, "limit of 0.2 s", 10)


async def test_the_time_for_a_whole_body_or_message(ports, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_S", 0.2)
    async with floods.half_sent_bodies(ports, 1, 0) as bodies, floods.silent_grpc_calls(ports, 1) as calls:
        await until_refused(bodies, 408, "limit of 0.2 s")
        await until_refused(calls, "DEADLINE_EXCEEDED", "limit of 0.2 s")


async def test_connections_that_ask_for_nothing_give_way_to_new_ones(ports, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 10)
    async with floods.half_sent_headers(ports, 100) as answers:
        await until(lambda: len(answers) >= 90)
        await until_refused(answers, 429, "limit of 10 connections")
        await assert_bystanders_are_answered(ports)


async def test_pipelined_requests(ports):
    async with floods.pipelined_requests(ports) as answers:
        await until(lambda: answers)
    assert answers == [(0, "")]


async def test_half_sent_bodies_give_way_when_memory_is_short(ports, monkeypatch):
    monkeypatch.setattr(limits.GATEWAY_MEMORY, "max_bytes", MEMORY_BYTES)
    async with floods.half_sent_bodies(ports, 10 * MEMORY_BYTES // 2**17, 2**17) as answers:
        await until_refused(answers, 429, "memory limit of 2 MiB", 280)
        assert limits.GATEWAY_MEMORY.num_bytes <= MEMORY_BYTES
        await assert_bystanders_are_answered(ports)


def test_requests_of_every_size_from_one_caller_leave_room_for_another_and_for_probes():
    budget, size = limits.MemoryBudget(limits.MAX_PROXY_BYTES), limits.MAX_BODY_BYTES
    with contextlib.ExitStack() as stack:
        while size:
            try:
                stack.enter_context(budget.reserve("flood")).add(size)
            except Overloaded:
                size //= 2
        stack.enter_context(budget.reserve("flood")).add(0)
        stack.enter_context(budget.reserve("other")).add(limits.MAX_BODY_BYTES)
    assert not budget.by_caller


async def test_a_body_is_charged_for_what_it_takes_once_parsed(ports, monkeypatch):
    monkeypatch.setattr(limits.GATEWAY_MEMORY, "max_bytes", MEMORY_BYTES)
    async with floods.whole_bodies(ports, 1, "/v1/completions", {"prompt": [[]] * 2**16}) as answers:
        await until_refused(answers, 413, "limit of 1.5 MiB once parsed")
    async with floods.grpc_messages(ports, 1, pb.GenerateRequest(messages=[{}] * 2**16).SerializeToString()) as answers:
        await until_refused(answers, "INVALID_ARGUMENT", "limit of 1.5 MiB once parsed")


async def test_large_requests_are_tokenised_one_at_a_time_by_turns_and_hold_up_no_small_one(ports):
    begun, may_end = [], threading.Event()

    def slow(caller):
        begun.append(caller)
        may_end.wait(60)

    async def large(caller):
        with calling(caller):
            current_call().num_bytes = 2**20
            await run_in_thread(slow, caller)

    jobs = [asyncio.create_task(large("flood")) for _ in range(20)]
    await until(lambda: begun)
    jobs.append(asyncio.create_task(large("other")))
    await assert_bystanders_are_answered(ports)
    await until(threads._pool(math.inf, None)._work_queue.qsize)
    assert begun == ["flood"]
    may_end.set()
    await asyncio.gather(*jobs)
    assert begun[1] == "other"


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_the_size_of_a_grpc_message(ports, compression):
    async with floods.grpc_messages(ports, 1, bytes(10 * BODY_BYTES), compression=compression) as answers:
        await until_refused(answers, "RESOURCE_EXHAUSTED", "larger than max" if compression else str(BODY_BYTES))


async def test_grpc_calls_that_send_no_message_give_way(ports, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GRPC_READS", 4)
    async with floods.silent_grpc_calls(ports, 40) as answers:
        await until_refused(answers, "RESOURCE_EXHAUSTED", "limit of 4 slow uploads", 36)
        await assert_bystanders_are_answered(ports)


async def test_a_message_that_is_no_protobuf_is_refused_with_no_reply_first(ports):
    async with ports.channel() as channel:
        call = channel.unary_stream(floods.GENERATE)(b"\xff\xff")
        with pytest.raises(grpc.aio.AioRpcError, match=r"not a valid specdec\.v1\.GenerateRequest"):
            await call.read()


async def test_health_watches(ports, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEALTH_WATCHES", 3)
    async with floods.grpc_messages(ports, 30, b"", "/grpc.health.v1.Health/Watch") as answers:
        await until_refused(answers, "RESOURCE_EXHAUSTED", "limit of 3", 27)
        await assert_bystanders_are_answered(ports)


def test_a_client_that_stops_reading_is_dropped(ports, small, monkeypatch):
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_S", 0.1)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", ports.http))
        connection.sendall(b"GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 10)
        assert connection.recv(8) == b"HTTP/1.1"
        wait_until(lambda: not small.calls.num_open)

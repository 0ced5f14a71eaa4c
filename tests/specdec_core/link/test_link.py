"""The link between a real target and a real draft server."""

import asyncio
import contextlib
import datetime
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import grpc
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.relay import Relay
from specdec_core.link import connection, transport
from specdec_core.link.contention import contention
from specdec_core.link.local_socket import LocalSocketClient, LocalSocketServer
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.settings import SpeculationSettings
from tests import pair, tiny
from tests.pair import again, request, run
from tests.specdec_core.control.simulation import quantised
from tests.specdec_core.control.test_controller import calibrated
from tests.specdec_core.link.by_hand import ask, first_order, raw_stream, watch_forwards


async def assert_exact(worker, asked):
    plain, drafted = await run(worker, again(asked, depth=0)), await run(worker, asked)
    assert drafted.token_ids == plain.token_ids
    return drafted


@pytest.mark.slow
async def test_a_frozen_or_killed_draft_costs_one_deadline_and_speculation_resumes(tiny_target, tiny_draft):
    script = Path(__file__).with_name("draft_process.py")
    process = await asyncio.create_subprocess_exec(
        sys.executable, script, tiny_draft, pair.TOKEN, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE
    )
    timings, permits = [], threading.Semaphore(0)

    def pace(measurement):
        timings.extend(measurement.timings)
        permits.acquire(timeout=60)

    async def take(updates, num_rounds):
        permits.release(num_rounds)
        return [await anext(updates) for _ in range(num_rounds)]

    async def take_until_drafted(updates):
        taken = await take(updates, 1)
        while not taken[-1].round.num_drafted:
            await asyncio.sleep(0.05)  # paces the request, so that it outlasts a reconnection
            taken += await take(updates, 1)
        return taken

    try:
        async with pair.target(tiny_target, on_measurement=pace) as worker, contextlib.AsyncExitStack() as stack:
            stack.callback(permits.release, 10_000)
            port = int(await process.stdout.readline())
            await pair.link(worker, port)
            asked = request(max_tokens=600, depth=3, temperature=0.8, seed=5, presence_penalty=0.3)
            updates = worker.generate(asked)
            seen = await take(updates, 3) + await take_until_drafted(updates)

            timings.clear()
            process.send_signal(signal.SIGSTOP)
            seen += await take(updates, 20)
            assert sum(timing.is_late for timing in timings) == 1
            assert worker.snapshot().link.state == "late"
            process.send_signal(signal.SIGCONT)
            seen += await take_until_drafted(updates)

            timings.clear()
            process.kill()
            await process.wait()
            seen += await take(updates, 20)
            assert sum(timing.is_late for timing in timings) <= 1
            assert not any(update.round.num_drafted for update in seen[-15:])
            await stack.enter_async_context(pair.draft(tiny_draft, port=port))
            await pair.until(lambda: worker.snapshot().link.state == "up")
            seen += await take_until_drafted(updates)

            permits.release(10_000)
            seen += [update async for update in updates]
            assert pair.Result(seen).token_ids == (await run(worker, again(asked, depth=0))).token_ids
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def test_depth_zero_sends_nothing_to_the_draft(tiny_target, tiny_draft, monkeypatch):
    async with pair.linked(tiny_target, tiny_draft) as (worker, _):
        stream, kinds = worker._link.connection, []
        send = stream.send
        monkeypatch.setattr(stream, "send", lambda sent: (kinds.append(sent.WhichOneof("kind")), send(sent)))
        await run(worker, request(depth=0))
        await worker.call(lambda engine: engine.configure(SpeculationSettings(policy="fixed", fixed_depth=0)))
        await run(worker, request(depth=None))
        assert set(kinds) <= {"heartbeat"}


async def test_added_delay_holds_rounds_and_heartbeats_and_stops_speculation(tiny_target):
    speculation = SpeculationSettings(added_link_delay_ms=100)
    async with pair.linked(tiny_target, tiny_target, speculation=speculation) as (worker, _):
        await pair.until(lambda: len(worker._engine.controller.estimates.link.recent_s) >= 3)
        assert min(worker._engine.controller.estimates.link.recent_s) >= 0.1
        fixed = await run(worker, request(max_tokens=16, depth=4))
        assert fixed.num_accepted and all(record.link_s >= 0.1 for record in fixed.rounds if record.num_drafted)
        # Every guess would be accepted, but a round trip costs as much as a hundred plain rounds.
        automatic = await run(worker, request(max_tokens=20, depth=None))
        assert not any(record.num_drafted for record in automatic.rounds if not record.is_probe)


@pytest.mark.parametrize("is_direct", [True, False])
async def test_rounds_leave_the_stream_only_for_a_draft_that_is_dialled_directly(tiny_target, tiny_draft, is_direct):
    async with (
        pair.draft(tiny_draft) as server,
        pair.target(tiny_target) as worker,
        Relay(server.port).serving() as relay,
    ):
        await pair.link(worker, server.port if is_direct else relay.port)
        stream, kinds = worker._link.connection, []
        send = stream.send
        stream.send = lambda sent: (kinds.append(sent.WhichOneof("kind")), send(sent))
        result = await assert_exact(worker, request(max_tokens=60, depth=2))
        assert result.num_accepted
        assert (kinds.count("round") < len(result.rounds) / 2) == is_direct
        await pair.until_empty(worker, server)


def test_the_local_socket_heeds_only_its_secret_and_ends_with_its_stream():
    heard = queue.SimpleQueue()
    server = LocalSocketServer(
        1, lambda asked, send: (heard.put(asked.round_id), send(wire.DraftMessage(round={"round_id": 7})))
    )
    stranger, target = (
        LocalSocketClient(wire.LocalSocket(name=server.offer.name, secret=bytes(32))),
        LocalSocketClient(server.offer),
    )
    assert stranger.send(wire.RoundRequest(round_id=1)) and target.send(wire.RoundRequest(round_id=2))
    assert target.receive(60).round_id == 7 and stranger.receive(0) is None
    assert (heard.get(), heard.empty()) == (2, True)
    assert not target.send(wire.RoundRequest(orders=[wire.Order(new_ids=range(100_000))]))
    server.close()
    assert not target.send(wire.RoundRequest(round_id=3))
    stranger.close(), target.close()


async def test_a_target_at_rest_sends_nothing(tiny_target, tiny_draft, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_INTERVAL_S", 0)
    async with pair.linked(tiny_target, tiny_draft) as (worker, _):
        stream = worker._link.connection
        await pair.until(lambda: stream._num_heartbeats_due <= 0 and not stream.silence_s)
        sent = []
        monkeypatch.setattr(stream, "send", sent.append)
        for _ in range(5):
            await worker.call(lambda engine: None)
        assert not sent
        await run(worker, request(depth=0))
        assert [message.WhichOneof("kind") for message in sent] == ["heartbeat"]


async def test_a_prompt_that_only_the_target_has_cached_is_not_read_for_a_short_answer(tiny_target, tiny_draft):
    """The draft says how much it has cached, and the costs are a large model's."""
    prompt, controller = [10 + index % 200 for index in range(900)], calibrated(quantised, ahead="off")
    controller.observe = controller.observe_link = controller.observe_prefill = lambda *_: None

    def await_replies(_):
        """A real target's forward outlasts a round trip."""
        stream = worker._link.connection
        while stream._num_unanswered > stream._replies.qsize():
            time.sleep(0.001)

    async with pair.linked(tiny_target, tiny_draft, on_measurement=await_replies) as (worker, server):
        worker._link.connection.contention, widths = 2.0, []
        await worker.call(lambda engine: setattr(engine, "controller", controller))
        await worker.call(lambda engine: setattr(engine.drafting, "_controller", controller))
        watch_forwards(server, lambda inputs: widths.append(len(inputs[0].token_ids)))
        asked = request(prompt, 12, None)
        await run(worker, again(asked, depth=0))
        await run(worker, asked)
        assert not widths
        await run(worker, again(asked, depth=1))
        widths.clear()
        await run(worker, again(asked))
        assert 0 < max(widths) < 20, "once the draft has the prompt cached too, the same request uses it"


def test_contention_follows_the_cores_that_the_two_share():
    def on(machine, cores, num_threads):
        return wire.Placement(device_id=machine, cores=cores, num_cores=len(cores), num_threads=num_threads)

    assert contention(on("a", [0, 1], 2), on("a", [0, 1], 2)) == 2
    assert contention(on("a", [0, 1], 1), on("a", [0, 1], 1)) == 1
    assert contention(on("a", [0], 1), on("a", [1], 1)) == contention(on("a", [0], 1), on("b", [0], 1)) == 1
    assert contention(wire.Placement(device_id="card"), wire.Placement(device_id="card")) > 1


async def test_keep_alive_settings_agree_and_a_large_message_passes(tiny_draft):
    client, server_options = dict(transport.CLIENT_OPTIONS), dict(transport.SERVER_OPTIONS)
    assert server_options["grpc.http2.min_ping_interval_without_data_ms"] < client["grpc.keepalive_time_ms"]
    async with pair.draft(tiny_draft) as server, raw_stream(server) as call:
        await call.read()
        large = request(extra={"cache_salt": "s" * 5 * 2**20})
        assert (await ask(call, **first_order(1, large, depth=1))).token_ids


async def test_a_wrong_token_release_or_tokenizer_is_refused_by_name(tiny_target, tiny_draft):
    async with pair.draft(tiny_draft) as server, pair.target(tiny_target, link_token="wrong") as worker:
        worker.connect_draft(f"127.0.0.1:{server.port}")
        await pair.until(lambda: worker.snapshot().link.state == "refused")
        assert "token is wrong" in worker.snapshot().link.detail
        assert (await run(worker, request(depth=4))).num_drafted == 0
        for change, message in [({"protocol_version": 99}, "version 99"), ({"release": "7.0"}, "specdec 7.0")]:
            async with raw_stream(server, **change) as call:
                with pytest.raises(grpc.aio.AioRpcError, match=message):
                    await call.read()
        async with raw_stream(server, tokenizer_fingerprint="another") as call:
            assert (await call.read()).HasField("tokenizer_request")
            await call.write(wire.TargetMessage(tokenizer=wire.Tokenizer(json="{")))
            with pytest.raises(grpc.aio.AioRpcError, match="tokenizer is unusable"):
                await call.read()


def self_signed(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "draft.test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("draft.test")]), critical=False)
    pem = serialization.Encoding.PEM
    folder.mkdir()
    (folder / "cert").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return transport.LinkTls(cert_file=str(folder / "cert"), key_file=str(folder / "key"), server_name="draft.test")


async def test_tls_links_only_to_a_trusted_draft(tiny_target, tiny_draft, tmp_path):
    trusted, stranger = self_signed(tmp_path / "trusted"), self_signed(tmp_path / "stranger")
    async with pair.target(tiny_target, link_tls=trusted) as worker:
        for tls in (stranger, None):
            async with pair.draft(tiny_draft, tls=tls) as server:
                worker.connect_draft(f"127.0.0.1:{server.port}")
                await pair.until(lambda: worker.snapshot().link.detail)
                assert worker.snapshot().link.state == "connecting" and not server.snapshot().num_links
        async with pair.draft(tiny_draft, tls=trusted) as server:
            await pair.link(worker, server.port)
            assert (await assert_exact(worker, request(depth=4))).num_accepted


@pytest.mark.parametrize("padded_role", ["target", "draft"])
async def test_a_padded_vocabulary_works_on_either_side(tiny_target, tmp_path, padded_role):
    model = tiny.build()
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 128, mean_resizing=False)
    assert torch.count_nonzero(model.lm_head.weight[-1])
    padded = tiny.save(model, tmp_path)
    async with pair.linked(*((padded, tiny_target) if padded_role == "target" else (tiny_target, padded))) as (
        worker,
        _,
    ):
        bias = {worker.info.vocab_size - 1: 1.0}
        asked = request(max_tokens=80, depth=4, temperature=1.5, repetition_penalty=1.1, logit_bias=bias)
        result = await assert_exact(worker, asked)
    assert (max(result.token_ids) >= tiny.VOCAB_SIZE) == (padded_role == "target")
    assert result.num_accepted and all(record.num_drafted for record in result.rounds[:-1])


async def test_depth_is_clamped_to_a_shorter_draft_context(tiny_target):
    always_right = pair.settings(tiny_target, context_length=64, quantization="none")
    async with pair.linked(pair.settings(tiny_target, context_length=96), always_right) as (worker, _):
        for length, first_depth in [(56, 8), (60, 4), (63, 1), (65, 0)]:
            result = await assert_exact(worker, request(range(3, 3 + length), 96 - length, 8))
            assert len(result.token_ids) == 96 - length
            assert [record.num_drafted for record in result.rounds][:2] == [first_depth, 0]


async def test_a_draft_short_of_kv_serves_whom_it_can(tiny_target, tiny_draft):
    cramped = pair.settings(tiny_draft, kv_budget_mb=0.0625, kv_dtype="float32")  # 128 tokens
    async with pair.linked(tiny_target, cramped) as (worker, server):
        asked = [request(f"prompt {index}", 150, 3) for index in range(4)]
        results = await asyncio.gather(*(assert_exact(worker, each) for each in asked))
        assert any(result.num_accepted for result in results)
        assert not any(record.num_drafted for result in results for record in result.rounds[-5:])
        await pair.until_empty(worker, server)


async def test_a_failing_draft_forward_is_answered_at_once(tiny_target, tiny_draft):
    timings = []
    async with pair.linked(tiny_target, tiny_draft, on_measurement=lambda m: timings.extend(m.timings)) as (
        worker,
        server,
    ):
        calls = []
        watch_forwards(server, lambda feeds: (calls.append(feeds), 1 / (len(calls) != 5)))
        result = await assert_exact(worker, request(max_tokens=80, depth=2))
    assert not any(timing.is_late for timing in timings)
    assert any(record.num_drafted for record in result.rounds[-5:])


async def test_a_sliding_window_is_exact_on_both_sides_of_its_edge(tmp_path):
    model = tiny.build("mistral", sliding_window=16)
    target, poor = tiny.save(model, tmp_path / "target"), tiny.save(tiny.disturbed(model, 0.02), tmp_path / "draft")
    async with pair.linked(target, poor) as (worker, _):
        asked = request("abc", 100, 4)
        result = await run(worker, asked)
    assert result.token_ids == tiny.reference_greedy(target, asked.prompt_ids, 100)
    assert 0 < result.num_accepted < result.num_drafted

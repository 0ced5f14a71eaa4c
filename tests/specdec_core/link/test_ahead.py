"""A real draft that runs ahead of a real target."""

import asyncio
import itertools
import json
import random
import threading
import time

import pytest
from llguidance import LLMatcher

from benchmarks.relay import Relay
from specdec_core.link import client, transport
from specdec_core.settings import SpeculationSettings
from tests import families, pair, tiny
from tests.pair import again, request, run, run_all
from tests.specdec_core.link.by_hand import watch_forwards

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 12}
KINDS = {
    "greedy": {},
    "seeded": {"temperature": 0.8, "top_p": 0.95, "seed": 7},
    "penalised": {"temperature": 0.5, "seed": 3, "presence_penalty": 0.4, "repetition_penalty": 1.2},
    "constrained": {
        "grammar": LLMatcher.grammar_from_json_schema(json.dumps(SCHEMA)),
        "stop_token_ids": frozenset({tiny.EOS}),
    },
}


def ahead(asked, **changes):
    return again(asked, **{"ahead": "on"} | changes)


class Pace:
    """Stands for a slow target: after each forward, it lets the draft finish what it was doing."""

    def __init__(self):
        self.server = self.worker = None
        self.timings = []

    def __call__(self, measurement):
        self.timings += measurement.timings
        end_s = time.monotonic() + 60
        while self.server and self.server._thread.submit(lambda: bool(self.server._batcher._tasks)).result():
            assert time.monotonic() < end_s, "the draft never stops"

    @property
    def hit_rate(self):
        return sum(each.num_hits for each in self.timings) / sum(each.num_ahead for each in self.timings)


async def test_each_kind_of_request_gets_hits_and_the_same_text_alone_and_in_a_batch(tiny_target, tiny_draft):
    pace = Pace()
    draft = pair.settings(tiny_draft, quantization="none")
    async with pair.linked(tiny_target, draft, on_measurement=pace) as (worker, pace.server):
        asked = [request(f"A {kind} story", 40, **options) for kind, options in KINDS.items()]
        plain = [result.token_ids for result in await run_all(worker, asked)]
        for batch in [*([index] for index in range(len(asked))), range(len(asked))]:
            pace.timings.clear()
            results = await run_all(worker, [ahead(asked[index], depth=1) for index in batch])
            assert [result.token_ids for result in results] == [plain[index] for index in batch]
            assert pace.hit_rate > 0.2 and all(result.num_accepted for result in results)
        await pair.until_empty(worker, pace.server)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
async def test_a_branch_guesses_what_a_draft_that_takes_turns_would(family, tmp_path):
    """Forks, commits and reused KV must leave each node as it would be if computed afresh."""
    model = families.build(family)
    target, draft = tiny.save(model, tmp_path / "target"), tiny.save(tiny.disturbed(model), tmp_path / "draft")
    pace = Pace()
    async with pair.linked(target, pair.settings(draft, quantization="none"), on_measurement=pace) as (worker, server):
        pace.server = server
        asked = request(max_tokens=48, depth=2, temperature=0.7, seed=1)
        turns, pushed = await run(worker, again(asked, ahead="off")), await run(worker, ahead(asked))
    assert [update.token_ids for update in pushed.updates] == [update.token_ids for update in turns.updates]
    assert 0 < pushed.num_accepted < pushed.num_drafted


async def test_over_a_link_slower_than_a_round_the_target_goes_on_and_still_takes_guesses(tiny_target):
    pace, gate = Pace(), threading.Event()
    draft = pair.settings(tiny_target, quantization="none")
    async with pair.linked(tiny_target, draft, on_measurement=pace) as (worker, server):
        pace.server = server
        slow = SpeculationSettings(added_link_delay_ms=10_000)
        asked = request(max_tokens=60, depth=None)
        seen = []
        async for update in worker.generate(ahead(asked)):
            seen.append(update)
            if update.round and update.round.num_accepted and not gate.is_set():
                gate.set()
                await worker.call(lambda engine: engine.configure(slow))
        assert gate.is_set() and not any(timing.is_late for timing in pace.timings)
        assert pair.Result(seen).token_ids == (await run(worker, again(asked, depth=0))).token_ids


async def test_a_draft_short_of_kv_runs_ahead_as_far_as_it_can(tiny_target, tiny_draft):
    cramped = pair.settings(tiny_draft, kv_budget_mb=0.0625, kv_dtype="float32")  # 128 tokens
    timings = []
    async with pair.linked(tiny_target, cramped, on_measurement=lambda m: timings.extend(m.timings)) as (
        worker,
        server,
    ):
        asked = [request(f"prompt {index}", 140) for index in range(2)]
        results = await run_all(worker, [ahead(each, depth=3) for each in asked])
        assert [each.token_ids for each in results] == [each.token_ids for each in await run_all(worker, asked)]
        assert all(result.num_accepted for result in results) and not any(timing.is_late for timing in timings)
        await pair.until_empty(worker, server)


async def test_pushes_that_are_lost_or_wrong_cost_no_more_than_a_miss(tiny_target, tiny_draft):
    rng = random.Random(0)
    async with pair.linked(tiny_target, tiny_draft) as (worker, _):
        remote, faults = worker._remote, []
        note = remote._note

        def spoil(reply):
            for growth in getattr(reply.message, "growths", ()):
                for node in growth.nodes:
                    faults.append(fault := rng.randrange(8))
                    if fault == 0:
                        node.token_ids[0] = rng.choice([tiny.VOCAB_SIZE, 2**32 - 1, 5])
                    elif fault == 1:
                        node.confidences[0] = rng.choice([float("nan"), -1, 7])
                    elif fault == 2:
                        node.ClearField(rng.choice(["token_ids", "confidences", "path"]))
                    elif fault == 3:
                        growth.base_length = rng.randrange(200)
            note(reply)

        remote._note = spoil
        asked = request(max_tokens=80, temperature=0.7, seed=2)
        result = await run(worker, ahead(asked, depth=2))
        assert result.token_ids == (await run(worker, asked)).token_ids
        assert set(faults) == set(range(8)) and result.rounds[-10:] and any(r.num_drafted for r in result.rounds[-10:])


async def test_a_target_gathers_its_commits_while_the_draft_is_stuck(tiny_target, tiny_draft, monkeypatch):
    thaw, rounds = threading.Event(), []
    async with pair.linked(tiny_target, tiny_draft) as (worker, server):
        connection = worker._link.connection
        send = connection.send
        monkeypatch.setattr(connection, "send", lambda sent: (rounds.append(sent.HasField("round")), send(sent)))
        watch_forwards(server, lambda feeds: thaw.wait(60))
        asked = request(max_tokens=4 * transport.MAX_BACKLOG)
        try:
            result = await run(worker, ahead(asked, depth=None))
            async with asyncio.timeout(60):
                while worker.snapshot().link.state != "late":  # a target at rest does not look
                    await run(worker, request(max_tokens=2))
        finally:
            thaw.set()
        assert result.token_ids == (await run(worker, asked)).token_ids
        assert 2 < sum(rounds) <= transport.MAX_BACKLOG + 4
        await pair.until(lambda: worker.snapshot().link.state == "up")
        await pair.until_empty(worker, server)


async def test_the_text_never_changes_wherever_the_link_is_delayed_cut_or_restored(
    tiny_target, tiny_draft, monkeypatch
):
    monkeypatch.setattr(client, "MIN_RETRY_S", 0.001)
    rng, timings = random.Random(), []

    def disturb(measurement):
        """After any forward, of a prompt too. A cut falls on any byte in either direction, also in a handshake."""
        timings.extend(measurement.timings)
        if not relay:
            return
        fault = rng.random()
        if fault < 0.15:
            relay.round_trip_s = rng.choice([0, 0, 0.001, 0.004, 0.015])
        elif fault < 0.22:
            relay.num_bytes_left = rng.randrange(rng.choice([30, 600, 5000]))
        elif fault < 0.7:
            end_s = time.monotonic() + 60
            while not worker._link.connection and time.monotonic() < end_s:
                time.sleep(0.001)

    relay = None
    async with (
        pair.draft(tiny_draft) as server,
        pair.target(tiny_target, on_measurement=disturb) as worker,
        Relay(server.port).serving() as network,
    ):
        await pair.link(worker, network.port)
        connections, num_accepted = set(), 0
        for seed in range(12):
            rng.seed(seed)
            asked = [
                request(rng.choices(range(3, 200), k=rng.randrange(1, 70)), rng.randrange(1, 50), **KINDS[kind])
                for kind in rng.choices(list(KINDS), k=rng.randrange(1, 5))
            ]
            ways = rng.choices(list(itertools.product(["on", "on", "auto", "off"], [None, 1, 4])), k=len(asked))
            relay = None
            plain = await run_all(worker, asked)
            relay = network
            drafted = await run_all(
                worker, [again(each, ahead=mode, depth=depth) for each, (mode, depth) in zip(asked, ways, strict=True)]
            )
            assert [each.token_ids for each in drafted] == [each.token_ids for each in plain], f"seed {seed}"
            connections.add(worker._link.connection)
            num_accepted += sum(each.num_accepted for each in drafted)
        assert len(connections) > 3 and num_accepted and any(timing.num_hits for timing in timings)
        await pair.until_empty(worker, server)

"""Budgets, bad requests, failures and readers that go away."""

import asyncio
import math
import threading

import pytest

from specdec_core.errors import ContextOverflow, InvalidRequest, ModelError, Overloaded, Unavailable
from specdec_core.settings import BatchSettings, SpeculationSettings
from tests import pair, tiny
from tests.pair import again, request, run, run_all

MB_PER_TOKEN = 2 * 2 * 2 * 16 * 4 / 2**20  # keys and values, layers, heads, head size, float32


def with_room_for(model, num_tokens):
    return pair.settings(model, kv_budget_mb=num_tokens * MB_PER_TOKEN)


async def watch_forwards(worker, before):
    """Call `before(feeds)` ahead of each forward of the target."""

    def patch(engine):
        forward = engine.runner.forward

        def watched(feeds, **options):
            before(feeds)
            return forward(feeds, **options)

        engine.runner.forward = watched

    await worker.call(patch)


async def test_preempted_sequences_are_recomputed_exactly(tiny_target, tiny_draft):
    async with pair.linked(with_room_for(tiny_target, 256), tiny_draft) as (worker, server):
        asked = [
            request(f"prompt {seed}", 100, seed % 5, temperature=1.0, seed=seed, frequency_penalty=0.5)
            for seed in range(8)
        ]
        alone = [await run(worker, again(each, depth=0)) for each in asked]
        assert worker.snapshot().num_preemptions == 0
        together = await run_all(worker, asked)
        assert worker.snapshot().num_preemptions > 0
        assert [result.token_ids for result in together] == [result.token_ids for result in alone]
        await pair.until_empty(worker, server)


async def test_a_sequence_too_large_for_the_budget_ends_and_others_go_on(tiny_target):
    async with pair.target(with_room_for(tiny_target, 128)) as worker:
        asked = [request("x" * 200), request("a", 500), request("a", 500, 4, ("ngram",)), request("b", 10)]
        refused, plain, drafted, small = await asyncio.gather(*(run(worker, r) for r in asked), return_exceptions=True)
        assert isinstance(refused, ContextOverflow) and refused.limit == worker.max_length == 128
        assert (len(plain.token_ids), plain.finish_reason) == (128, "length")
        assert drafted.token_ids == plain.token_ids
        assert len(small.token_ids) == 10


async def test_prefill_is_chunked_beside_decoding_and_reused_under_one_salt(tiny_target):
    async with pair.target(tiny_target, BatchSettings(prefill_chunk=16)) as worker:
        widths = []
        await watch_forwards(worker, lambda feeds: widths.append([len(feed.token_ids) for feed in feeds]))
        long = request("0123456789" * 20, 4)
        _, first = await run_all(worker, [request("a", 200), long])
        assert max(map(sum, widths)) == 17 and [1, 16] in widths
        second, salted = await run(worker, again(long)), await run(worker, again(long, cache_salt="other"))
        assert [result.updates[0].num_cached_tokens > 150 for result in (first, second, salted)] == [False, True, False]
        assert first.token_ids == second.token_ids == tiny.reference_greedy(tiny_target, long.prompt_ids, 4)


async def test_a_full_queue_refuses_without_waiting_for_the_forward(tiny_target):
    async with pair.target(tiny_target, BatchSettings(max_sequences=2, max_queued=3)) as worker:
        gate, sizes = threading.Event(), []
        await watch_forwards(worker, lambda feeds: (sizes.append(len(feeds)), gate.wait(60)))
        accepted = [asyncio.create_task(run(worker, request())) for _ in range(5)]
        await pair.until(lambda: sizes and worker.snapshot().stalled_s > 0)
        with pytest.raises(Overloaded):
            await run(worker, request())
        gate.set()
        assert [len(result.token_ids) for result in await asyncio.gather(*accepted)] == [24] * 5
        assert max(sizes) == 2
        await pair.until(lambda: worker.snapshot().stalled_s == 0)


async def test_bad_requests_name_their_field_and_disturb_no_other(tiny_target):
    async with pair.target(tiny_target) as worker:
        good = request(max_tokens=200)
        running = asyncio.create_task(run(worker, good))
        await asyncio.sleep(0)
        for field, bad in [
            ("sequence_id", good),
            ("prompt", request([])),
            ("prompt", request([tiny.VOCAB_SIZE])),
            ("prompt", request([3] * 1024)),
            ("max_tokens", request([3] * 1000, 25)),
            ("depth", request(depth=-1)),
            ("temperature", request(temperature=math.nan)),
            ("seed", request(seed=-1)),
            ("repetition_penalty", request(repetition_penalty=0)),
            ("logit_bias", request(logit_bias={-1: 1.0})),
            ("logit_bias", request(logit_bias={3: math.inf})),
            ("response_format", request(grammar="start: (")),
            ("response_format", request(grammar='start: "a"', extra={"output_ids": pair.encode("b")})),
        ]:
            with pytest.raises(InvalidRequest) as caught:
                await run(worker, bad)
            assert caught.value.field == field
        assert (await running).token_ids == tiny.reference_greedy(tiny_target, good.prompt_ids, 200)


@pytest.mark.parametrize("is_transient", [True, False])
async def test_a_failing_forward_loses_only_the_sequence_that_causes_it(tiny_target, is_transient):
    async with pair.target(tiny_target) as worker:
        asked = [request(prompt, 30, 2, ("ngram",)) for prompt in ("one", "two", "three")]
        expected = [result.token_ids for result in await run_all(worker, map(again, asked))]
        culprit_feeds = []

        def fail(feeds):
            mine = [feed for feed in feeds if feed.sequence_id == asked[1].sequence_id]
            culprit_feeds.extend(mine)
            if mine and (len(culprit_feeds) == 5 if is_transient else len(culprit_feeds) >= 5):
                raise RuntimeError("out of memory")

        await watch_forwards(worker, fail)
        first, culprit, last = await asyncio.gather(*(run(worker, each) for each in asked), return_exceptions=True)
        assert [first.token_ids, last.token_ids] == expected[::2]
        assert culprit.token_ids == expected[1] if is_transient else isinstance(culprit, Unavailable)
        await pair.until_empty(worker)


async def test_a_sequence_that_the_runner_cannot_open_fails_alone(tiny_target):
    async with pair.target(tiny_target) as worker:
        asked = [request(), request([3.5] * 200), request()]
        first, broken, last = await asyncio.gather(*(run(worker, each) for each in asked), return_exceptions=True)
        assert isinstance(broken, Unavailable)
        assert first.token_ids == last.token_ids and len(last.token_ids) == 24
        await pair.until_empty(worker)


async def test_a_failing_drafter_costs_only_its_guesses(tiny_target):
    async with pair.target(tiny_target) as worker:
        asked = request("ab" * 8, 30, 3, ("ngram",), logit_bias={pair.encode("a")[0]: 100.0})
        expected = await run(worker, again(asked))
        await worker.call(lambda engine: setattr(engine.drafting.drafters["ngram"], "draft", lambda *_: 1 / 0))
        result = await run(worker, asked)
        assert result.token_ids == expected.token_ids
        assert result.num_drafted == 0 < expected.num_drafted


@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
async def test_a_disconnect_frees_both_models(tiny_target, tiny_draft, phase):
    async with pair.linked(tiny_target, tiny_draft, batch=BatchSettings(max_sequences=1, prefill_chunk=8)) as replicas:
        worker, server = replicas
        permits = threading.Semaphore({"queued": 1, "prefill": 2, "decode": 15}[phase])
        await watch_forwards(worker, lambda _: permits.acquire(timeout=60))
        readers = [asyncio.create_task(run(worker, request("x" * 80, 900, 4))) for _ in range(1 + (phase == "queued"))]
        await pair.until(lambda: server.snapshot().kv.num_live_pages and worker.snapshot().num_forwards)
        if phase == "decode":
            await pair.until(lambda: worker.snapshot().num_forwards == 15)
        for reader in reversed(readers):
            reader.cancel()
        await asyncio.wait(readers)
        permits.release(1000)
        await pair.until_empty(worker, server)
        assert worker.snapshot().num_queued == server.snapshot().num_sequences == 0
        assert worker.snapshot().num_forwards <= 17


async def test_stopping_fails_requests_rather_than_shortening_them(tiny_target):
    async with pair.target(tiny_target) as worker:
        permits = threading.Semaphore(2)
        await watch_forwards(worker, lambda _: permits.acquire(timeout=60))
        reader = asyncio.create_task(run(worker, request(max_tokens=900)))
        await pair.until(lambda: worker.snapshot().num_forwards == 2)
        stopping = asyncio.create_task(worker.stop())
        await asyncio.sleep(0)
        permits.release(1000)
        await stopping
        for pending in (reader, run(worker, request()), worker.call(lambda engine: None)):
            with pytest.raises(Unavailable):
                await pending
        assert not worker.snapshot().is_alive


async def test_a_model_that_cannot_load_raises_from_start(tmp_path):
    with pytest.raises(ModelError):
        async with pair.target(str(tmp_path)):
            pass


async def test_a_model_that_fails_the_self_test_decodes_plain(tiny_target, tiny_draft, monkeypatch):
    monkeypatch.setattr("specdec_core.engine.worker.self_test", lambda runner: "its rollback is wrong")
    async with pair.linked(tiny_target, tiny_draft) as (worker, _):
        assert (await run(worker, request(depth=4, drafters=None))).num_drafted == 0
        assert worker.drafters == () and "its rollback is wrong" in worker.info.notes[-1]


async def test_asking_for_a_missing_mtp_head_warns_once(tiny_target, caplog):
    async with pair.target(tiny_target, speculation=SpeculationSettings(drafters=("mtp", "ngram"))) as worker:
        results = await run_all(worker, [request(depth=2, drafters=("mtp",)) for _ in range(2)])
    assert [len(result.token_ids) for result in results] == [24, 24]
    assert caplog.text.count("MTP head") == 1


async def test_settings_change_between_rounds(tiny_target, tiny_draft):
    async with pair.linked(tiny_target, tiny_draft) as (worker, _):
        for changed, depth in [({"fixed_depth": 2}, 2), ({"fixed_depth": 6}, 6), ({"drafters": ()}, 0)]:
            speculation = SpeculationSettings(policy="fixed", **changed)
            await worker.call(lambda engine, speculation=speculation: engine.configure(speculation))
            result = await run(worker, request(depth=None, drafters=None))
            assert max(record.num_drafted for record in result.rounds) == depth

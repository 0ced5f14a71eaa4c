"""A real draft server, with no target."""

import asyncio

import grpc
import pytest

from specdec_core.draft_server import batcher
from specdec_core.draft_server.server import DraftServer
from specdec_core.errors import ConfigError, ModelError
from tests import pair, tiny
from tests.pair import again, request
from tests.specdec_core.link.by_hand import ask, first_order, raw_stream, watch_forwards


async def test_one_draft_batches_across_targets_and_frees_a_target_that_leaves(tiny_draft):
    as_stored = pair.settings(tiny_draft, quantization="none")
    async with pair.draft(as_stored) as server, raw_stream(server) as one, raw_stream(server) as two:
        await one.read(), await two.read()
        sizes = []
        watch_forwards(server, lambda feeds: sizes.append(len(feeds)))
        asked = [request("first"), request("second")]
        guesses = await asyncio.gather(
            ask(one, **first_order(1, asked[0], depth=300)), ask(two, **first_order(1, asked[1], depth=300))
        )
        assert 2 in sizes
        for each, guess in zip(asked, guesses, strict=True):
            assert guess.token_ids[:20] == tiny.reference_greedy(tiny_draft, each.prompt_ids, 20)
        one.cancel()
        await pair.until(lambda: (server.snapshot().num_links, server.snapshot().kv.num_sequences) == (1, 1))
        await two.done_writing()
        await pair.until_empty(server)


async def test_the_draft_stops_on_confidence_and_caches_prefixes_by_salt(tiny_draft):
    async with pair.draft(tiny_draft) as server, raw_stream(server) as call:
        await call.read()
        widths = []
        watch_forwards(server, lambda feeds: widths.append(len(feeds[0].token_ids)))
        asked = request("0123456789" * 10)
        whole = await ask(call, **first_order(1, asked, depth=6))
        first, second, third = whole.confidences[:3]
        cut = await ask(call, **first_order(2, asked, depth=6, min_confidence=first * second * third**0.5))
        assert cut.token_ids == whole.token_ids[:3]
        await ask(call, **first_order(3, again(asked, cache_salt="other"), depth=1))
        assert widths == [100, 4, 100]


@pytest.mark.parametrize(
    "order",
    [
        {"handle": 9, "new_ids": [3], "depth": 1},
        first_order(1, request(), depth=1, base_length=4),
        first_order(1, request(temperature=float("nan")), depth=1),
    ],
)
async def test_a_broken_order_ends_only_its_own_stream(tiny_draft, order):
    async with pair.draft(tiny_draft) as server, raw_stream(server) as broken, raw_stream(server) as sound:
        await broken.read(), await sound.read()
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await ask(broken, **order)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert len((await ask(sound, **first_order(1, request(), depth=2))).token_ids) == 2


async def test_a_missing_token_or_model_and_a_taken_port_are_clear_errors(tiny_draft, tmp_path):
    with pytest.raises(ModelError):
        async with pair.draft(str(tmp_path)):
            pass
    with pytest.raises(ConfigError, match="SPECDEC_LINK_TOKEN"):
        DraftServer(pair.settings(tiny_draft), token="")
    async with pair.draft(tiny_draft) as server:
        with pytest.raises(ConfigError, match="taken"):
            async with pair.draft(tiny_draft, port=server.port):
                pass


async def test_an_idle_sequence_gives_up_its_kv_and_gets_it_back(tiny_draft, monkeypatch):
    monkeypatch.setattr(batcher, "EVICTABLE_AFTER_S", 0)
    cramped = pair.settings(tiny_draft, kv_budget_mb=0.0625, kv_dtype="float32")  # 128 tokens
    async with pair.draft(cramped) as server, raw_stream(server) as call:
        await call.read()
        first = await ask(call, **first_order(1, request("a" * 100), depth=4))
        assert len((await ask(call, **first_order(2, request("b" * 100), depth=4))).token_ids) == 4
        later = await ask(call, handle=1, base_length=100, new_ids=first.token_ids[:1], depth=3)
        assert later.token_ids == first.token_ids[1:]

"""What travels between a target and its gateways."""

import asyncio
import contextlib
import dataclasses

import pytest

from deployments.service.feed.channel import Channel
from deployments.service.feed.gateway_end import MAX_BACKLOG
from deployments.service.feed.messages import UpdateBatch
from deployments.service.feed.target_end import Feeds
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import InvalidRequest
from specdec_core.request import SamplingOptions
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from tests.deployments.service.scripted import ScriptedTarget, request, tokens_of, until


@pytest.fixture
def rounds_sent(monkeypatch):
    """How many events each message held, if it held any."""
    sizes, send = [], Channel.send

    def count(channel, message):
        if isinstance(message, UpdateBatch) and message.events:
            sizes.append(len(message.events))
        send(channel, message)

    monkeypatch.setattr(Channel, "send", count)
    return sizes


async def test_a_round_is_one_message_to_each_gateway(site, rounds_sent):
    first, second, target = await site.gateway(), await site.gateway(), await site.target(is_paused=True)
    streams = asyncio.gather(*(tokens_of(fleet, request(3)) for fleet in [first] * 40 + [second] * 24))
    await until(lambda: target.num_open == 64)
    for number in (1, 2, 3):
        target.step()
        await until(lambda: sum(rounds_sent) == 64 * number)  # noqa: B023
    assert await streams == [[0, 1, 2]] * 64
    assert sorted(rounds_sent) == [24] * 3 + [40] * 3


async def test_a_real_engine_gives_the_same_through_a_feed_and_at_most_a_message_a_forward(
    site, tiny_target, rounds_sent
):
    worker = TargetWorker(ModelSettings(model=tiny_target), BatchSettings(), SpeculationSettings())
    await worker.start()
    feeds = Feeds("real", worker.generate, lambda: None, prefix_cache_tokens=0, silent_after_s=60)
    try:
        fleet = await site.gateway()
        feeds.join(site.gateways[fleet])
        sequences = [
            request(20, [5, 6, seed], sampling=SamplingOptions(temperature=1, seed=seed)) for seed in range(16)
        ]
        through_feed = await asyncio.gather(*(tokens_of(fleet, sequence) for sequence in sequences))
        assert len(rounds_sent) <= worker.snapshot().num_forwards
        assert through_feed == await asyncio.gather(*(tokens_of(worker, sequence) for sequence in sequences))
        with pytest.raises(InvalidRequest, match="prompt"):
            await tokens_of(fleet, request(prompt_ids=[10**6]))
    finally:
        await feeds.drain()
        await worker.stop()


async def test_a_reader_that_stops_is_paused_at_the_target_and_holds_up_nobody(site):
    fleet, target = await site.gateway(), await site.target()
    num_tokens = MAX_BACKLOG + 100
    async with contextlib.aclosing(fleet.generate(request(num_tokens))) as slow:
        updates = [await anext(slow)]
        assert await tokens_of(fleet, request(5)) == [0, 1, 2, 3, 4]
        await until(lambda: target.num_open == 0)
        updates += [update async for update in slow]
    assert len(target.requests[-1].output_ids) == 1 + MAX_BACKLOG
    assert [update.token_ids[0] for update in updates] == list(range(num_tokens))


async def test_a_reader_that_leaves_and_a_gateway_that_dies_free_their_sequences(site):
    fleet, target = await site.gateway(), await site.target(is_paused=True)
    leaving, staying = (asyncio.create_task(tokens_of(fleet, request())) for _ in range(2))
    await until(lambda: target.num_open == 2)
    leaving.cancel()
    await until(lambda: target.num_open == 1)
    await fleet.close()
    await until(lambda: target.num_open == target.feeds.num_sequences == 0)
    staying.cancel()


async def test_a_draining_target_finishes_its_sequences_and_is_given_no_more(site):
    fleet, old = await site.gateway(), await site.target(is_paused=True)
    stream = asyncio.create_task(tokens_of(fleet, request(3)))
    await until(lambda: old.num_open)
    draining = asyncio.create_task(old.feeds.drain())
    await until(lambda: not fleet.targets)
    later = asyncio.create_task(tokens_of(fleet, request(2)))
    new = await site.target()
    assert await later == [0, 1]
    assert not draining.done()
    old.resume()
    assert await stream == [0, 1, 2]
    await draining
    assert len(old.requests) == len(new.requests) == 1


async def test_a_peer_without_the_key_is_turned_away(site):
    fleet, stranger = await site.gateway(), ScriptedTarget()
    stranger.feeds.join(dataclasses.replace(site.gateways[fleet], key=b"another"))
    await until(lambda: not stranger.feeds._tasks)
    assert not fleet.targets
    await site.target()
    assert await tokens_of(fleet, request(2)) == [0, 1]

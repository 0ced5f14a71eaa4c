"""What travels between a target and its gateways."""

import asyncio
import contextlib
import dataclasses
import ssl
from typing import ClassVar

import pytest

from deployments.service.feed.channel import Credentials, TlsChannel
from deployments.service.feed.messages import UpdateBatch
from deployments.service.feed.target_end import Feeds
from deployments.service.gateway.backend import PoolBackend
from deployments.settings.config import parse_config
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import InvalidRequest
from specdec_core.request import SamplingOptions
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from tests.deployments.service.scripted import ScriptedTarget, new_pool, request, tokens_of, until


@pytest.fixture
def rounds_sent(monkeypatch):
    """How many events each message held, if it held any."""
    sizes, send = [], TlsChannel.send

    def count(channel, message):
        if isinstance(message, UpdateBatch) and message.events:
            sizes.append(len(message.events))
        send(channel, message)

    monkeypatch.setattr(TlsChannel, "send", count)
    return sizes


async def test_a_round_is_one_message_to_each_gateway(site, rounds_sent):
    first, second, target = await site.gateway(), await site.gateway(), await site.target(is_paused=True)
    streams = asyncio.gather(*(tokens_of(pool, request(3)) for pool in [first] * 40 + [second] * 24))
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
        pool = await site.gateway()
        feeds.join(site.gateways[pool])
        sequences = [
            request(20, [5, 6, seed], sampling=SamplingOptions(temperature=1, seed=seed)) for seed in range(16)
        ]
        through_feed = await asyncio.gather(*(tokens_of(pool, sequence) for sequence in sequences))
        assert len(rounds_sent) <= worker.snapshot().num_forwards
        assert through_feed == await asyncio.gather(*(tokens_of(worker, sequence) for sequence in sequences))
        with pytest.raises(InvalidRequest, match="prompt"):
            await tokens_of(pool, request(prompt_ids=[10**6]))
    finally:
        await feeds.drain()
        await worker.stop()


async def test_a_reader_that_leaves_and_a_gateway_that_dies_free_their_sequences(site):
    pool, target = await site.gateway(), await site.target(is_paused=True)
    leaving, staying = (asyncio.create_task(tokens_of(pool, request())) for _ in range(2))
    await until(lambda: target.num_open == 2)
    leaving.cancel()
    await until(lambda: target.num_open == 1)
    await pool.close()
    await until(lambda: target.num_open == target.feeds.num_sequences == 0)
    staying.cancel()


async def test_a_draining_target_finishes_its_sequences_and_is_given_no_more(site):
    pool, old = await site.gateway(), await site.target(is_paused=True)
    stream = asyncio.create_task(tokens_of(pool, request(3)))
    await until(lambda: old.num_open)
    draining = asyncio.create_task(old.feeds.drain())
    await until(lambda: not pool.targets)
    later = asyncio.create_task(tokens_of(pool, request(2)))
    new = await site.target()
    assert await later == [0, 1]
    assert not draining.done()
    old.resume()
    assert await stream == [0, 1, 2]
    await draining
    assert len(old.requests) == len(new.requests) == 1


class Payload:
    """Notes that it was unpickled."""

    unpickled: ClassVar = []

    def __reduce__(self):
        return note_unpickled, ()


def note_unpickled():
    Payload.unpickled.append(True)


@pytest.mark.parametrize("credentials", ["no TLS", "none", "others"])
async def test_a_gateway_unpickles_nothing_from_a_peer_without_its_key(site, credentials):
    pool = await site.gateway()
    address = site.gateways[pool]
    context = ssl.create_default_context()
    if credentials == "others":
        context = Credentials.generate().context(is_server=False)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    stream = await asyncio.open_connection(address.host, address.port, ssl=None if credentials == "no TLS" else context)
    with contextlib.closing(channel := TlsChannel(*stream)), pytest.raises((OSError, EOFError)):
        channel.send(Payload())
        await channel.receive()
    assert not (Payload.unpickled or pool.joined)
    await site.target()
    assert await tokens_of(pool, request(2)) == [0, 1]


async def test_a_target_joins_no_gateway_that_lacks_the_key(site):
    pool, target = await site.gateway(), ScriptedTarget()
    target.feeds.join(dataclasses.replace(site.gateways[pool], credentials=Credentials.generate()))
    await until(lambda: not target.feeds._tasks)
    assert not pool.joined


async def test_nothing_of_a_request_is_in_the_clear_on_the_way(site):
    pool, target, seen = await site.gateway(), ScriptedTarget(), bytearray()
    address = site.gateways[pool]

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                seen.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(address.host, address.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as tap:
        target.feeds.join(dataclasses.replace(address, port=tap.sockets[0].getsockname()[1]))
        assert await tokens_of(pool, request(2, cache_salt="a-secret")) == [0, 1]
        await target.feeds.drain()
    assert seen and b"a-secret" not in seen and b"SequenceUpdate" not in seen


async def test_the_advertised_context_is_one_that_fits_every_target(tiny_target):
    config = parse_config({"target": {"model": tiny_target}})
    backend, targets = PoolBackend(config, coordinator=None), [ScriptedTarget(), ScriptedTarget()]
    service = backend.create_service(config)
    assert service.model.context_length == 1024
    for target, max_length in zip(targets, (256, 512), strict=True):
        target.feeds.max_length = max_length
        target.feeds.serve(backend.pool.open_local_feed())
    await until(lambda: len(backend.pool.targets) == 2)
    assert service.model.context_length == 256
    await backend.pool.close()


async def test_a_feed_within_one_process_needs_no_socket():
    pool, target = new_pool(), ScriptedTarget()
    target.feeds.serve(pool.open_local_feed())
    assert await tokens_of(pool, request(3)) == [0, 1, 2]
    await target.feeds.drain()
    await pool.close()
    assert not pool.joined

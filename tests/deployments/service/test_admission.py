"""Which sequences are taken, and where they go."""

import asyncio

import pytest

from specdec_core.errors import Overloaded
from tests.deployments.service.scripted import calling, request, tokens_of, until

SMALL = {"max_sequences": 2, "max_queued": 2}
SYSTEM_PROMPT = list(range(320))


def start(pool, count, **fields):
    return [asyncio.create_task(tokens_of(pool, request(2, **fields))) for _ in range(count)]


def cancel(*groups):
    for streams in groups:
        for stream in streams:
            stream.cancel()


def callers_on(target):
    """The salts of the sequences that it runs, which these tests use as names."""
    running = {sequence_id for feed in target.feeds.open_feeds for sequence_id in feed.sequences}
    return "".join(sorted(each.cache_salt for each in target.requests if each.sequence_id in running))


async def test_exactly_the_capacity_is_admitted_and_the_rest_refused_before_any_round(site):
    pool, targets = await site.gateway(**SMALL), [await site.target(is_paused=True) for _ in range(2)]
    streams = start(pool, 80)
    await until(lambda: sum(not stream.done() for stream in streams) == 8)
    await until(lambda: [(target.num_open, target.feeds.num_waiting) for target in targets] == [(2, 2)] * 2)
    with pytest.raises(Overloaded, match="limit of 2"), pool.admit():
        pass
    for target in targets:
        target.resume()
    ends = await asyncio.gather(*streams, return_exceptions=True)
    assert (ends.count([0, 1]), sum(isinstance(end, Overloaded) for end in ends)) == (8, 72)
    await until(lambda: not any(target.load for target in pool.targets))
    assert [[target.feeds.take_peak_demand() for _ in range(2)] for target in targets] == [[4, 0]] * 2


async def test_a_request_with_more_choices_than_places_is_admitted_whole(site):
    pool, _ = await site.gateway(**SMALL), await site.target()
    many, (late,) = start(pool, 20, request_id="many"), start(pool, 1)
    with pytest.raises(Overloaded):
        await late
    assert await asyncio.gather(*many) == [[0, 1]] * 20


async def test_gateways_divide_the_queue_and_none_is_starved_of_slots(site):
    target = await site.target(is_paused=True)
    first, second = [await site.gateway(max_sequences=4, max_queued=6) for _ in range(2)]
    await until(lambda: all(pool.targets[0].latest.num_gateways == 2 for pool in (first, second)))
    streams = start(first, 20, cache_salt="a")
    await until(lambda: second.targets[0].load == 4)
    streams += start(second, 20, cache_salt="b")
    await until(lambda: callers_on(target) == "aaaabb")
    assert sum(not stream.done() for stream in streams) == 4 + 6

    others = [await site.target(is_paused=True) for _ in range(2)]
    await until(lambda: sorted(each.num_open for each in (target, *others)) in ([2, 4, 4], [3, 3, 4]))
    for each in (target, *others):
        each.resume()
    assert (await asyncio.gather(*streams, return_exceptions=True)).count([0, 1]) == 10


async def test_a_target_that_joins_takes_work_that_was_already_waiting(site):
    pool, slow = await site.gateway(max_sequences=4), await site.target(is_paused=True)
    streams = start(pool, 64)
    await until(lambda: slow.feeds.num_waiting == 60)
    new = await site.target()
    await until(lambda: sum(stream.done() for stream in streams) == 60)
    slow.resume()
    assert await asyncio.gather(*streams) == [[0, 1]] * 64
    assert (len(slow.requests), len(new.requests)) == (4, 60)


async def test_the_wait_at_the_gateway_counts_as_time_in_the_queue(site):
    pool = await site.gateway()
    first = asyncio.ensure_future(anext(updates := pool.generate(request(1))))
    await until(lambda: pool.num_waiting)
    await site.target()
    assert (await first).queue_s > 0
    await updates.aclose()


async def test_a_request_of_many_choices_gives_a_bystander_a_slot_and_loses_no_token(site):
    pool, target = await site.gateway(max_sequences=4), await site.target(is_paused=True)
    many = start(pool, 128, cache_salt="a", request_id="many")
    await until(lambda: target.num_open == 4)
    target.step()
    await until(lambda: all(sequence.has_begun for sequence in pool._queue.running))
    bystander = start(pool, 1, cache_salt="b")
    await until(lambda: callers_on(target) == "aaab")
    target.resume()
    assert await asyncio.gather(*many, *bystander) == [[0, 1]] * 129
    assert sum(each.output_ids == (0,) for each in target.requests) == 1


async def test_callers_share_the_slots_evenly_and_one_that_fills_the_queue_shuts_out_no_other(site):
    pool, target = await site.gateway(max_sequences=4, max_queued=8), await site.target(is_paused=True)
    with calling("a"):
        flood = start(pool, 120, cache_salt="a")
    await until(lambda: target.num_open == 4)
    with calling("b"):
        others = start(pool, 5, cache_salt="b")
    await until(lambda: callers_on(target) == "aabb")
    assert not any(stream.done() for stream in others)
    cancel(flood, others)


async def test_with_one_slot_callers_take_turns(site):
    pool, streams = await site.gateway(max_sequences=1), []
    for caller, count in (("a", 4), ("b", 2), ("c", 1)):
        with calling(caller):
            streams += start(pool, count, cache_salt=caller)
    target = await site.target()
    await asyncio.gather(*streams)
    assert "".join(each.cache_salt for each in target.requests) == "abcabaa"


async def test_separate_requests_of_one_caller_go_in_order_and_are_never_preempted(site):
    pool, target = await site.gateway(max_sequences=2), await site.target()
    await asyncio.gather(*(stream for name in "abcdef" for stream in start(pool, 1, cache_salt=name)))
    assert "".join(each.cache_salt for each in target.requests) == "abcdef"


async def test_requests_that_are_being_tokenised_or_wait_for_a_target_take_places_too(site):
    pool = await site.gateway(**SMALL)
    with pool.admit():
        streams = start(pool, 4)
        with pytest.raises(Overloaded):
            await streams.pop()
    await site.target()
    assert await asyncio.gather(*streams) == [[0, 1]] * 3


async def test_an_admitted_sequence_is_not_refused_when_its_target_dies_and_the_other_is_full(site):
    pool = await site.gateway(**SMALL)
    doomed, survivor = await site.target(is_paused=True), await site.target(is_paused=True)
    streams = start(pool, 8)
    await until(lambda: doomed.num_open == 2)
    doomed.kill()
    await until(lambda: survivor.feeds.num_waiting == 6)
    survivor.resume()
    assert await asyncio.gather(*streams) == [[0, 1]] * 8


async def test_a_conversation_returns_to_its_target_through_any_gateway(site):
    targets = [await site.target() for _ in range(4)]
    first, second = await site.gateway(), await site.gateway()
    for target in targets:
        target.is_paused = True
    conversations = [[number] * 40 for number in range(8)]
    streams = [stream for prompt in conversations for stream in start(first, 1, prompt_ids=prompt)]
    await until(lambda: [target.num_open for target in targets] == [2] * 4)
    for target in targets:
        target.resume()
    await asyncio.gather(*streams)

    for pool in (first, second, await site.gateway()):
        await until(lambda: not any(target.load for target in pool.targets))  # noqa: B023
        for prompt in conversations:
            prompt += [7] * 25
            await tokens_of(pool, request(1, prompt))
    for target in targets:
        assert len({each.prompt_ids[0] for each in target.requests}) == 2
        assert len(target.requests) == 8


async def test_a_prompt_that_all_requests_share_does_not_pile_them_on_one_target(site):
    pool, targets = await site.gateway(), [await site.target(is_paused=True) for _ in range(3)]
    streams = start(pool, 30, prompt_ids=SYSTEM_PROMPT)
    await until(lambda: sum(target.num_open for target in targets) == 30)
    assert [target.num_open for target in targets] == [10] * 3
    cancel(streams)


async def test_a_prefix_under_another_salt_draws_nothing(site):
    pool, targets = await site.gateway(), [await site.target(is_paused=True) for _ in range(2)]
    streams = [stream for salt in "ab" for stream in start(pool, 2, prompt_ids=SYSTEM_PROMPT, cache_salt=salt)]
    await until(lambda: sum(target.num_open for target in targets) == 4)
    assert sorted([each.cache_salt for each in target.requests] for target in targets) == [["a", "a"], ["b", "b"]]
    cancel(streams)

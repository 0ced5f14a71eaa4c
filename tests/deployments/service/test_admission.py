"""Which sequences are taken, and where they go."""

import asyncio

import pytest

from specdec_core.errors import Overloaded
from tests.deployments.service.scripted import request, tokens_of, until

SMALL = {"max_sequences": 2, "max_queued": 2}
SYSTEM_PROMPT = list(range(320))


def start(fleet, count, **fields):
    return [asyncio.create_task(tokens_of(fleet, request(2, **fields))) for _ in range(count)]


@pytest.mark.parametrize("num_gateways", [1, 3])
async def test_exactly_the_capacity_is_admitted_and_the_rest_refused_before_any_round(site, num_gateways):
    targets = [await site.target(is_paused=True) for _ in range(2)]
    fleets = [await site.gateway(**SMALL) for _ in range(num_gateways)]
    streams = [stream for fleet in fleets for stream in start(fleet, 90 // num_gateways)]
    await until(lambda: sum(not stream.done() for stream in streams) == 8)
    await until(lambda: [target.num_open for target in targets] == [4, 4])
    for fleet in fleets:
        await until(lambda: [target.load for target in fleet.targets] == [4, 4])  # noqa: B023
        with pytest.raises(Overloaded), fleet.admit():
            pass
    for target in targets:
        target.resume()
    ends = await asyncio.gather(*streams, return_exceptions=True)
    assert (ends.count([0, 1]), sum(isinstance(end, Overloaded) for end in ends)) == (8, 82)
    await until(lambda: not any(target.load for fleet in fleets for target in fleet.targets))


async def test_requests_that_are_being_tokenised_or_wait_for_a_target_take_places_too(site):
    fleet = await site.gateway(**SMALL)
    with fleet.admit():
        streams = start(fleet, 4)
        with pytest.raises(Overloaded):
            await streams.pop()
    await site.target()
    assert await asyncio.gather(*streams) == [[0, 1]] * 3


async def test_an_admitted_sequence_is_not_refused_when_its_target_dies_and_the_other_is_full(site):
    fleet = await site.gateway(**SMALL)
    doomed, survivor = await site.target(is_paused=True), await site.target(is_paused=True)
    streams = start(fleet, 8)
    await until(lambda: doomed.num_open == 4)
    doomed.kill()
    await until(lambda: survivor.num_open == 8)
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

    for fleet in (first, second, await site.gateway()):
        await until(lambda: not any(target.load for target in fleet.targets))  # noqa: B023
        for prompt in conversations:
            prompt += [7] * 25
            await tokens_of(fleet, request(1, prompt))
    for target in targets:
        assert len({each.prompt_ids[0] for each in target.requests}) == 2
        assert len(target.requests) == 8


async def test_a_prompt_that_all_requests_share_does_not_pile_them_on_one_target(site):
    fleet, targets = await site.gateway(), [await site.target(is_paused=True) for _ in range(3)]
    streams = start(fleet, 30, prompt_ids=SYSTEM_PROMPT)
    await until(lambda: sum(target.num_open for target in targets) == 30)
    assert [target.num_open for target in targets] == [10] * 3
    for stream in streams:
        stream.cancel()


async def test_a_prefix_under_another_salt_draws_nothing(site):
    fleet, targets = await site.gateway(), [await site.target(is_paused=True) for _ in range(2)]
    streams = [stream for salt in "ab" for stream in start(fleet, 2, prompt_ids=SYSTEM_PROMPT, cache_salt=salt)]
    await until(lambda: sum(target.num_open for target in targets) == 4)
    assert sorted([each.cache_salt for each in target.requests] for target in targets) == [["a", "a"], ["b", "b"]]
    for stream in streams:
        stream.cancel()

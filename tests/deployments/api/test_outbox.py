import asyncio

import pytest

from deployments.api.common.outbox import BURST_S, MAX_UNREAD, Outbox, Pacer
from specdec_core.errors import Unavailable
from specdec_core.frontend.deltas import Delta


async def texts(outbox):
    deltas = [await outbox.get()]
    while not deltas[-1].finish_reason:
        deltas.append(await outbox.get())
    return [delta.text for delta in deltas]


def say(outbox, text, finish_reason=None):
    for character in text[:-1]:
        outbox.put(Delta(index=0, text=character))
    outbox.put(Delta(index=0, text=text[-1], finish_reason=finish_reason))


async def test_below_the_rate_every_round_is_a_chunk_of_its_own():
    outbox = Outbox(Pacer(chunks_per_s=10 / BURST_S))
    say(outbox, "abcdefgh", "stop")
    assert await texts(outbox) == list("abcdefgh")


async def test_past_the_rate_rounds_share_a_chunk_and_first_and_last_tokens_do_not_wait():
    pacer = Pacer(chunks_per_s=0.001)
    first, second = Outbox(pacer), Outbox(pacer)
    say(first, "abcdef", "stop")
    say(second, "abcdef", "stop")
    assert [await texts(first), await texts(second)] == [["a", "b", "cdef"], ["a", "bcdef"]]


async def test_every_stream_gets_its_turn_with_no_further_round():
    pacer = Pacer(chunks_per_s=200)
    outboxes = [Outbox(pacer) for _ in range(100)]
    for outbox in outboxes:
        say(outbox, "ab")
    async with asyncio.timeout(60):
        assert {((await outbox.get()).text, (await outbox.get()).text) for outbox in outboxes} == {("a", "b")}


async def test_a_slow_client_has_a_bounded_number_of_chunks_waiting_and_loses_nothing():
    outbox = Outbox(Pacer())
    say(outbox, "x" * 1000)
    chunks = [(await outbox.get()).text for _ in range(MAX_UNREAD + 1)]
    assert "".join(chunks) == "x" * 1000


async def test_a_failure_comes_after_the_text_before_it():
    outbox = Outbox(Pacer(chunks_per_s=0.001))
    say(outbox, "abcd")
    outbox.fail(Unavailable("gone"))
    assert [(await outbox.get()).text for _ in range(3)] == ["a", "b", "cd"]
    with pytest.raises(Unavailable):
        await outbox.get()

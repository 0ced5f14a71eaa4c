import threading

import pytest

from deployments.profile.client import CallFailed, Endpoint, Server, _Stream
from tests.deployments.profile.scripted import delta, scripted, words

REQUEST = {"messages": [{"role": "user", "content": "hi"}]}


async def ask(peer, times=1, timeout_s=30, **endpoint):
    server = Server(Endpoint(f"{peer.url}/v1/", **endpoint), timeout_s)
    try:
        return [await server.answer(REQUEST, server.count_tokens) for _ in range(times)][-1]
    finally:
        await server.close()


async def test_the_clock_starts_at_the_first_token_and_stops_at_the_finish():
    async def count_tokens(text):
        return len(text.split())

    stream = _Stream()
    for at_s, event in enumerate(words({})):
        stream.add(at_s, event)
    answer = await stream.finish(9, count_tokens)
    assert (answer.first_chunk_s, answer.last_chunk_s, answer.total_s) == (1, 4, 9)
    assert (answer.num_first_chunk_tokens, answer.num_tokens, answer.text) == (2, 6, "a b c d e f")


async def test_a_server_that_refuses_our_extras_is_asked_without_them_from_then_on():
    def strict(body):
        return "unknown field" if {"cache_salt", "stream_options"} & set(body) else words(body)[:-1]

    with scripted(strict) as peer:
        answer = await ask(peer, times=2, api_key="k", body={"top_k": 1})
    assert answer.num_tokens == 6  # counted by tokenizing, since no usage came
    assert [isinstance(strict(body), list) for body in peer.requests] == [False, False, False, True, True]
    assert {(body["key"], body["top_k"], body["model"]) for body in peer.requests} == {("Bearer k", 1, "m")}


async def test_unicode_line_separators_do_not_split_an_event():
    with scripted(lambda body: [delta("a\u2028b\x85c", "stop")]) as peer:
        assert (await ask(peer)).text == "a\u2028b\x85c"


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ([delta(role="assistant"), delta(finish_reason="stop")], "no first token"),
        ([delta("a")], "cut off"),
        ([delta("a"), {"error": {"message": "the replica died"}}], "the replica died"),
        (["just a string"], "not an OpenAI stream"),
        ("the prompt is too long", "HTTP 400: the prompt is too long"),
    ],
)
async def test_a_bad_reply_fails_with_its_reason(reply, reason):
    with scripted(lambda body: reply) as peer, pytest.raises(CallFailed, match=reason):
        await ask(peer)


async def test_a_silent_server_is_given_up_on():
    released = threading.Event()
    with scripted(lambda body: released.wait() and []) as peer:
        try:
            with pytest.raises(CallFailed, match="no first token in"):
                await ask(peer, timeout_s=0.1, body={"model": "m"})
        finally:
            released.set()

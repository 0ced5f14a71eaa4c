"""A draft reads a long prompt only if the reply is likely to repay it."""

from dataclasses import replace

import pytest

from specdec_core.control.interface import Candidate
from specdec_core.control.payback import LONG_REPLY, ReplyLengths
from tests.specdec_core.control.simulation import Target, World, fixed_speeds, quantised

SHARED = World(verify_ms=quantised, step_ms=4, is_prefill_free=False, max_tokens=1000, noise=0.05)


def expected_left(replies, num_generated=0, num_prompt_tokens=500, **fields):
    """After replies of (prompt tokens, length, whether their limit cut them off)."""
    lengths = ReplyLengths()
    for prompt, length, reached_limit in replies:
        lengths.add(prompt, length, reached_limit=reached_limit)
    fields = {"num_remaining": 1000, "num_generated": num_generated, "num_prompt_tokens": num_prompt_tokens} | fields
    tokens, chances = lengths.tokens_left(Candidate(sequence_id="a", context_length=0, offers={}, **fields))
    return tokens @ chances


def test_a_reply_is_expected_to_end_as_the_latest_to_similar_prompts_did():
    short, long = [(500, 10, False)] * 5, [(500, 400, False)] * 20
    assert expected_left(long + short) < 0.3 * expected_left(long)
    assert expected_left(long + [(20, 10, False)] * 5) > 0.95 * expected_left(long)
    assert expected_left(short, num_generated=10) == pytest.approx(expected_left([]))


def test_limits_bound_a_reply_and_shorten_no_other():
    assert expected_left([(500, 10, True)] * 20) > 0.9 * LONG_REPLY
    assert expected_left([(500, 1, False)] * 20) == expected_left([])
    assert expected_left([], num_remaining=2) == pytest.approx(2)
    assert expected_left([(500, 10, False)] * 20, can_stop=False) == 1000


def whole_speedup(target, world, num_requests):
    """Over plain decoding, with the target's own prefill in both."""
    run = target.run(world, num_requests=num_requests)
    prefill_s = 0 if world.is_prompt_cached else num_requests * world.prompt_length * quantised(256) / 256e3
    plain_s = run.num_tokens / fixed_speeds(world, num_requests, (0,))[0]
    return (prefill_s + plain_s) / (prefill_s + run.seconds)


@pytest.mark.parametrize("is_prompt_cached", [False, True])
@pytest.mark.parametrize("prompt_length", [400, 4000])
@pytest.mark.parametrize("seconds_of_long_replies", [0, 10])
def test_short_answers_to_long_prompts_lose_nothing(is_prompt_cached, prompt_length, seconds_of_long_replies):
    target = Target.start(SHARED)
    target.run(replace(SHARED, max_tokens=96), seconds_of_long_replies)
    world = replace(SHARED, prompt_length=prompt_length, is_prompt_cached=is_prompt_cached, reply_length=6)
    assert whole_speedup(target, world, 1 if is_prompt_cached else 6) >= 0.97


@pytest.mark.parametrize(("is_prompt_cached", "speedup"), [(False, 1.1), (True, 1.2)])
def test_long_answers_to_long_prompts_gain(is_prompt_cached, speedup):
    world = replace(SHARED, prompt_length=800, is_prompt_cached=is_prompt_cached, reply_length=300)
    assert whole_speedup(Target.start(world), world, 3) > speedup


def test_a_draft_on_the_targets_cores_is_not_tried_ahead_over_a_short_link():
    world = replace(SHARED, ahead_slowdown=2.0, max_tokens=96)
    assert not any(Target.start(world).run(world, 20).ahead)

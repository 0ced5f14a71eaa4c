"""A draft reads a long prompt only if replies have lately been long enough to repay it."""

from unittest.mock import Mock

import pytest

from specdec_core.control.interface import Offer
from specdec_core.control.planner import PAYBACK_TOKENS
from specdec_core.engine.engine import Engine
from specdec_core.engine.lengths import NUM_REPLIES, ReplyLengths
from specdec_core.loading.load import load_runner
from specdec_core.settings import BatchSettings, SpeculationSettings
from tests import pair, tiny
from tests.specdec_core.control.test_controller import calibrated


def after(*lengths, reached_limit=False):
    replies = ReplyLengths()
    for length in lengths:
        replies.add(length, reached_limit=reached_limit)
    return replies


def test_a_reply_is_expected_to_end_as_the_latest_did():
    assert after().num_left(0) == PAYBACK_TOKENS
    assert [after(*[10] * count).num_left(0) for count in (1, 3, 31)] == [69, 39, 13]
    assert after(*[500] * NUM_REPLIES, *[10] * NUM_REPLIES).num_left(4) == 9


def test_one_that_outlasts_the_short_ones_is_expected_to_be_long():
    assert after(*[10] * 20).num_left(10) == PAYBACK_TOKENS
    assert after(*[10] * 20, 400).num_left(10) > PAYBACK_TOKENS


def test_replies_that_their_limit_cut_off_shorten_no_other():
    assert after(*[10] * 20, reached_limit=True).num_left(0) >= PAYBACK_TOKENS
    assert after(*[10] * 20, *[0, 1] * NUM_REPLIES).num_left(0) == after(*[10] * 20).num_left(0)


@pytest.mark.parametrize(("stop_token_ids", "reads_last"), [({tiny.EOS}, False), (set(), True)])
def test_short_replies_stop_a_draft_from_reading_long_prompts(tiny_target, stop_token_ids, reads_last):
    draft, controller = Mock(reads_hidden=False, reusable_length=lambda _, length: length), calibrated()
    draft.name, draft.offer.return_value, draft.score_unused.return_value = "model", Offer(max_depth=4), ()
    controller.observe = Mock()  # it keeps the costs of a large model
    engine = Engine(
        load_runner(pair.settings(tiny_target)), None, [draft], controller, BatchSettings(), SpeculationSettings()
    )

    def reads_prompt(letter):
        """Of a request that a stop string ends after three tokens."""
        draft.reset_mock()
        options = {"logit_bias": {5: 100.0}, "stop_token_ids": frozenset(stop_token_ids)}
        engine.add(sequence := engine.prepare(pair.request(letter * 700, 300, depth=None, **options)))
        while not sequence.num_generated:
            engine.step()
        sequence.commit([5, 5])
        engine.abort(sequence.id)
        return draft.prefill.called

    first, *_, last = map(reads_prompt, "abcdefghijklmnop")
    assert (first, last) == (True, reads_last)

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec_core.control.interface import Order
from specdec_core.drafters.lookups import MAX_MATCH_LENGTH, History
from specdec_core.drafters.ngram import UNUSED_DEPTH, NgramDrafter
from specdec_core.request import SequenceRequest
from specdec_core.sampling.acceptance import num_agreeing


def opened(token_ids, history=None, **fields):
    drafter = NgramDrafter(history)
    request = SequenceRequest(sequence_id="s", prompt_ids=tuple(token_ids), max_tokens=1000, **fields)
    drafter.open(SimpleNamespace(request=request, token_ids=token_ids))
    return drafter


def guess(drafter, depth):
    return drafter.draft({"s": Order(drafter="ngram", depth=depth)}, 0).drafts["s"].token_ids


def test_nothing_is_offered_without_a_repeat():
    assert opened([1, 2, 3, 2]).offer("s", 4) is None


def test_a_longer_match_beats_a_later_one():
    drafter = opened([0, 1, 2, 3, 10, 11, 9, 2, 3, 20, 0, 1, 2, 3])
    assert drafter.offer("s", 4).match_length == 4
    assert guess(drafter, 2) == [10, 11]


def test_a_loop_is_continued_to_any_depth():
    drafter = opened([1, 2, 3] * 20)
    assert drafter.offer("s", 7).match_length == MAX_MATCH_LENGTH
    assert guess(drafter, 7) == [1, 2, 3, 1, 2, 3, 1]


def test_an_unused_guess_is_scored_once_the_text_settles_it():
    token_ids = [1, 2, 3, 4, 5, 6, 1, 2]
    drafter, outcomes = opened(token_ids), []
    for token in (3, 4, 9):
        assert not outcomes
        drafter.offer("s", 8)
        token_ids.append(token)
        outcomes += drafter.score_unused()
    assert [(o.num_checked, o.num_accepted, o.match_length, o.was_verified) for o in outcomes] == [(3, 2, 2, False)]


def test_a_guess_that_was_ordered_is_not_scored_again():
    token_ids = [1, 2, 3, 1, 2]
    drafter = opened(token_ids)
    drafter.offer("s", 8)
    token_ids += guess(drafter, UNUSED_DEPTH)
    assert not drafter.score_unused()


def test_work_per_token_does_not_grow_with_the_text():
    class Counting(list):
        num_reads = 0

        def __getitem__(self, index):
            item = super().__getitem__(index)
            self.num_reads += len(item) if isinstance(index, slice) else 1
            return item

    def reads_for_one_more_token(length):
        token_ids = Counting([7] * length)
        drafter = opened(token_ids)
        drafter.offer("s", 4)
        token_ids.append(7)
        token_ids.num_reads = 0
        drafter.offer("s", 4)
        return token_ids.num_reads

    assert reads_for_one_more_token(100) == reads_for_one_more_token(10_000)


def test_an_earlier_request_is_drawn_on_only_under_its_own_scope():
    history, asked = History(1024), [99, *range(5, 15)]
    opened(list(range(30)), history, history_scope="mine").close("s")
    for stranger in ({}, {"history_scope": "theirs"}):
        assert opened(asked, history, **stranger).offer("s", 4) is None
    drafter = opened(asked, history, history_scope="mine")
    offer = drafter.offer("s", 50)
    assert (offer.match_length, guess(drafter, offer.max_depth)) == (10, list(range(15, 30)))


def test_a_request_with_no_scope_is_not_stored():
    history = History(1024)
    opened(list(range(30)), history, cache_salt="same").close("s")
    assert opened([99, *range(5, 15)], history, cache_salt="same").offer("s", 4) is None
    assert not history._scopes


@given(st.lists(st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 1), min_size=1, max_size=90)), max_size=30))
def test_what_a_scope_finds_in_a_full_history_does_not_depend_on_the_tokens_of_another(requests):
    def found_by_a(change):
        history, found = History(512), []
        for scope, token_ids in requests:
            if scope == "a":
                match = history.match(scope, token_ids)
                found.append(match and (match.length, match.guess(100)))
            history.add(scope, token_ids if scope == "a" else change(token_ids))
            assert sum(len(text.token_ids) for text in history._scopes) <= 512
        return found

    assert found_by_a(list) == found_by_a(lambda token_ids: list(range(7, 7 + len(token_ids))))


LINES = [[1, 2, 3, 4, 5, 6, 7, 100 + line % 9, 8, 9] for line in range(18)]  # alike, and each comes twice
FILE = [token for line in LINES for token in line]


@pytest.mark.parametrize(
    ("output", "num_misses"),
    [
        (FILE, 0),
        ([50, 51, *FILE], 2),  # a fence before it
        ([*FILE[:107], 50, *FILE[108:]], 2),
        ([*FILE[:110], 50, 51, 52, *FILE[110:]], 4),
        ([*FILE[:30], *FILE[60:]], 1),
    ],
)
def test_a_prediction_is_followed_and_found_again_after_an_edit(output, num_misses):
    token_ids = [60, 61, output[0]]
    drafter = NgramDrafter()
    request = SequenceRequest(sequence_id="s", prompt_ids=(60, 61), max_tokens=1000, prediction_ids=tuple(FILE))
    drafter.open(SimpleNamespace(request=request, token_ids=token_ids))
    num_rounds = 0
    while rest := output[len(token_ids) - 2 :]:
        offer = drafter.offer("s", 1000)
        token_ids += rest[: 1 + num_agreeing(guess(drafter, offer.max_depth) if offer else [], rest)]
        num_rounds += 1
    assert offer.is_prediction
    assert num_rounds <= 1 + num_misses

from types import SimpleNamespace

from specdec_core.control.interface import Order
from specdec_core.drafters.ngram import MAX_MATCH_LENGTH, UNUSED_DEPTH, NgramDrafter


def opened(token_ids):
    drafter = NgramDrafter()
    drafter.open(SimpleNamespace(request=SimpleNamespace(sequence_id="s"), token_ids=token_ids))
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

import random

import pytest

from deployments.profile.ratios import paired_ratio, student_t


def test_the_ratio_is_of_sums_and_not_a_mean_of_ratios():
    assert paired_ratio([((90, 9), (90, 18)), ((10, 11), (10, 12))]).value == pytest.approx(30 / 20)


def test_what_the_prompts_share_cancels():
    ratio = paired_ratio([((40, seconds / 1.5), (40, seconds)) for seconds in (2, 5, 9, 30)])
    assert (ratio.low, ratio.high) == pytest.approx((1.5, 1.5))


def test_one_pair_has_no_interval_and_an_answer_of_one_chunk_is_no_pair():
    assert str(paired_ratio([((8, 1), (8, 2)), ((0, 0), (1, 1))])) == "2.00"
    assert paired_ratio([((0, 0), (0, 0))]) is None


@pytest.mark.parametrize("num_prompts", [4, 14])
def test_the_interval_holds_the_true_ratio_95_times_in_100(num_prompts):
    rng = random.Random(0)

    def pair():
        tokens = rng.randint(30, 96)
        return tuple((tokens, tokens / speed * rng.lognormvariate(0, 0.15)) for speed in (12, 8))

    ratios = [paired_ratio([pair() for _ in range(num_prompts)]) for _ in range(1000)]
    assert 925 <= sum(ratio.low <= 1.5 <= ratio.high for ratio in ratios) <= 975


def test_student_t_equals_the_printed_tables():
    assert [student_t(n) for n in (1, 3, 13, 120)] == pytest.approx([12.706, 3.182, 2.160, 1.980], abs=0.001)

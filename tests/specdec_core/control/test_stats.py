import pytest

from specdec_core.control.stats import summarise_rounds
from specdec_core.request import RoundRecord


def summary(*records):
    return summarise_rounds(records)


def test_counts_add_up_and_plain_rounds_are_not_steps():
    figures = summary(
        RoundRecord(drafter="model", num_drafted=4, num_accepted=3, draft_s=0.04, link_s=0.002, verify_s=0.1),
        RoundRecord(verify_s=0.1),
        RoundRecord(drafter="model", num_drafted=2, draft_s=0.02, link_s=0.001, verify_s=0.1, is_probe=True),
    )
    assert figures == {
        "num_spec_steps": 2,
        "num_draft_tokens": 6,
        "num_accepted_draft_tokens": 3,
        "mean_acceptance_length": 2.5,
        "draft_acceptance_rate": 0.5,
        "acceptance_histogram": [1, 0, 0, 1, 0],
        "num_rounds": 3,
        "mean_depth": 2,
        "max_depth": 4,
        "depth_over_time": [{"mean": depth, "max": depth} for depth in (4, 0, 2)],
        "draft_ms": pytest.approx(60),
        "link_ms": pytest.approx(3),
        "verify_ms": pytest.approx(300),
        "probe_ms": pytest.approx(21),
    }


def test_depth_over_time_has_eight_slices():
    figures = summary(*(RoundRecord(num_drafted=depth) for depth in range(16)))
    assert figures["depth_over_time"] == [{"mean": depth - 0.5, "max": depth} for depth in range(1, 16, 2)]


def test_a_request_with_no_rounds_has_figures_too():
    figures = summary()
    assert (figures["acceptance_histogram"], figures["depth_over_time"], figures["mean_depth"]) == ([0], [], 0)

"""A model is timed once for each way of loading it, unless the machine was busy."""

import itertools

import pytest

from specdec_core.control.costs import CALIBRATION_WIDTHS
from specdec_core.engine import calibration
from specdec_core.loading.load import load_runner
from tests import pair


@pytest.mark.parametrize(("busy_s", "is_cached"), [(1000.0, True), (0.0, False)])
def test_quiet_timings_are_kept(tiny_target, tmp_path, monkeypatch, busy_s, is_cached):
    runner = load_runner(pair.settings(tiny_target))
    runner.load_key = "these files"
    monkeypatch.setattr(calibration, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(calibration, "BUDGET_S", 600)
    monkeypatch.setattr(calibration, "thread_time", itertools.count(0.0, busy_s).__next__)
    first = calibration.calibrate(runner)
    assert [each.width for each in first] == list(CALIBRATION_WIDTHS)
    assert (calibration.calibrate(runner) == first) == is_cached
    for path in tmp_path.glob("*/*.json"):
        path.write_text("[[1, -1.0]]")
    assert len(calibration.calibrate(runner)) == len(first)
    runner.load_key = "other files"
    assert calibration.calibrate(runner) != first

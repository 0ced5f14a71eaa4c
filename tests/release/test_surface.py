"""Whatever was public in a release still is, and means the same. Additions pass."""

import json
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.release import surface

ROOT = Path(__file__).parents[2]


def recorded(release, part):
    return json.loads((release / "surface.json").read_text())[part]


@pytest.mark.parametrize("part", surface.WITHOUT_MODELS)
def test_names_flags_keys_protos_and_metrics_stay(release, part):
    assert surface.broken(recorded(release, part), dict(surface.WITHOUT_MODELS[part]())) == []


def test_routes_and_the_fields_of_requests_and_replies_stay(release, tiny_target):
    assert surface.broken(recorded(release, "http"), dict(surface.http(tiny_target, tiny_target))) == []


def test_all_that_the_docs_and_manifests_named_still_exists(release):
    named = json.loads((release / "mentions.json").read_text())
    source = "".join(file.read_text() for file in (ROOT / "deployments").rglob("*.py"))
    for path in named["import paths"]:
        pkgutil.resolve_name(path)
    assert [name for name in named["modules to run"] if find_spec(name) is None] == []
    assert [name for name in named["files"] if not (ROOT / name).exists()] == []
    assert set(named["make targets"]) <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    assert set(named["variables"]) <= set(re.findall(r"SPECDEC_\w+", source))
    assert set(named["metrics"]) <= set(dict(surface.metrics()))


@pytest.mark.parametrize(
    ("present", "num_broken"),
    [
        ({"a default": 1, "a at most": 5, "a at least": None, "b": True}, 0),
        ({"a default": 1, "a at most": None, "a at least": None}, 0),
        ({"a default": 2, "a at most": 6, "a at least": None}, 1),
        ({"a default": 1, "a at most": 4, "a at least": 0}, 2),
        ({}, 3),
    ],
)
def test_only_an_addition_or_a_looser_limit_passes(present, num_broken):
    assert len(surface.broken({"a default": 1, "a at most": 5, "a at least": None}, present)) == num_broken

"""Files that a release wrote or shipped still open, with the same meaning."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from deployments.cli import app
from deployments.profile import service
from deployments.settings.config import load_config, parse_config
from specdec_core.control import store

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/results.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote for a release. Nothing in it is ever edited."""
    return request.param


def assert_contains(present, earlier, path=""):
    """`present` may have more keys, at any depth."""
    if isinstance(earlier, dict):
        for key, value in earlier.items():
            assert key in present, f"{path}.{key} is gone"
            assert_contains(present[key], value, f"{path}.{key}")
    elif isinstance(earlier, list):
        for index, pair in enumerate(zip(present, earlier, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    elif isinstance(earlier, float):
        assert present == pytest.approx(earlier, rel=1e-3), path  # 4a50501 rounded Student's t to three decimals
    else:
        assert present == earlier, path


@pytest.mark.parametrize("name", ["every_key.yaml", "specdec.yaml"])
def test_a_config_file_sets_what_it_did(release, name):
    earlier = yaml.safe_load((release / name).read_text())
    if "api_key" in earlier:
        earlier["api_key"] = [earlier["api_key"]]  # one key is a list of one
    assert_contains(load_config(release / name).model_dump(mode="json"), earlier)


def test_a_serve_config_sets_what_it_did(release):
    (application,) = yaml.safe_load((release / "serve.yaml").read_text())["applications"]
    assert_contains(parse_config(application["args"]).model_dump(mode="json"), application["args"])


def test_the_coordinator_keeps_all_that_it_had_learnt(release, tmp_path):
    path = shutil.copy(release / "coordinator.json", tmp_path / "coordinator.json")
    earlier = json.loads(path.read_text())
    assert earlier["pairs"]
    store.save(path, store.load(path))
    assert_contains(json.loads(path.read_text())["pairs"], earlier["pairs"])


def test_the_same_command_resumes_a_profile_and_reports_the_same_figures(release, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "run_service", lambda *_, **__: pytest.fail("a finished run was measured again"))
    path = shutil.copy(release / "results.json", tmp_path / "results.json")
    earlier = json.loads(path.read_text())
    flags = json.loads((release / "profile_flags.json").read_text())
    done = CliRunner().invoke(app, ["profile", *flags, "--out", str(tmp_path)], catch_exceptions=False)
    assert done.exit_code == 0
    assert_contains(json.loads(path.read_text()), earlier)
    assert "SmolLM2-135M-Instruct" in (tmp_path / "report.md").read_text()

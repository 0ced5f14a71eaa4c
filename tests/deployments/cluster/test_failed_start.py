import asyncio
import shutil

import pytest
from ray import serve

from deployments.app import APP_NAME
from specdec_core.errors import ModelError
from tests.deployments.cluster import harness

pytestmark = pytest.mark.ray


def test_a_model_that_fails_to_load_in_its_replica_gets_one_clear_message(cluster, tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(ModelError) as failure, cluster.serving(harness.service_args(str(folder), "none", tmp_path)):
        pass
    assert str(failure.value).startswith(f"{folder} could not be loaded. The checkpoint lacks")
    assert "\n" not in str(failure.value)


def test_health_says_what_a_target_waits_for_and_a_draft_that_fails_once_is_retried(
    cluster, tiny_target, tiny_draft, tmp_path
):
    folder = shutil.copytree(tiny_draft, tmp_path / "draft")
    config = folder / "config.json"
    sound = config.read_text()
    config.write_text(sound.replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    args = harness.service_args(tiny_target, str(folder), tmp_path)
    args["target"]["resources"] = {"custom": {"absent_node": 1}}
    args["health"]["drain_s"] = 1  # which Serve waits out for a replica that never found a node

    async def check(service):
        async def has_failed():
            draft = serve.status().applications[APP_NAME].deployments.get("Draft")
            return draft and "lacks some of its weights" in draft.message

        async def is_running():
            return harness.replica_states("Draft") == {"RUNNING": 1}

        await harness.until(has_failed, "the draft has failed to start")
        config.write_text(sound)
        await harness.until(is_running, "the draft runs")
        health = await service.request("GET", "/health")
        assert health.status_code == 503
        assert "waiting for a node with 1 absent_node" in health.json()["error"]["message"]

    with cluster.serving(args, wait=False) as service:
        asyncio.run(check(service))

"""Which deployments a change of config restarts, as Serve itself would decide it."""

import re
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.deploy_utils import get_deploy_args
from ray.serve._private.version import DeploymentVersion

from deployments import app
from deployments.service import coordinator_actor, versions
from deployments.settings.config import load_config, parse_config

BASE = {"target.model": "a/target", "draft.model": "a/draft"}


def deployed(overrides, serves_version):
    built = build_app(app.build_from(load_config(overrides=BASE | overrides)), name=app.APP_NAME)
    found = {}
    for each in built.deployments:
        args = get_deploy_args(
            each.name, each._replica_config, deployment_config=each._deployment_config, version=serves_version
        )
        config = DeploymentConfig.from_proto_bytes(args["deployment_config_proto_bytes"])
        found[each.name] = DeploymentVersion(config.version, config, each.ray_actor_options)
    return found


@pytest.mark.parametrize(
    ("key", "value", "restarted"),
    [
        ("target.autoscaling.max_replicas", 3, ""),
        ("draft.autoscaling.max_replicas", 3, ""),
        ("gateway.autoscaling.max_replicas", 3, ""),
        ("gateway.max_chunks_per_s", 1000, ""),
        ("batch.max_queued", 3, ""),
        ("speculation.max_depth", 3, ""),
        ("health.drain_s", 3, ""),
        ("health.wait_for_target_s", 3, ""),
        ("api_key", "new", "Gateway"),
        ("served_model_name", "new", "Gateway"),
        ("target.chat_template", "new.jinja", "Gateway"),
        ("batch.max_sequences", 3, "Target"),
        ("target.kv_budget_mb", 3, "Target"),
        ("target.resources.num_cpus", 3, "Target"),
        ("draft.model", "b/draft", "Draft"),
        ("target.model", "b/target", "Gateway Target"),
        ("target.quantization", "int8", "Gateway Target"),
        ("link.ca_file", "ca.pem", "Draft Target"),
        ("health.silent_after_s", 3, "Draft Gateway Target"),
    ],
)
def test_a_change_restarts_only_what_reads_it_at_its_start(key, value, restarted, monkeypatch):
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "job"))
    before, after = deployed({}, "one digest of args"), deployed({key: value}, "another")
    assert sorted(name for name in before if before[name].requires_actor_restart(after[name])) == restarted.split()


def test_what_running_gateways_take_up_is_a_config_with_no_key_in_it():
    config = load_config(
        overrides=BASE | {"api_key": "secret", "batch.max_queued": 3, "speculation.drafters": ["ngram"]}
    )
    live = parse_config(versions.live_config(config))
    assert (live.batch, live.speculation, live.api_key) == (config.batch, config.speculation, ())


def test_new_code_gets_a_new_coordinator(monkeypatch):
    before = coordinator_actor.actor_address(app.APP_NAME, "state")
    monkeypatch.setattr(versions, "code_hash", lambda: "other code")
    assert coordinator_actor.actor_address(app.APP_NAME, "state") != before


def test_building_pins_every_model_to_its_commit_and_says_that_there_is_no_key(monkeypatch):
    target, draft = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    built, warnings = [], []
    monkeypatch.delenv("SPECDEC_API_KEY", raising=False)
    monkeypatch.setattr(app, "build_from", built.append)
    monkeypatch.setattr(app.logger, "warning", warnings.append)
    app.build({"target": {"model": target}, "draft": {"model": draft}})
    assert all(re.fullmatch("[0-9a-f]{40}", model.revision) for model in (built[0].target, built[0].draft))
    assert warnings == [app.NO_KEY_WARNING]

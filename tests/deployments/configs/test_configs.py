"""The files that deploy specdec on a cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path

import httpx
import jsonschema
import pytest
import yaml
from ray.cluster_utils import Cluster
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from deployments.api.grpc import SERVICER_FUNCTIONS
from deployments.service.placement import CLUSTER_ENV
from deployments.settings.config import ServiceConfig, parse_config
from deployments.settings.preflight import check_machine
from specdec_core.client import Client
from tests import tiny
from tests.deployments.cli.process import running

ROOT = Path(__file__).parents[3]
PROMPT_IDS = [5, 6, 7]


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


def launcher_files():
    """The Serve config, each kind of node's resources and most nodes, and the head's environment."""
    cluster = read("cluster.yaml")
    groups = [(kind["resources"], kind.get("max_workers", 0)) for kind in cluster["available_node_types"].values()]
    words = cluster["head_start_ray_commands"][-1].split()
    return read("deployments/configs/serve.yaml"), groups, dict(word.split("=", 1) for word in words if "=" in word)


def kuberay_files():
    spec = read("deployments/configs/rayservice.yaml")["spec"]
    groups = [
        (json.loads(json.loads(group["rayStartParams"]["resources"])), group["maxReplicas"])
        for group in spec["rayClusterConfig"]["workerGroupSpecs"]
    ]
    (head,) = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    return yaml.safe_load(spec["serveConfigV2"]), groups, {entry["name"]: entry.get("value") for entry in head["env"]}


def test_cluster_yaml_passes_rays_schema():
    jsonschema.validate(read("cluster.yaml"), json.loads((files("ray.autoscaler") / "ray-schema.json").read_text()))


@pytest.mark.parametrize("read_files", [launcher_files, kuberay_files])
def test_serve_config_passes_both_schemas_and_fits_its_cluster(read_files):
    serve_config, groups, head_env = read_files()
    schema = ServeDeploySchema.model_validate(serve_config)
    (app,) = serve_config["applications"]
    assert set(serve_config) <= set(ServeDeploySchema.model_fields)  # Ray itself ignores a misspelt key
    assert set(app) <= set(ServeApplicationSchema.model_fields)
    assert schema.grpc_options.grpc_servicer_functions == list(SERVICER_FUNCTIONS)
    assert head_env.items() >= CLUSTER_ENV.items()

    config = parse_config(app["args"])
    assert config.host == schema.http_options.host
    assert config.is_loopback or "SPECDEC_API_KEY" in head_env
    assert config.target.resources.custom != config.draft.resources.custom
    for model in (config.target, config.draft):
        (most_nodes,) = [most for offered, most in groups if offered.items() >= model.resources.custom.items()]
        assert most_nodes >= model.autoscaling.max_replicas


@pytest.fixture
def cluster():
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=1, resources={"target_node": 1, "draft_node": 1}, include_dashboard=False)
        yield cluster
    finally:
        cluster.shutdown()


def assert_drafts_and_matches(http_url, grpc_address, target):
    """The draft binds in the background, so the first answers may be plain."""
    while not is_healthy(http_url):
        time.sleep(0.2)
    with Client(grpc_address) as client:
        while True:
            reply = client.generate(PROMPT_IDS, max_tokens=16, ignore_eos=True, depth=2, drafters=["model"])
            assert list(reply.token_ids) == tiny.reference_greedy(target, PROMPT_IDS, 16)
            if reply.metrics.speculative_decoding.num_accepted_draft_tokens:
                return
            time.sleep(0.2)


def is_healthy(http_url):
    return httpx.get(f"{http_url}/health", trust_env=False, timeout=None).is_success  # waits for the gateway


@pytest.mark.ray
def test_serve_run_deploys_the_serve_config(cluster, tmp_path, tiny_target, tiny_draft):
    serve_config = read("deployments/configs/serve.yaml")
    free = check_machine(ServiceConfig(http_port=0, grpc_port=0, state_dir=str(tmp_path)))
    serve_config["http_options"]["port"], serve_config["grpc_options"]["port"] = free.http_port, free.grpc_port
    args = serve_config["applications"][0]["args"]
    for role, model in (("target", tiny_target), ("draft", tiny_draft)):
        args[role]["model"] = model
        args[role]["resources"]["num_gpus"] = 0
    args["state_dir"] = free.state_dir
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(serve_config))

    serve = Path(sys.executable).with_name("serve")
    subprocess.run([serve, "run", "--non-blocking", "--address", cluster.address, tmp_path / "serve.yaml"], check=True)
    assert_drafts_and_matches(f"http://127.0.0.1:{free.http_port}", f"127.0.0.1:{free.grpc_port}", tiny_target)


@pytest.mark.ray
def test_serve_uses_a_running_cluster_and_a_draft_server(cluster, tmp_path, tiny_target, tiny_draft):
    env = os.environ | {"SPECDEC_LINK_TOKEN": "token"}
    with running(tmp_path, "draft", "--model", tiny_draft, "--port", "0", env=env) as draft:
        flags = ["--draft-address", draft.wait_for(r" on (\S+)\. Ctrl-C")[1], "--ray-address", cluster.address]
        flags += ["--target", tiny_target, "--http-port", "0", "--grpc-port", "0", "--state-dir", str(tmp_path)]
        with running(tmp_path, "serve", *flags, env=env) as serve:
            http_url, grpc_address = serve.wait_for(r"HTTP +(\S+)\n +gRPC +(\S+)\n").groups()
            assert_drafts_and_matches(http_url, grpc_address, tiny_target)
            assert serve.stop(signal.SIGINT) == 128 + signal.SIGINT
        with pytest.raises(httpx.TransportError):
            is_healthy(http_url)
        assert cluster.remaining_processes_alive()
        assert draft.stop(signal.SIGTERM) == 0

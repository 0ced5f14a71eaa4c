"""The files that deploy specdec on a cluster."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import httpx
import jsonschema
import psutil
import pytest
import yaml
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from deployments.api.grpc.methods import SERVICER_FUNCTIONS
from deployments.local.ray_environment import NO_OUTBOUND
from deployments.service.serve_patches import CLUSTER_ENV
from deployments.settings.config import ServiceConfig, parse_config
from deployments.settings.preflight import check_machine
from specdec_core.client import Client
from specdec_core.errors import ConfigError
from tests import tiny
from tests.deployments.cli.process import Command, running
from tests.ray_home import home_for_ray

ROOT = Path(__file__).parents[3]
SET_ENV = 'eval "$(specdec cluster-env)"'
PROMPT_IDS = [5, 6, 7]


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


def launcher_files():
    """The Serve config, each kind of node's resources and most nodes, and what every node has in its environment."""
    cluster = read("cluster.yaml")
    groups = [(kind["resources"], kind.get("max_workers", 0)) for kind in cluster["available_node_types"].values()]
    starts = [cluster[f"{kind}_start_ray_commands"][-1] for kind in ("head", "worker")]
    return read("deployments/configs/serve.yaml"), groups, CLUSTER_ENV if all(SET_ENV in s for s in starts) else {}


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
def test_serve_config_passes_both_schemas_and_fits_its_cluster(read_files, monkeypatch):
    serve_config, groups, head_env = read_files()
    schema = ServeDeploySchema.model_validate(serve_config)
    (app,) = serve_config["applications"]
    assert set(serve_config) <= set(ServeDeploySchema.model_fields)  # Ray itself ignores a misspelt key
    assert set(app) <= set(ServeApplicationSchema.model_fields)
    assert schema.grpc_options.grpc_servicer_functions == list(SERVICER_FUNCTIONS)
    assert head_env.items() >= CLUSTER_ENV.items()

    if "SPECDEC_API_KEY" in head_env:
        monkeypatch.setenv("SPECDEC_API_KEY", "")  # a secret that was made from an unset variable
        with pytest.raises(ConfigError, match="no API key"):
            parse_config(app["args"])
        monkeypatch.setenv("SPECDEC_API_KEY", "a-key")
    config = parse_config(app["args"])
    assert config.host == schema.http_options.host
    assert (config.is_loopback or config.api_key) and not (config.no_auth or config.allow_origin)
    assert config.target.resources.custom != config.draft.resources.custom
    for model in (config.target, config.draft, *[config.gateway] * bool(config.gateway.resources.custom)):
        (most_nodes,) = [most for offered, most in groups if offered.keys() >= model.resources.custom.keys()]
        assert most_nodes >= model.autoscaling.max_replicas


def test_the_manifests_run_the_one_image_on_machines_that_can_use_it():
    cluster, spec = read("cluster.yaml"), read("deployments/configs/rayservice.yaml")["spec"]["rayClusterConfig"]
    pods = [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    (image,) = {cluster["docker"]["image"], *(pod["containers"][0]["image"] for pod in pods)}
    assert image.endswith(f"/specdec:{version('specdec')}")
    assert spec["rayVersion"].rpartition(".")[0] == version("ray").rpartition(".")[0]
    assert all("ubuntu-24.04" in kind["node_config"]["ImageId"] for kind in cluster["available_node_types"].values())
    assert all((ROOT / source).is_dir() for source in cluster["file_mounts"].values())


def test_kuberay_exposes_both_apis():
    spec = read("deployments/configs/rayservice.yaml")["spec"]
    serve_config = yaml.safe_load(spec["serveConfigV2"])
    wanted = {"serve": serve_config["http_options"]["port"], "serve-grpc": serve_config["grpc_options"]["port"]}
    (head,) = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert {port["name"]: port["containerPort"] for port in head["ports"]}.items() >= wanted.items()
    assert {port["name"]: port["port"] for port in spec["serveService"]["spec"]["ports"]} == wanted


def test_the_image_is_given_every_file_that_the_package_needs():
    copies = re.findall(r"(?m)^COPY (.+) \S+$", (ROOT / "Dockerfile").read_text())
    allowed = re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = [pattern.rstrip("*") for pattern in project["tool"]["setuptools"]["packages"]["find"]["include"]]
    assert set(" ".join(copies).split()) == set(allowed) >= {"pyproject.toml", project["project"]["readme"], *packages}


def commands_for_a_head():
    (block,) = re.findall(r"```sh\n([^`]*ray start --head.*)\n```", (ROOT / "docs/deploying.md").read_text())
    return block


def test_the_images_command_does_not_start_without_a_key(tmp_path):
    (command,) = re.findall(r"(?m)^CMD (.+)", (ROOT / "Dockerfile").read_text())
    with running(tmp_path, *json.loads(command)[1:], env=os.environ | {"SPECDEC_API_KEY": ""}) as serve:
        serve.wait_for("SPECDEC_API_KEY")
        assert serve.process.wait() != 0


@pytest.fixture
def cluster(tmp_path):
    """A head that the manual's commands have started, for a user who has no token yet."""
    with home_for_ray() as home, tempfile.TemporaryDirectory() as short_path, (tmp_path / "head.log").open("w") as log:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= NO_OUTBOUND | {"HOME": home, "RAY_TMPDIR": short_path}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        flags = " --block --port 0 --num-cpus 1 --include-dashboard false --object-store-memory 80000000"
        flags += """ --resources '{"target_node": 1, "draft_node": 1}'"""
        shell = ["bash", "-ec", commands_for_a_head() + flags]
        head = Command(psutil.Popen(shell, env=env, stdout=log, stderr=log, start_new_session=True), Path(log.name))
        try:
            address_file = Path(short_path, "ray", "ray_current_cluster")
            address = head.wait_until(lambda: address_file.exists() and address_file.read_text())
            yield SimpleNamespace(address=address, env=env, process=head.process)
        finally:
            head.kill()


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
    command = [serve, "run", "--non-blocking", "--address", cluster.address, tmp_path / "serve.yaml"]
    subprocess.run(command, check=True, env=cluster.env)
    assert_drafts_and_matches(f"http://127.0.0.1:{free.http_port}", f"127.0.0.1:{free.grpc_port}", tiny_target)


@pytest.mark.ray
def test_serve_uses_a_running_cluster_and_a_draft_server(cluster, tmp_path, tiny_target, tiny_draft):
    env = cluster.env | {"SPECDEC_LINK_TOKEN": "token"}
    with running(tmp_path, "draft", "--model", tiny_draft, "--port", "0", env=env) as draft:
        flags = ["--draft-address", draft.wait_for(r" on (\S+)\. Ctrl-C")[1], "--ray-address", cluster.address]
        flags += ["--target", tiny_target, "--http-port", "0", "--grpc-port", "0", "--state-dir", str(tmp_path)]
        with running(tmp_path, "serve", *flags, env=env) as serve:
            http_url, grpc_address = serve.wait_for(r"HTTP +(\S+)\n +gRPC +(\S+)\n").groups()
            assert_drafts_and_matches(http_url, grpc_address, tiny_target)
            assert serve.stop(signal.SIGINT) == 128 + signal.SIGINT
        with pytest.raises(httpx.TransportError):
            is_healthy(http_url)
        assert cluster.process.poll() is None
        assert draft.stop(signal.SIGTERM) == 0

import os
import socket

import pytest

from deployments.settings.config import parse_config
from deployments.settings.preflight import check_machine, check_resources, reserve_http_port
from specdec_core.errors import ConfigError
from tests.ray_home import moved_home


def test_port_zero_becomes_two_different_ports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = check_machine(parse_config({"http_port": 0, "grpc_port": 0, "state_dir": "state"}))
    assert 0 != config.http_port != config.grpc_port != 0
    assert config.state_dir == str(tmp_path / "state")  # Ray's processes may have another working folder


def test_resources_are_added_up_over_both_models():
    half = {"resources": {"num_gpus": 0.5}}
    check_resources(parse_config({"target": half, "draft": half}), {"GPU": 1})
    twice = half | {"autoscaling": {"min_replicas": 2, "max_replicas": 2}}
    check_resources(parse_config({"target": twice, "draft": half | {"model": "none"}}), {"GPU": 1})
    with pytest.raises(ConfigError, match=r"need 1\.5 GPU, and this machine has 1;"):
        check_resources(parse_config({"target": twice, "draft": half}), {"GPU": 1})
    with pytest.raises(ConfigError, match="need 1 target_node, and this machine has 0;"):
        check_resources(parse_config({"target": {"resources": {"custom": {"target_node": 1}}}}), {"CPU": 2})


def test_the_gateways_resources_count_too():
    gateways = {"resources": {"num_cpus": 1}, "autoscaling": {"min_replicas": 2, "max_replicas": 2}}
    check_resources(parse_config({"gateway": gateways}), {"CPU": 2})
    with pytest.raises(ConfigError, match="need 3 CPU, and this machine has 2;"):
        check_resources(parse_config({"gateway": gateways, "target": {"resources": {"num_cpus": 1}}}), {"CPU": 2})
    with pytest.raises(ConfigError, match="need 1 edge, and this machine has 0;"):
        check_resources(parse_config({"gateway": {"resources": {"custom": {"edge": 1}}}}), {"CPU": 2})


def test_a_moved_home_keeps_the_users_cache_and_comes_back(monkeypatch):
    monkeypatch.setenv("HOME", "/users/home")
    monkeypatch.delenv("XDG_CACHE_HOME")
    with moved_home("/rays/home"):
        assert (os.environ["HOME"], os.environ["XDG_CACHE_HOME"]) == ("/rays/home", "/users/home/.cache")
    assert os.environ["HOME"] == "/users/home"


def test_a_reserved_port_refuses_another_start_and_lets_serve_in(tmp_path):
    config = check_machine(parse_config({"http_port": 0, "grpc_port": 0, "state_dir": str(tmp_path)}))
    with reserve_http_port(config):
        with pytest.raises(ConfigError, match="is in use"):
            check_machine(config.model_copy(update={"grpc_port": 0}))
        address = (config.host, config.http_port)
        with socket.create_server(address, reuse_port=True) as serve, socket.create_connection(address):
            serve.accept()[0].close()  # first, so that this end lingers
            with pytest.raises(ConfigError, match="is in use"):
                check_machine(config)
    reserve_http_port(check_machine(config)).close()

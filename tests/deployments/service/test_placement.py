from types import SimpleNamespace

import pytest

from deployments import app
from deployments.service import placement
from deployments.service.autoscaling import LOAD_METRIC, scale_drafts, scale_targets
from deployments.settings.config import Resources, parse_config
from specdec_core.errors import ConfigError


def gpus(count):
    return {"resources": {"num_gpus": count}}


@pytest.mark.parametrize(
    ("args", "num_cluster_gpus", "expected"),
    [
        ({}, 0, (0, 0)),
        ({}, 1, (0.8, 0.2)),
        ({}, 8, (1, 1)),
        ({"draft": {"device": "cpu"}}, 1, (1, 0)),
        ({"draft": gpus(0)}, 1, (1, 0)),
        ({"draft": gpus(0.3)}, 1, (0.7, 0.3)),
        ({"target": gpus(0.6)}, 1, (0.6, 0.4)),
        ({"target": gpus(1)}, 1, (1, 0)),
        ({"target": gpus(1), "draft": gpus(1)}, 0, (1, 1)),  # workers that have yet to start
        ({"target": {"tensor_parallel": 2}}, 3, (1, 1)),
        ({"target": {"tensor_parallel": 2}}, 2, (0.8, 0.2)),
    ],
)
def test_gpus_are_shared_out(args, num_cluster_gpus, expected):
    config = parse_config(args)
    replicas = placement.share_gpus(config.target, config.draft, num_cluster_gpus)
    for replica, num_gpus in zip(replicas, expected, strict=True):
        options = placement.model_actor_options(replica)
        assert options["num_gpus"] == num_gpus
        assert ("CUDA_VISIBLE_DEVICES" in options["runtime_env"]["env_vars"]) == (num_gpus == 0)
        assert replica.gpu_memory_share == pytest.approx(0.9 * (num_gpus or 1))
        assert (replica.device == "cuda") == (num_gpus > 0), "or a card that does not work would go unnoticed"


@pytest.mark.parametrize(
    ("args", "num_cluster_gpus", "expected"),
    [({}, 1, True), ({}, 0, False), ({}, 2, False), ({"draft": gpus(0.3)}, 1, False), ({"draft": gpus(0)}, 1, False)],
)
def test_one_card_is_divided_by_need_unless_the_config_gives_shares(args, num_cluster_gpus, expected):
    config = parse_config(args)
    assert placement.is_card_shared_by_need(config.target, config.draft, num_cluster_gpus) == expected


@pytest.mark.parametrize("args", [{"draft": gpus(0.5)}, {"target": gpus(0.5)}])
def test_two_ranks_never_fit_one_card(args):
    config = parse_config(args | {"target": args.get("target", {}) | {"tensor_parallel": 2}})
    with pytest.raises(ConfigError, match="two on one card"):
        placement.share_gpus(config.target, config.draft, 2)


def test_gateways_run_on_the_head_unless_a_resource_names_their_nodes():
    assert "node:__internal_head__" in placement.gateway_actor_options(Resources())["resources"]
    assert placement.gateway_actor_options(Resources(custom={"edge": 1}))["resources"] == {"edge": 1}


def test_each_rank_has_a_bundle_on_one_node():
    assert placement.rank_bundles(parse_config({}).target) == {}
    target = parse_config({"target": {"tensor_parallel": 2, "resources": {"num_gpus": 1, "num_cpus": 4}}}).target
    assert placement.rank_bundles(target) == {
        "placement_group_bundles": [{"CPU": 4, "GPU": 1}] * 2,
        "placement_group_strategy": "STRICT_PACK",
    }


def test_a_target_without_a_draft_gets_the_whole_card():
    target, draft = placement.share_gpus(parse_config({}).target, None, 1)
    assert (target.resources.num_gpus, draft) == (1, None)


@pytest.mark.parametrize(
    ("num_leases", "num_sequences", "expected"), [(0, 0, 0), (3, 0, 1), (3, 16, 1), (3, 17, 2), (3, 999, 3), (1, 99, 1)]
)
def test_drafts_follow_their_sequences_but_never_outnumber_their_targets(num_leases, num_sequences, expected):
    context = SimpleNamespace(
        current_num_replicas=1,
        total_num_requests=num_leases,
        aggregated_metrics={LOAD_METRIC: {"replica": num_sequences}},
        config=SimpleNamespace(target_ongoing_requests=16),
    )
    assert scale_drafts(context) == (expected, {})


@pytest.mark.parametrize(
    ("num_replicas", "loads", "expected"), [(1, [0], 0), (1, [0.1], 1), (2, [16, 17], 3), (1, [], 1), (0, [], 7)]
)
def test_targets_follow_their_sequences_down_to_zero_and_are_left_to_wake(num_replicas, loads, expected):
    context = SimpleNamespace(
        current_num_replicas=num_replicas,
        target_num_replicas=7,
        aggregated_metrics={LOAD_METRIC: dict(enumerate(loads))},
        config=SimpleNamespace(target_ongoing_requests=16),
    )
    assert scale_targets(context) == (expected, {})


def test_a_draft_address_needs_the_links_token(monkeypatch):
    monkeypatch.delenv("SPECDEC_LINK_TOKEN", raising=False)
    with pytest.raises(ConfigError, match="SPECDEC_LINK_TOKEN"):
        app.build({"draft": {"address": "127.0.0.1:1"}})

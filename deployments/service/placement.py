"""Where each process runs, what Ray reserves for it, and its environment. Importing this needs no Ray."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from deployments.service.serve_patches import GATEWAY_ENV, MODEL_ENV, ON_HEAD
from deployments.settings.config import ReplicaConfig, Resources
from deployments.settings.threads import SPIN_COUNT
from specdec_core.errors import ConfigError

# Target and draft take turns on the same cores: OpenMP's default spin steals them, and no spin wakes too slowly.
_OPENMP_ENV = {"GOMP_SPINCOUNT": SPIN_COUNT}
_NO_GPU_ENV = {"CUDA_VISIBLE_DEVICES": ""}  # Ray leaves every card visible to a process that it gave none

TARGET_SHARE_OF_ONE_GPU = 0.8
LEAST_CPUS = 0.001  # a bundle cannot be empty


def share_gpus(
    target: ReplicaConfig, draft: ReplicaConfig | None, num_cluster_gpus: float
) -> tuple[ReplicaConfig, ReplicaConfig | None]:
    """Settle each `num_gpus` that was left open: a card each where there are enough, and shares where there are not."""
    if draft is None or not (num_cluster_gpus < target.tensor_parallel + 1 and _may_use_gpu(draft)):
        target_share = 1.0
    else:
        target_share = 1 - draft.resources.num_gpus if draft.resources.num_gpus else TARGET_SHARE_OF_ONE_GPU
    target = _with_gpus(target, min(target_share, num_cluster_gpus))
    if target.tensor_parallel > 1 and 0 < (share := target.resources.num_gpus or 0) <= 0.5:
        raise ConfigError(
            f"each of the target's ranks would have {share:g} of a GPU, so Ray could put two on one card. "
            "Give the target more than 0.5 in `resources.num_gpus`, and the draft less"
        )
    num_left = max(0.0, num_cluster_gpus / target.tensor_parallel - (target.resources.num_gpus or 0))
    has_spare_card = num_cluster_gpus >= target.tensor_parallel + 1
    return target, draft and _with_gpus(draft, 1.0 if has_spare_card else min(1.0, num_left))


def is_card_shared_by_need(target: ReplicaConfig, draft: ReplicaConfig | None, num_cluster_gpus: float) -> bool:
    """Whether the two divide one card's memory by their sizes. If so, the fractions given to Ray only place them."""
    is_left_open = all(each and each.resources.num_gpus is None and _may_use_gpu(each) for each in (target, draft))
    return is_left_open and 0 < num_cluster_gpus < target.tensor_parallel + 1


def _may_use_gpu(replica: ReplicaConfig) -> bool:
    return replica.device != "cpu" and replica.resources.num_gpus != 0


def _with_gpus(replica: ReplicaConfig, offered: float) -> ReplicaConfig:
    num_gpus = replica.resources.num_gpus
    if num_gpus is None:
        num_gpus = round(offered, 4) if _may_use_gpu(replica) else 0.0  # Ray counts in ten-thousandths
    # Left on "auto", a replica that cannot use its card would run on the CPU in silence.
    device = "cuda" if num_gpus and replica.device == "auto" else replica.device
    # Ray only counts fractions of a card. Keeping within one is up to the replica.
    return dataclasses.replace(
        replica,
        resources=replica.resources.model_copy(update={"num_gpus": num_gpus}),
        gpu_memory_share=replica.gpu_memory_share * (num_gpus or 1),
        device=device,
    )


def model_actor_options(replica: ReplicaConfig) -> dict[str, Any]:
    resources = replica.resources
    env = {**MODEL_ENV, **_OPENMP_ENV, **({} if resources.num_gpus else _NO_GPU_ENV)}
    return {
        "num_cpus": resources.num_cpus,
        "num_gpus": resources.num_gpus or 0,
        "resources": resources.custom,
        "runtime_env": {"env_vars": env},
    }


def rank_bundles(replica: ReplicaConfig) -> dict[str, Any]:
    """The options of a deployment whose replicas have several ranks, all on one node."""
    bundle = {name: amount for name, amount in replica.resources.amounts().items() if amount} or {"CPU": LEAST_CPUS}
    bundles = [bundle] * replica.tensor_parallel
    return {"placement_group_bundles": bundles, "placement_group_strategy": "STRICT_PACK"} if len(bundles) > 1 else {}


def gateway_actor_options(resources: Resources) -> dict[str, Any]:
    """Unless a custom resource names their nodes, gateways run on the head, the one node that outlives scaling."""
    return {
        "num_cpus": resources.num_cpus,
        "resources": resources.custom or ON_HEAD,
        "runtime_env": {"env_vars": {**GATEWAY_ENV, **_NO_GPU_ENV}},
    }


def lacking(needs: Resources, resources: Mapping[str, float], num_ranks: int = 1) -> list[str]:
    """What a replica asks for, and is not among these."""
    wanted = needs.amounts()
    return [f"{amount:g} {name}" for name, amount in wanted.items() if resources.get(name, 0) < amount * num_ranks]

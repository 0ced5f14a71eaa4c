"""Build the Serve application. `specdec serve`, `serve run`, `serve deploy` and KubeRay all come through here."""

import dataclasses
import logging
import re
import time
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ApplicationStatusOverview

from deployments.service import placement, serve_patches, versions
from deployments.service.autoscaling import scale_drafts, scale_targets
from deployments.service.coordinator import LiveSettings
from deployments.service.gateway.deployment import Gateway
from deployments.service.lease import LEASE_S
from deployments.service.replica import Blueprint
from deployments.service.serve_replicas import Draft, Target
from deployments.settings.config import Autoscaling, ReplicaConfig, Resources, ServiceConfig, parse_config
from deployments.settings.preflight import link_token
from specdec_core import errors
from specdec_core.models.checkpoint import pin_revision
from specdec_core.models.heads import pin_head
from specdec_core.models.pairing import choose_draft

logger = logging.getLogger("ray.serve")

APP_NAME = "specdec"

# Serve's own limit makes calls wait unseen, health probes too. It is set out of reach, and the gateway refuses instead.
UNLIMITED = 100_000
NUM_FAILED_CHECKS = 3  # in a row, before Serve replaces a replica
NUM_DRAFT_STARTS = 3  # Serve gives up for good after these, and the service would go on without a draft

FIXED_SIZE_INTERVAL_S = 30.0  # between load samples where they decide nothing, unless a new config allows scaling
NO_KEY_WARNING = (
    "specdec has no API key, so it will refuse callers on other machines. The application is built on the cluster, "
    "which does not see the deploying shell's variables: set SPECDEC_API_KEY where Ray's head starts, "
    "or give `api_key` in `args`."
)


def build(args: dict[str, Any]) -> serve.Application:
    """Serve's `import_path`. `args` holds what the config file does."""
    config = parse_config(args)
    if config.runtime == "embedded":
        raise errors.ConfigError("args: runtime: a Serve application runs on Ray; leave this key out")
    serve_patches.check_node()
    if not (config.api_key or config.no_auth):
        logger.warning(NO_KEY_WARNING)
    config = _choose_draft(config)
    # With no commits, a replica that starts after a push to the hub would load other weights.
    return build_from(config.model_copy(update={"target": pin_head(pin_revision(config.target))}))


def build_from(config: ServiceConfig) -> serve.Application:
    """Bind the deployments. A draft that is named here must already have been checked against the target."""
    config, card_share = _share_gpus(_choose_draft(config) if config.draft.model in ("auto", "self") else config)
    settings = LiveSettings(time.time_ns(), config.speculation)
    blueprint = Blueprint(
        config, settings, versions.compatibility_hash(config), versions.code_hash(), link_token(config), card_share
    )
    draft = _draft(blueprint).bind(blueprint) if config.has_own_draft else None
    return _gateway(blueprint).bind(blueprint, _target(blueprint).bind(blueprint, draft))


def explain_failure(status: ApplicationStatusOverview) -> errors.SpecdecError:
    """Find why a deployment failed, which Serve passes on as the text of a replica's traceback."""
    messages = (each.message for each in status.deployments.values() if each.status == "DEPLOY_FAILED")
    text = next(messages, status.message).strip()
    if causes := list(re.finditer(r"^specdec_core\.errors\.(\w+): ", text, re.MULTILINE)):
        kind: type[errors.SpecdecError] = getattr(errors, causes[-1][1], errors.SpecdecError)
        return kind(text[causes[-1].end() :])
    last_line = text.rpartition("\n")[2]
    return errors.Unavailable(f"the service failed to start: {last_line}")


def _choose_draft(config: ServiceConfig) -> ServiceConfig:
    if not config.has_own_draft:
        return config
    choice = choose_draft(config.target.settings(), config.draft.settings())
    if config.draft.model == "auto" or choice.head:
        logger.info(choice.reason)
    return config.model_copy(update={"target": choice.with_head(config.target), "draft": choice.settings(config.draft)})


def _share_gpus(config: ServiceConfig) -> tuple[ServiceConfig, float | None]:
    num_gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0
    pair = config.target, config.draft if config.has_own_draft else None
    target, draft = placement.share_gpus(*pair, num_gpus)
    card_share = config.target.gpu_memory_share if placement.is_card_shared_by_need(*pair, num_gpus) else None
    return config.model_copy(update={"target": target, "draft": draft or config.draft}), card_share


def _gateway(blueprint: Blueprint) -> serve.Deployment:
    config = blueprint.config
    gateway = _deployment(Gateway, config).options(
        ray_actor_options=placement.gateway_actor_options(config.gateway.resources),
        autoscaling_config=_autoscaling(config.gateway.autoscaling),
        max_surge_percent=100 if _has_room_for_one_more(config.gateway.resources) else 0,
        # A check waits in line with the requests, so it is given long. One that finds the process dead fails at once.
        health_check_period_s=config.health.silent_after_s / NUM_FAILED_CHECKS,
        health_check_timeout_s=2 * config.health.silent_after_s,
        user_config={"revision": blueprint.settings.revision, "config": versions.live_config(config)},
    )
    return serve_patches.pin_version(gateway, versions.of_gateway(config))


def _target(blueprint: Blueprint) -> serve.Deployment:
    config = blueprint.config
    scaling: dict[str, Any] = {"policy": {"policy_function": scale_targets}}
    if config.target.autoscaling.min_replicas == 0:
        scaling["initial_replicas"] = 1  # so that a model that cannot load fails the deployment, and not a request
    target = _model_deployment(Target, config, config.target, **scaling)
    has_room = _has_room_for_one_more(config.target.resources, config.target.tensor_parallel)
    surge_percent = 1 if has_room else 0  # Serve rounds this up to one replica
    target = target.options(user_config={}, max_surge_percent=surge_percent, **placement.rank_bundles(config.target))
    return serve_patches.pin_version(target, versions.of_target(config, blueprint.link_token))


def _draft(blueprint: Blueprint) -> serve.Deployment:
    config = blueprint.config
    # Targets hold their leases for `downscale_delay_s` after the draft was last of use, so that wait is over by then.
    scaling: dict[str, Any] = {"policy": {"policy_function": scale_drafts}, "downscale_to_zero_delay_s": LEASE_S}
    replica = config.draft
    if config.target.autoscaling.min_replicas == 0:  # the draft sleeps with the targets
        scaling["initial_replicas"] = replica.autoscaling.min_replicas
        replica = dataclasses.replace(replica, autoscaling=replica.autoscaling.model_copy(update={"min_replicas": 0}))
    draft = _model_deployment(Draft, config, replica, **scaling)
    draft = draft.options(max_constructor_retry_count=NUM_DRAFT_STARTS)
    return serve_patches.pin_version(draft, versions.of_draft(config, blueprint.link_token))


def _model_deployment(cls: type, config: ServiceConfig, replica: ReplicaConfig, **scaling: Any) -> serve.Deployment:
    period_s = config.health.silent_after_s / NUM_FAILED_CHECKS
    return _deployment(cls, config).options(
        ray_actor_options=placement.model_actor_options(replica),
        autoscaling_config=_autoscaling(replica.autoscaling, **scaling),
        health_check_period_s=period_s,
        health_check_timeout_s=period_s,
    )


def _has_room_for_one_more(needs: Resources, num_ranks: int = 1) -> bool:
    """Whether a new replica can start before an old one stops. If not, an update that waited would never end."""
    available = ray.available_resources() if ray.is_initialized() else {}
    return not placement.lacking(needs, available, num_ranks)


def _deployment(cls: type, config: ServiceConfig) -> serve.Deployment:
    return serve.deployment(
        cls,
        max_ongoing_requests=UNLIMITED,
        graceful_shutdown_timeout_s=config.health.drain_s,
        max_constructor_retry_count=1,  # a model that did not load would fail again, minutes later
        logging_config={"enable_access_log": False},
    )


def _autoscaling(wanted: Autoscaling, **extra: Any) -> AutoscalingConfig:
    interval_s = min(max(wanted.upscale_delay_s / 2, 0.5), 10)  # load is sampled at least twice within the delay
    if wanted.min_replicas == wanted.max_replicas:
        interval_s = FIXED_SIZE_INTERVAL_S
    return serve_patches.autoscaling_config(
        interval_s,
        min_replicas=wanted.min_replicas,
        max_replicas=wanted.max_replicas,
        target_ongoing_requests=wanted.sequences_per_replica,
        upscale_delay_s=wanted.upscale_delay_s,
        downscale_delay_s=wanted.downscale_delay_s,
        **extra,
    )

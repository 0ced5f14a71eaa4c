"""Which replicas a new config restarts. Serve would restart them all, so each deployment gets a version of its own.

What is in no version here reaches running replicas: counts through Serve, and the rest through `live_config`.
"""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import deployments
import specdec_core
from deployments.settings.config import ReplicaConfig, ServiceConfig

# These decide a request's tokens, so it must not move between targets that differ in them.
OUTPUT_KEYS = ("model", "revision", "trust_remote_code", "context_length", "dtype", "quantization", "kv_dtype")


def compatibility_hash(config: ServiceConfig) -> str:
    """A gateway works only with targets of the same hash: the same code, and the same model."""
    return _digest(code_hash(), [getattr(config.target, key) for key in OUTPUT_KEYS])


def of_gateway(config: ServiceConfig) -> str:
    placed = (config.gateway.resources, config.state_dir, config.health.silent_after_s)
    return _digest(compatibility_hash(config), config.api.model_dump(), config.target.chat_template, placed)


def of_target(config: ServiceConfig, link_token: str | None) -> str:
    batch = dataclasses.replace(config.batch, max_queued=0)
    draft, scaling = config.draft, config.draft.autoscaling
    lease = (draft.address, draft.model == "none", scaling.min_replicas > 0, scaling.downscale_delay_s)
    return _digest(_of_model(config, config.target, link_token), dataclasses.asdict(batch), lease)


def of_draft(config: ServiceConfig, link_token: str | None) -> str:
    return _of_model(config, config.draft, link_token)


def live_config(config: ServiceConfig) -> dict[str, Any]:
    """What running gateways take up. Serve shows it to whoever asks, so it holds no key."""
    target = {"resources", "autoscaling"}
    parts: Any = {"batch": True, "speculation": True, "health": True, "gateway": True, "target": target}
    return config.model_dump(mode="json", include=parts)


def _of_model(config: ServiceConfig, replica: ReplicaConfig, link_token: str | None) -> str:
    model = dataclasses.asdict(replica) | {"autoscaling": None, "chat_template": None}
    health = (config.health.stuck_after_s, config.health.silent_after_s)
    return _digest(code_hash(), model, config.link, link_token, config.state_dir, health)


@functools.cache
def code_hash() -> str:
    """Changes with any source file, whatever the package's version says."""
    digest = hashlib.sha256()
    for package in (deployments, specdec_core):
        for path in sorted(Path(str(package.__file__)).parent.rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=dict).encode()).hexdigest()[:16]

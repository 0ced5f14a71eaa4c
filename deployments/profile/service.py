"""Starts the service under test, once for each KV precision."""

import dataclasses
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.local.run import run_service
from deployments.profile.client import Endpoint
from deployments.settings.config import ServiceConfig
from deployments.settings.preflight import Progress
from specdec_core.settings import KvDtype


@contextmanager
def own_service(
    config: ServiceConfig, state_dir: str | None, progress: Progress, kv_dtype: KvDtype | None
) -> Iterator[Endpoint]:
    """Run a service. Without `state_dir` its controller starts from nothing, so that no earlier run shapes this one."""
    admin_key = config.admin_key or secrets.token_hex()  # a profile changes settings, which takes the operator
    with tempfile.TemporaryDirectory(prefix="specdec-profile-") as scratch:
        scaling = config.draft.autoscaling
        awake = scaling.model_copy(update={"min_replicas": max(scaling.min_replicas, 1)})  # fixed depths need a draft
        changes = {
            "draft": dataclasses.replace(config.draft, autoscaling=awake),
            "target": dataclasses.replace(config.target, kv_dtype=kv_dtype or config.target.kv_dtype),
            "state_dir": state_dir or scratch,
            "admin_key": admin_key,
        }
        with run_service(config.model_copy(update=changes), progress=progress) as service:
            yield Endpoint(service.http_url, admin_key)

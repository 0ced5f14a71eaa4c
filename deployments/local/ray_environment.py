"""The settings under which a Ray on this machine talks to no other. Apply them before Ray is first imported."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_OUTBOUND = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else a node finds its own address by way of a public DNS server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # a head can report that reports are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else under `uv run` every worker installs the project again
}

# Ray's timers suit a large cluster. Here they would take a share of the cores that run the models.
LOW_IDLE_CPU = {
    "RAY_enable_metrics_collection": "0",  # Ray's own; the service's are at /metrics
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_enable_worker_prestart": "0",  # every process here has its own environment, so spare ones go unused
    "RAY_prestart_worker_first_driver": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}


def keep_ray_local() -> None:
    os.environ.update(NO_OUTBOUND)
    os.environ["RAY_AUTH_MODE"] = "token"  # whoever reaches Ray's ports without it can run code
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.pop("RAY_ADDRESS", None)


@contextmanager
def home_for_ray() -> Iterator[str]:
    """A home folder to start a head in. It asks cloud metadata addresses where it runs, unless it finds this file."""
    with tempfile.TemporaryDirectory(prefix="specdec-ray-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield home


@contextmanager
def moved_home(home: str) -> Iterator[None]:
    """Processes started in here have `home` as theirs, and still find the user's packages, caches and hub token."""
    os.environ["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    users_home, os.environ["HOME"] = os.path.expanduser("~"), home
    try:
        yield
    finally:
        os.environ["HOME"] = users_home

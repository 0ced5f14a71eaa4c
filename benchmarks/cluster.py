"""The tests' Ray cluster of several nodes on this machine, for the benchmarks that need one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from deployments.local import ray_environment
from deployments.service.serve_patches import CLUSTER_ENV
from tests.ray_home import home_for_ray, moved_home

if TYPE_CHECKING:
    from tests.deployments.cluster.harness import Nodes


@contextmanager
def local_cluster(proxy_location: str = "HeadOnly") -> Iterator[tuple["Nodes", Path]]:
    """Its nodes, and a temporary folder. Import Ray only inside, after the variables that keep it local are set."""
    ray_environment.keep_ray_local()
    os.environ.update(CLUSTER_ENV)
    with tempfile.TemporaryDirectory() as folder, home_for_ray() as home, moved_home(home):
        from tests.deployments.cluster.harness import running_cluster

        with running_cluster(proxy_location) as nodes:
            yield nodes, Path(folder)


def tiny_pair(folder: Path) -> tuple[str, str]:
    """A target and a draft, each two layers of random weights."""
    from tests import tiny

    return tiny.save(tiny.build(), folder / "target"), tiny.save(tiny.disturbed(tiny.build()), folder / "draft")

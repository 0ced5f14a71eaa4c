"""A target's other ranks, as actors in the bundles of its placement group. Ray ends them along with the replica."""

from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.service import placement
from deployments.settings.config import ReplicaConfig


class Rank:
    def follow(self, folder: Path, rank: int) -> None:
        from specdec_core.loading.parallel.follower import follow

        follow(folder, rank)
        ray.actor.exit_actor()


class RankActor:
    """Implements `RankProcess`."""

    def __init__(self, config: ReplicaConfig, group: Any, folder: Path, rank: int) -> None:
        options = placement.model_actor_options(config)  # and the rest of the replica's environment, by inheritance
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
        self._actor = ray.remote(Rank).options(**options, scheduling_strategy=strategy).remote()
        self._end = self._actor.follow.remote(folder, rank)

    def poll(self) -> bool | None:
        return True if ray.wait([self._end], timeout=0)[0] else None

    def kill(self) -> None:
        ray.kill(self._actor)

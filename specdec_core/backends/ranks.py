"""The collectives of tensor parallelism: gloo on CPUs, NCCL on GPUs. All ranks are on one machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from specdec_core.backends import rank_sockets
from specdec_core.models.sharding import Shard

TIMEOUT = timedelta(minutes=30)  # for a rank that is still loading; a service replaces a stuck replica far sooner


class Ranks:
    """One rank's process group. It is not torch's default group, of which a process can have only one."""

    def __init__(self, shard: Shard, folder: Path) -> None:
        """Returns once all ranks have come with the same folder."""
        self.shard = shard
        self._is_alone = False
        self._store = dist.FileStore(str(folder / "store"), shard.size)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], TIMEOUT
        options._threads = 1
        self._groups: dict[str, Any] = {"cpu": dist.ProcessGroupGloo(self._store, shard.rank, shard.size, options)}
        self._sockets = rank_sockets.RankSockets(shard, folder, lambda: self.all_reduce(torch.zeros(1)))

    def all_gather(self, part: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Each rank's [rows, n], side by side as [rows, size * n]."""
        (num_rows, width), size = part.shape, self.shard.size
        out = part.new_empty(num_rows, size * width) if out is None else out
        if self._is_alone:
            return out.copy_(part.repeat(1, size))
        if num_rows:
            stacked = out.view(size, 1, width) if num_rows == 1 else part.new_empty(size, num_rows, width)
            own, everyones = part.contiguous().view(-1), stacked.view(-1)
            if own.is_cpu and 0 < own.nbytes <= rank_sockets.MAX_BYTES:
                self._sockets.gather(_bytes(own), _bytes(everyones).reshape(size, -1))
            else:
                self._group(own)._allgather_base(everyones, own).wait()
            if num_rows > 1:
                out.view(num_rows, size, width).copy_(stacked.transpose(0, 1))
        return out

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sum over all ranks, in place."""
        if not self._is_alone:
            self._group(x).allreduce([x]).wait()
        return x

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Skip all collectives, so that a trial can fail on one rank without leaving the others waiting.

        Meanwhile a gather repeats this rank's part, and a sum changes nothing.
        """
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def all_min(self, number: int) -> int:
        """The smallest of all ranks' numbers."""
        return int(self.all_gather(torch.tensor([[number]])).min())

    def close(self) -> None:
        """Leave the group. Ranks that are waiting for this one then fail."""
        if "cuda" in self._groups:
            self._groups["cuda"].abort()
        self._groups.clear()
        self._sockets.close()

    def _group(self, x: torch.Tensor) -> Any:
        if x.is_cuda and "cuda" not in self._groups:
            store = dist.PrefixStore("nccl", self._store)
            self._groups["cuda"] = dist.ProcessGroupNCCL(
                store, self.shard.rank, self.shard.size, dist.ProcessGroupNCCL.Options()
            )
        return self._groups[x.device.type]


def _bytes(x: torch.Tensor) -> np.ndarray:
    return x.view(torch.uint8).numpy()

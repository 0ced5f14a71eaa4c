"""What this machine has, and memory taken straight from the operating system."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

HUGE_PAGE = 2 << 20
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cpuinfo(*keys: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() in keys:
                return value.strip()
    return platform.processor() or platform.machine()


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, since a limit on any of them binds.

    Version 2 has one tree, which names no controller. Version 1 has a tree for each.
    """
    for line in _words(OWN_CGROUPS, "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            yield from (CGROUP_ROOT / (controllers and controller) / each for each in (group, *group.parents))


def _words(file: Path, separator: str | None = None) -> list[str]:
    try:
        return file.read_text().strip().split(separator)
    except OSError:
        return []


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit. "max" and -1 stand for none."""
    for folder in _cgroups(controller):
        words = [word for name in names for word in _words(folder / name)]
        if words and all(word.isdecimal() for word in words):
            yield [int(word) for word in words]


def processor_features() -> str:
    return _cpuinfo("flags", "Features")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _cpuinfo("model name")


def num_cores() -> int:
    """The physical cores that this process may use."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([*limits, *(math.ceil(quota_us / period_us) for quota_us, period_us in quotas)])


def free_host_bytes() -> int:
    in_use = psutil.Process().memory_info().rss
    limits = _limits("memory", "memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(limit - in_use for (limit,) in limits)])


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A host tensor that takes memory only where it is written, in huge pages: they stream faster."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    start = -data.data_ptr() % HUGE_PAGE
    if sys.platform == "linux":
        # A huge page for each tail too would double the memory of a model with many small experts.
        whole_bytes = size // HUGE_PAGE * HUGE_PAGE
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, whole_bytes)
            memory.madvise(mmap.MADV_NOHUGEPAGE, start + whole_bytes)
    return data[start : start + size].view(dtype).view(shape)


def discard(tensor: torch.Tensor) -> None:
    """Give a dead tensor's memory back now. One mapped from a checkpoint would stay until the whole file goes."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and size > 0 and tensor.is_contiguous():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)

"""Tells whether a target and its draft compute on the same cores or the same card."""

import hashlib
import os
import socket
from pathlib import Path

import torch

from specdec_core.backends.hardware import num_cores
from specdec_core.proto import draft_link_pb2 as wire

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the same in all containers of one Linux machine
SHARED_GPU_CONTENTION = 1.3  # a first guess, which trials of running ahead then measure


def placement(device: torch.device, num_threads: int) -> wire.Placement:
    """Where this process runs its model."""
    if device.type == "cuda":
        return wire.Placement(device_id=str(torch.cuda.get_device_properties(device).uuid))
    machine = BOOT_ID.read_text() if BOOT_ID.exists() else socket.gethostname()
    return wire.Placement(
        device_id=hashlib.sha256(machine.encode()).hexdigest()[:32],
        cores=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0],
        num_cores=num_cores(),
        num_threads=num_threads,
    )


def contention(target: wire.Placement, draft: wire.Placement) -> float:
    """How much slower the two are expected to run while both do."""
    if target.device_id != draft.device_id:
        return 1.0
    if not target.cores:
        return SHARED_GPU_CONTENTION
    if not set(target.cores) & set(draft.cores):
        return 1.0
    return max(1.0, (target.num_threads + draft.num_threads) / max(target.num_cores, draft.num_cores))

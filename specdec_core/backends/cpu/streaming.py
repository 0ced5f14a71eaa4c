"""Streams experts from disk: each is read when the router chooses it.

Plain numbers are read by the kernels' own threads, a panel at a time, and used while they are in the processor's
cache. Quantised ones are read and packed whole, before their first product.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.backends.cpu.callbacks import Callbacks
from specdec_core.backends.cpu.packing import PANEL, Allocate, PackedMatrix, own_memory
from specdec_core.backends.expert_cache import Expert, ExpertCache
from specdec_core.errors import ModelError
from specdec_core.weights import disk
from specdec_core.weights.interface import Weights

Pack = Callable[[str, Allocate], PackedMatrix]


class Streamer:
    """Holds the open files and the scratch memory for all streamed experts of one model."""

    def __init__(self, cache: ExpertCache, weights: Weights, pack: Pack, callbacks: Callbacks) -> None:
        self.cache, self.weights, self.pack, self._callbacks = cache, weights, pack, callbacks
        self.scratch = torch.empty(0, dtype=torch.uint8)  # for a lazy expert that the cache does not keep
        self.failed_file = (ctypes.c_long * 2)()  # its descriptor, and the errno or -1 for an early end
        self.templates: dict[object, structs.Matrix] = {}  # by shape and dtype
        self._files: dict[Path, int] = {}
        self._in_use: list[Any] = []
        callbacks.checks.append(self._check)

    def layer(self, prefix: str, names: Sequence[str], own: range, slots: ctypes.Array) -> int | None:
        """The layer's `fetch` callback, which points `slots` at the experts that are wanted."""
        prefixes = {index: f"{prefix}experts.{index}." for index in own}
        is_plain = all(self._is_plain(each + name) for each in prefixes.values() for name in names)
        kind = _LazyExpert if is_plain else _PackedExpert
        experts: dict[int, Expert] = {}
        for index, each in prefixes.items():
            experts[index] = kind(self, each, names, slots[index], like=experts.get(own[0]))

        def fetch(wanted: Any, count: int) -> int:
            self._in_use = []
            self._in_use = self.cache.fetch([experts[index] for index in wanted[:count]])
            return len(self._in_use)

        return self._callbacks.pointer(structs.FETCH, fetch)

    def descriptor(self, path: Path) -> int:
        if path not in self._files:
            self._files[path] = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._files[path])
        return self._files[path]

    def _is_plain(self, name: str) -> bool:
        extent = self.weights.extent(name)
        return extent is not None and extent.is_plain and f"{name}.bias" not in self.weights

    def _check(self) -> None:
        descriptor, code = self.failed_file
        if code:
            self.failed_file[1] = 0
            self.cache.clear()
            path = next(path for path, each in self._files.items() if each == descriptor)
            cause = os.strerror(code) if code > 0 else "the file has been cut short"
            raise ModelError(f"Cannot read an expert from {path.name}: {cause}.")


class _PackedExpert:
    """Read and packed whole when it is fetched."""

    is_lazy = False

    def __init__(self, streamer: Streamer, prefix: str, names: Sequence[str], slot: structs.Mlp, like: Any) -> None:
        self._pack, self._prefix, self._names, self._slot = streamer.pack, prefix, names, slot
        self.num_bytes: int = like.num_bytes if like else sum(each.num_bytes for each in self.read(keeps=False))

    def read(self, *, keeps: bool) -> list[PackedMatrix]:
        matrices = [self._pack(self._prefix + name, own_memory) for name in self._names]
        for name, matrix in zip(self._names, matrices, strict=True):
            setattr(self._slot, name, matrix.struct)
        return matrices


class _LazyExpert:
    """Only given memory when it is fetched. The kernels read each panel just before they multiply by it."""

    is_lazy = True

    def __init__(self, streamer: Streamer, prefix: str, names: Sequence[str], slot: structs.Mlp, like: Any) -> None:
        self._streamer, self.num_bytes, self._stored_bytes = streamer, 0, 0
        self._matrices: list[tuple[structs.Matrix, int]] = []  # and where each starts in the expert's memory
        for name in names:
            extent, shape = streamer.weights.extent(prefix + name), streamer.weights.shape(prefix + name)
            assert extent
            if (shape, extent.dtype) not in streamer.templates:
                streamer.templates[shape, extent.dtype] = streamer.pack(prefix + name, own_memory).struct
            setattr(slot, name, streamer.templates[shape, extent.dtype])
            w = getattr(slot, name)
            w.file, w.file_offset = streamer.descriptor(extent.path), extent.offset
            w.failed_file = library.address(streamer.failed_file)
            self._matrices.append((w, self.num_bytes))
            self.num_bytes += -(-w.num_outputs // PANEL) * w.panel_bytes
            self._stored_bytes += shape[0] * shape[1] * extent.dtype.itemsize
        if self.num_bytes > len(streamer.scratch):
            streamer.scratch = own_memory(self.num_bytes)

    def read(self, *, keeps: bool) -> torch.Tensor:
        memory = own_memory(self.num_bytes) if keeps else self._streamer.scratch
        address = memory.data_ptr()
        for w, start in self._matrices:
            w.panels, w.is_unread = address + start, True
        disk.count_read(self._stored_bytes)
        return memory

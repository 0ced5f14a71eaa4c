"""Callbacks from the kernels into Python. An exception cannot cross C, so it is kept until the call has returned."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from specdec_core.backends.cpu import structs
from specdec_core.backends.ranks import Ranks

_ANY_MEMORY = ctypes.c_char * 2**40  # one type for all sizes, since ctypes keeps every array type that it makes


class Callbacks:
    def __init__(self) -> None:
        self.checks: list[Callable[[], None]] = []  # each raises for a failure that C has noted
        self._error: BaseException | None = None
        self._pointers: list[Any] = []

    def pointer(self, signature: Any, function: Callable[..., int | None]) -> int | None:
        """A C pointer to `function`. After one callback has failed, all return 0 until the next `check`."""

        def guarded(*arguments: Any) -> int:
            try:
                return 0 if self._error else function(*arguments) or 0
            except BaseException as error:
                self._error = error
                return 0

        self._pointers.append(signature(guarded))
        return ctypes.cast(self._pointers[-1], ctypes.c_void_p).value

    def check(self) -> None:
        """Raise what went wrong in the last call. Call this before any result of the kernels is used."""
        error, self._error = self._error, None
        for check in self.checks:
            check()
        if error:
            raise error

    def view_ranks(self, ranks: Ranks) -> structs.Ranks:
        def gather(part: int, stride: int, whole: int, num_rows: int, width: int) -> None:
            rows = _floats(part, (num_rows - 1) * stride + width).as_strided((num_rows, width), (stride, 1))
            ranks.all_gather(rows, _floats(whole, num_rows * width * ranks.shard.size).view(num_rows, -1))

        def add_up(x: int, count: int) -> None:
            ranks.all_reduce(_floats(x, count))

        return structs.Ranks(self.pointer(structs.GATHER, gather), self.pointer(structs.SUM, add_up), ranks.shard.size)


def _floats(address: int, count: int) -> torch.Tensor:
    return torch.frombuffer(_ANY_MEMORY.from_address(address), dtype=torch.float32, count=count)

"""The kernels built for Arm and run under qemu, behind the same `address` and `call` as the real library.

Each buffer gets a twin in a shared file. All are copied there before a call, and back after it.
"""

import contextlib
import ctypes
import mmap
import subprocess
from pathlib import Path

import torch

from specdec_core.backends.cpu import library

BASE, SIZE, NUM_ARGUMENTS = 0x3000_0000_0000, 1 << 30, 8


def build(compiler, folder):
    sources, program = [Path(__file__).with_suffix(".c"), *library.SOURCES.glob("kernels_*.c")], folder / "kernels"
    library.compile_and_link([*compiler, *library.FLAGS, f"-I{library.SOURCES}"], sources, program, "-static")
    return program


class Emulator:
    def __init__(self, process, memory):
        self.instruction_set = process.stdout.readline().strip()
        self._process = process
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._twins = {}  # (address, size) -> (offset, the buffer, which is thus kept alive)
        self._end = 0

    def address(self, buffer):
        if buffer is None:
            return None
        is_tensor = isinstance(buffer, torch.Tensor)
        key = (buffer.data_ptr(), buffer.nbytes) if is_tensor else (ctypes.addressof(buffer), ctypes.sizeof(buffer))
        if key not in self._twins:
            self._twins[key] = self._end, buffer
            self._end += key[1] + -key[1] % 64
            assert self._end <= SIZE
        return BASE + self._twins[key][0]

    def call(self, name, *arguments):
        words = [each if isinstance(each, int) else self.address(each) or 0 for each in arguments]
        before = {key: ctypes.string_at(*key) for key in self._twins}
        for key, (offset, _) in self._twins.items():
            ctypes.memmove(self._start + offset, before[key], key[1])
        print(name, *words, *[0] * (NUM_ARGUMENTS - len(words)), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"
        for key, (offset, _) in self._twins.items():  # only what changed, since buffers may overlap
            if (after := ctypes.string_at(self._start + offset, key[1])) != before[key]:
                ctypes.memmove(key[0], after, key[1])


@contextlib.contextmanager
def running(program, folder):
    with (folder / "memory").open("w+b") as file:
        file.truncate(SIZE)
        memory = mmap.mmap(file.fileno(), SIZE)
        command = ["qemu-aarch64", "-cpu", "max", program, file.name, str(BASE), str(SIZE)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield Emulator(process, memory)

"""Small gathers among the ranks of one machine, over Unix sockets.

A decode step makes four in each layer. In gloo each one passes through sleeping threads, which can take a millisecond.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import numpy as np

from specdec_core.models.sharding import Shard

MAX_BYTES = 64 << 10  # of one rank's part. Two fit in a socket's buffer, so no send waits for a rank that is sending
SPIN_S = 0.003  # the ranks do equal work, so the others are seldom later than this
CONNECT_TIMEOUT_S = 60


class RankSockets:
    def __init__(self, shard: Shard, folder: Path, wait_for_all: Callable[[], object]) -> None:
        self._rank = shard.rank
        self._peers: dict[int, socket.socket] = {}
        with socket.create_server(str(folder / f"rank{shard.rank}"), family=socket.AF_UNIX) as server:
            server.settimeout(CONNECT_TIMEOUT_S)
            wait_for_all()
            for rank in range(shard.rank):
                self._peers[rank] = peer = socket.socket(socket.AF_UNIX)
                peer.connect(str(folder / f"rank{rank}"))
                peer.sendall(bytes([shard.rank]))
            for _ in range(shard.rank + 1, shard.size):
                peer = server.accept()[0]
                self._peers[int.from_bytes(peer.recv(1))] = peer
        for peer in self._peers.values():
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MAX_BYTES)

    def gather(self, part: np.ndarray, parts: np.ndarray) -> None:
        """Fill `parts`, which is [rank, byte], from each rank's `part`."""
        for peer in self._peers.values():
            peer.sendall(part.data)
        parts[self._rank] = part
        for rank, peer in self._peers.items():
            _receive(peer, parts[rank].data)

    def close(self) -> None:
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # which also wakes a thread of ours that waits
            peer.close()


def _receive(peer: socket.socket, rest: memoryview) -> None:
    spin_until_s = monotonic() + SPIN_S
    while rest:
        try:
            count = peer.recv_into(rest, 0, socket.MSG_DONTWAIT if monotonic() < spin_until_s else 0)
        except BlockingIOError:
            os.sched_yield()
            continue
        if not count:
            raise ConnectionResetError("a rank has ended")
        rest = rest[count:]

"""A rank other than the first: python -m specdec_core.loading.parallel.follower FOLDER RANK"""

import contextlib
import logging
import os
import shutil
import sys
from multiprocessing.connection import Client, Connection
from pathlib import Path

from specdec_core.backends.ranks import Ranks
from specdec_core.errors import Overloaded
from specdec_core.loading.parallel import messages
from specdec_core.loading.selftest import describe
from specdec_core.loading.target import load_target
from specdec_core.models.sharding import Shard

logger = logging.getLogger(__name__)

SOCKET = "calls"


def follow(folder: Path, rank: int) -> None:
    """Returns once rank 0 has gone, or after telling it why this one cannot go on."""
    with Client(str(folder / SOCKET)) as leader:
        try:
            _serve(leader, folder, rank)
        except (EOFError, ConnectionError):
            shutil.rmtree(folder, ignore_errors=True)  # rank 0 may have been killed
        except Exception as error:
            logger.exception("Rank %d failed", rank)
            with contextlib.suppress(OSError):
                leader.send_bytes(f"rank {rank}: {describe(error)}".encode())


def _serve(leader: Connection, folder: Path, rank: int) -> None:
    settings = messages.decode_settings(leader.recv_bytes())
    runners = load_target(settings, Ranks(Shard(rank, settings.tensor_parallel), folder)).runners
    while True:
        for index, method, arguments in messages.decode_calls(leader.recv_bytes()):
            with contextlib.suppress(Overloaded):  # as rank 0 finds, from the same state
                getattr(runners[index], method)(*arguments)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # a collective that was cut off would hold up an orderly end

"""A rank other than the first: python -m specdec_core.loading.parallel.follower FOLDER RANK"""

import contextlib
import json
import logging
import os
import shutil
import sys
from multiprocessing.connection import Client, Connection
from pathlib import Path

from specdec_core.backends.ranks import Ranks
from specdec_core.loading.selftest import describe
from specdec_core.loading.target import load_target
from specdec_core.models.sharding import Shard
from specdec_core.runner.replication import repeat_calls
from specdec_core.settings import ModelSettings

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
    settings = ModelSettings(**json.loads(leader.recv_bytes()))
    runners = load_target(settings, Ranks(Shard(rank, settings.tensor_parallel), folder)).runners
    while True:
        repeat_calls(leader.recv_bytes(), runners)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # a collective that was cut off would hold up an orderly end

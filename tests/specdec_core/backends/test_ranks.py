import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from specdec_core.backends.rank_sockets import MAX_BYTES
from specdec_core.backends.ranks import Ranks
from specdec_core.models.sharding import Shard

SIZE = 3


@pytest.fixture
def ranks():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(SIZE) as threads:  # a socket's path must be short
        group = list(threads.map(lambda rank: Ranks(Shard(rank, SIZE), Path(folder)), range(SIZE)))
        yield group
        for each in group:
            each.close()


def test_gathers_in_a_row_give_every_rank_all_parts_on_both_sides_of_the_sockets_limit(ranks):
    shapes = [(1, 1), (5, 7), *[(1, MAX_BYTES // 4)] * 20, (1, MAX_BYTES // 4 + 1), (3, MAX_BYTES), (0, 4), (2, 3)]
    wholes = [
        torch.randn(num_rows, SIZE * width, generator=torch.Generator().manual_seed(seed)).to(dtype)
        for seed, (num_rows, width) in enumerate(shapes)
        for dtype in (torch.float32, torch.bfloat16)
    ]

    def gather_all(rank):
        return [ranks[rank].all_gather(whole.tensor_split(SIZE, dim=1)[rank]) for whole in wholes]

    with ThreadPoolExecutor(SIZE) as threads:
        for gathered in threads.map(gather_all, range(SIZE)):
            assert all(map(torch.equal, gathered, wholes))


def test_a_gather_fails_when_another_rank_goes(ranks):
    with ThreadPoolExecutor(SIZE) as threads:
        waiting = [threads.submit(each.all_gather, torch.ones(1, 4)) for each in ranks[:-1]]
        ranks[-1].close()
        assert all(isinstance(each.exception(), ConnectionError) for each in waiting)

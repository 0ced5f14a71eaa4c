"""How fast paths are tried at load. Plain torch stands in for the kernels, so none of this needs Triton."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from specdec_core.backends import attention
from specdec_core.backends.cuda import graphs, load
from specdec_core.backends.cuda.load import FastPath
from specdec_core.backends.eager import matrices
from specdec_core.backends.ranks import Ranks
from specdec_core.loading import gpu
from specdec_core.models.families import spec_of
from specdec_core.models.sharding import Shard
from tests import families, tiny
from tests.specdec_core.backends.cuda.test_graphs import info_of, network_of

CPU = torch.device("cpu")


def notes_with(monkeypatch, network, *paths):
    monkeypatch.setattr(gpu, "fast_paths", lambda *_: paths)
    return list(gpu.choose_kernels(network, info_of(1024)))


def without_window(batch, layer, queries, keys, values, scale, window):
    return attention.attend(batch, layer, queries, keys, values, scale, 0)


def with_one_block_of_keys(batch, layer, queries, keys, values, scale, window):
    return attention.attend(batch, layer, queries, keys, values, scale, 64)


@pytest.mark.parametrize("wrong", [without_window, with_one_block_of_keys])
def test_the_trial_reads_past_a_window_and_past_a_block_of_keys(monkeypatch, tmp_path, wrong):
    network = network_of(tiny.save(tiny.build("mistral", sliding_window=800, num_hidden_layers=1), tmp_path), CPU)
    (note,) = notes_with(monkeypatch, network, FastPath("attention", "attend", lambda: wrong))
    assert "attention is off" in note and network.builder.loader.kernels.attend is attention.attend


def test_a_library_path_falls_back_to_the_kernel_under_it_and_needs_that_one(monkeypatch):
    def kernel(*arguments):
        return matrices.multiply(*arguments)

    def broken():
        raise ImportError("no such library")

    good, bad = FastPath("good", "multiply", lambda: kernel), FastPath("bad", "multiply", broken)
    for paths, kept in (((good, bad), kernel), ((bad, good), matrices.multiply)):
        network = network_of(families.saved("llama"), CPU)
        assert len(notes_with(monkeypatch, network, *paths)) == 1 and network.builder.loader.kernels.multiply is kept


@pytest.mark.parametrize(
    ("generation", "dtype", "libraries"),
    [
        (7, torch.float16, 1),
        (8, torch.bfloat16, 2),
        (9, torch.bfloat16, 3),
        (9, torch.float32, 1),
        (12, torch.bfloat16, 2),
    ],
)
def test_a_library_is_tried_only_where_it_runs_without_a_synchronisation(monkeypatch, generation, dtype, libraries):
    monkeypatch.setattr(load, "_generation", lambda device: generation)
    paths = load.fast_paths(spec_of({"model_type": "qwen3_moe"}), dtype, CPU)
    tried = {path.title.removesuffix(" in prefill") for path in paths if path.title.endswith(" in prefill")}
    assert tried == set(["cuBLAS", "flash attention", "grouped_mm"][:libraries])


def test_a_failure_on_one_rank_turns_the_path_off_on_all_and_leaves_none_waiting(tmp_path):
    def rank(index):
        ranks, outcomes = Ranks(Shard(index, 2), tmp_path), []
        for failing_rank in (1, None):
            try:
                with gpu._on_all_ranks(ranks), gpu._without_collectives(ranks):
                    if index == failing_rank:
                        raise RuntimeError("out of memory")
                    ranks.all_reduce(torch.ones(1))
                outcomes.append("on")
            except Exception as error:
                outcomes.append(str(error))
        return ranks, outcomes

    with ThreadPoolExecutor(2) as pool:
        groups, outcomes = zip(*pool.map(rank, range(2)), strict=True)
    for ranks in groups:
        ranks.close()
    assert outcomes == (["it failed on another rank", "on"], ["out of memory", "on"])


def test_nothing_is_collected_during_a_capture_and_a_thread_releases_only_its_own_graphs():
    collecting, cuda = [], {name: mock.MagicMock() for name in ("graph_pool_handle", "Stream", "current_stream")}
    cuda |= dict.fromkeys(("stream", "graph"), lambda *_, **__: contextlib.nullcontext())
    own, foreign = mock.Mock(), mock.Mock()
    with mock.patch.multiple(torch.cuda, CUDAGraph=mock.Mock(side_effect=[own, foreign]), **cuda):
        record = graphs.GraphRecorder()
        record(lambda: collecting.append(gc.isenabled()))
        (other := threading.Thread(target=record, args=[lambda: None])).start()
        other.join()
    graphs.release_graphs()
    assert collecting == [True, False] and gc.isenabled()  # the warm-up, then the capture
    assert own.reset.called and not foreign.reset.called

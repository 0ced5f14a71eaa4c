"""Targets on several gloo ranks, each a process."""

import asyncio
import os
import pickle
import signal
from unittest.mock import Mock

import psutil
import pytest
import torch

from specdec_core.errors import ModelError, Unavailable
from specdec_core.loading.load import load_runner
from specdec_core.loading.parallel.leader import Followers
from specdec_core.models.checkpoint import fetch
from specdec_core.models.sharding import Shard
from specdec_core.runner.interface import ForwardInput, Leaf
from specdec_core.runner.replication import ReplicatedRunner, repeat_calls
from specdec_core.settings import ModelSettings
from specdec_core.weights import disk
from specdec_core.weights.load import open_shard
from tests import families, gguf_files, pair, tiny
from tests.families import ask, prompt, running
from tests.networks import TEXT

slow = pytest.mark.slow


def followers():
    return [each for each in psutil.Process().children() if "parallel.follower" in " ".join(each.cmdline())]


def logits_of(runner):
    runner.open("a")
    runner.open("b")
    first = runner.forward([ForwardInput("a", TEXT[:35], 35), ForwardInput("b", [258, 0], 2)]).logits
    leaves = [Leaf(1, 9)] * runner.takes_leaves
    second = runner.forward([ForwardInput("a", TEXT[35:38], 3, 2, leaves=leaves)]).logits
    runner.truncate("a", 36)
    return torch.cat([first, second, runner.forward([ForwardInput("a", [5]), ForwardInput("b", [6], 0)]).logits])


@pytest.mark.parametrize(
    ("family", "form", "size", "settings"),
    [
        ("qwen3_5_moe", "Q8_0", 2, {}),
        pytest.param("gemma4_moe", None, 2, {"quantization": "int4", "expert_cache_mb": 0.01}, marks=slow),
        pytest.param("gemma4", "F16", 2, {}, marks=slow),
        pytest.param("gpt2", None, 2, {}, marks=slow),
        pytest.param("granite", None, 2, {}, marks=slow),
        pytest.param("qwen3_5", None, 4, {}, marks=slow, id="fewer KV heads than ranks"),
        pytest.param("qwen3_5_moe", None, 2, {"kernel": "torch"}, marks=slow),
        pytest.param("gemma4_moe", None, 2, {"kernel": "torch"}, marks=slow),
    ],
    ids=str,
)
def test_ranks_give_the_logits_of_one_process_and_on_the_native_path_the_same_bits(
    tmp_path, family, form, size, settings
):
    model = gguf_files.save(gguf_files.original(family), tmp_path / "m.gguf", form) if form else families.saved(family)
    expected = logits_of(load_runner(pair.settings(model, device="cpu", **settings)))
    others = Followers(pair.settings(model, device="cpu", tensor_parallel=size, **settings))
    try:
        runner = others.load().model
        assert runner.info.num_ranks == size and runner.info.is_batch_invariant == ("kernel" not in settings)
        torch.testing.assert_close(
            logits_of(runner), expected, rtol=0, atol=0 if runner.info.is_batch_invariant else 1e-4
        )
    finally:
        others.close()
    assert not followers()


def test_calls_reach_a_rank_as_they_were_made_and_nothing_is_unpickled():
    peers, follower, hidden = Mock(), Mock(), torch.randn(2, 8).bfloat16()
    runner = ReplicatedRunner(peers, 1, Mock())
    runner.truncate("a\n", 3, Leaf(0, 7))
    runner.forward([ForwardInput("a", (5, 6), 2, 1, hidden, [Leaf(0, 7)])])
    repeat_calls(b"\n".join(call.args[0] for call in peers.queue.call_args_list), [None, follower])
    name, length, leaf = follower.truncate.call_args.args
    [[received]] = follower.forward.call_args.args
    assert (name, length, leaf.token_id, received.token_ids, received.leaves[0].token_id) == ("a\n", 3, 7, [5, 6], 7)
    assert torch.equal(received.hidden, hidden)
    for data in (pickle.dumps([(0, "close", ("a",))]), b'[0, "__init__", []]'):
        with pytest.raises(ValueError):
            repeat_calls(data, [follower])


def test_a_rank_reads_only_its_own_slice():
    spec, weights = open_shard(fetch(ModelSettings(model=families.saved("llama"))), "none", Shard(1, 2))
    for name in ("query", "key", "output", "gate", "down"):
        before = disk.bytes_read()
        own = weights.read(f"layers.0.{name}")
        assert disk.bytes_read() - before == own.nbytes
        whole = families.open_folder(families.saved("llama")).read(f"layers.0.{name}")
        assert torch.equal(own, whole[len(whole) // 2 :])
    assert spec.layers[0].mixer.num_heads == 2


def test_a_size_that_does_not_divide_the_model_is_refused_from_its_config_with_those_that_do(tiny_target):
    with pytest.raises(ModelError, match=r"among 3 ranks: it has 4 heads\. tensor_parallel may be 1, 2, 4\."):
        fetch(ModelSettings(model=tiny_target, tensor_parallel=3), weights=False)


@slow
async def test_a_draft_serves_ranks_and_a_dead_rank_ends_them_all(tiny_target, tiny_draft):
    async with running(tiny_target, tiny_draft, tensor_parallel=4) as worker:
        answers = await asyncio.gather(*(ask(worker, prompt(20), 24, depth, ("model",)) for depth in (0, 3, None)))
        assert [each.token_ids for each in answers] == [tiny.reference_greedy(tiny_target, prompt(20), 24)] * 3
        assert answers[1].num_accepted

        os.kill(followers()[0].pid, signal.SIGKILL)
        await pair.until(lambda: worker.snapshot().fault == "a rank has ended")
        with pytest.raises(Unavailable, match="a rank has ended"):
            await ask(worker, prompt(5), 4, 0)
        assert not followers()


@slow
def test_a_rank_that_cannot_load_says_why(tmp_path):
    folder = tiny.save(tiny.build(), tmp_path)
    broken = torch.ones(64, 64)
    broken[-1] = torch.nan  # in the second rank's slice alone
    families.add_tensors(folder, {"model.layers.1.self_attn.o_proj.weight": broken})
    with pytest.raises(ModelError, match=r"rank 1: layers\.1\.output cannot be quantised"):
        Followers(pair.settings(folder, device="cpu", tensor_parallel=2, quantization="int8")).load()
    assert not followers()

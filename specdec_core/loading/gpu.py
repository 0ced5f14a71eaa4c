"""Turns a GPU's fast paths on at load. Each must first give the logits that plain torch gives, on the real weights."""

import contextlib
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from specdec_core.backends.cuda.graphs import GraphedNetwork, Record
from specdec_core.backends.cuda.load import fast_paths
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.eager.kernels import Kernels
from specdec_core.backends.interface import Network
from specdec_core.backends.kv_cache import PAGE_SIZE, KvCache
from specdec_core.backends.network import Transformer
from specdec_core.backends.ranks import Ranks
from specdec_core.loading.selftest import TOLERANCES, Mismatch, describe, opened, row_errors
from specdec_core.runner.interface import ForwardInput, RunnerInfo
from specdec_core.runner.paged import PagedRunner

logger = logging.getLogger(__name__)

TRIAL_ID, SHORT_ID = "trial", "short trial"
TRIAL_CHUNK = 400  # wide enough for the libraries that prefill uses
TRIAL_LENGTH = 700  # two chunks, and enough keys that attention splits them
MAX_TRIAL_WINDOW = 4096  # the text also passes the edge of any sliding window up to this size
TRIAL_STATES = 16  # recurrent states that the trial's runner has room for
TRIAL_ROWS = 4  # of logits, from each sequence in each forward


def choose_kernels(network: Transformer, info: RunnerInfo) -> Iterator[str]:
    """Try each fast kernel and keep those that pass on every rank. Yields a note for each that stays off."""
    builder = network.builder
    assert isinstance(builder, EagerBuilder)
    kernels, failed_fields = builder.loader.kernels, set()
    windows = [shape.window for shape in network.kv_shapes if shape.window <= MAX_TRIAL_WINDOW]
    length = min(TRIAL_LENGTH + max(windows, default=0), info.context_length)
    page_bytes = sum(shape.page_bytes(info.kv_dtype) for shape in network.kv_shapes)
    budget_bytes = 2 * (length // PAGE_SIZE + 4) * page_bytes + TRIAL_STATES * network.state_bytes
    runner = PagedRunner(network, info, builder.device, budget_bytes, prefix_cache=False)
    with _without_collectives(builder.ranks):
        expected = trial_logits(runner, length)
    for path in fast_paths(network.spec, builder.loader.dtype, builder.device):
        if path.field in failed_fields:
            continue
        previous = getattr(kernels, path.field)
        try:
            with _on_all_ranks(builder.ranks), _without_collectives(builder.ranks):
                setattr(kernels, path.field, (path.load_for_trial or path.load)())
                _compare(trial_logits(runner, length), expected, info)
            setattr(kernels, path.field, path.load())
        except Exception as error:  # Triton may be missing, find no C compiler or not know the card
            setattr(kernels, path.field, previous)
            failed_fields.add(path.field)
            yield off_note(f"fast kernel for {path.title} is", error)


def can_graph(network: Network) -> bool:
    """Whether a forward never reads its data on the host, which a graph could not replay."""
    builder = getattr(network, "builder", None)
    if not isinstance(builder, EagerBuilder) or builder.has_separate_experts:
        return False
    fast, plain = builder.loader.kernels, Kernels()
    has_recurrence = type(fast.recurrence) is not type(plain.recurrence) or not network.state_bytes
    return fast.attend is not plain.attend and fast.multiply is not plain.multiply and has_recurrence


def capture(
    runner: Any, cache: KvCache, info: RunnerInfo, record: Record, trial: Callable[[], torch.Tensor], what: str
) -> list[str]:
    """Capture graphs of a runner's network, and check each of them. Returns a note if they stay off."""
    eager, expected, ranks = runner.network, trial(), runner.network.builder.ranks
    try:
        with _on_all_ranks(ranks):
            graphed = GraphedNetwork(eager, cache, info.context_length)
        for bucket in graphed.buckets:
            with _on_all_ranks(ranks), _without_collectives(ranks):
                graphed.run_eagerly(bucket)  # compiles the kernels for this width
            with _on_all_ranks(ranks):
                graphed.capture(bucket, record)
        for bucket in graphed.buckets:
            with _on_all_ranks(ranks):
                graphed.check(bucket)
        runner.network = graphed
        with _on_all_ranks(ranks):
            _compare(trial(), expected, info)
    except Exception as error:
        runner.network = eager
        return [off_note(f"CUDA graphs of {what} are", error)]
    return []


def trial_logits(runner: PagedRunner, length: int | None = None) -> torch.Tensor:
    """The logits of a long text and a short one, as [phase, rows, vocab_size]. The phases are prefill and decode.

    The long text's last chunk shares a batch with the short text. Then both verify draft tokens, and roll some back.
    """
    if length is None:
        length = min(TRIAL_LENGTH, runner.info.context_length, runner.usage().max_length // 2)
    ids = random.Random(0).choices(range(runner.info.vocab_size // 2), k=TRIAL_LENGTH + MAX_TRIAL_WINDOW)
    lengths = {SHORT_ID: TRIAL_ROWS, TRIAL_ID: max(TRIAL_ROWS, length - TRIAL_ROWS - 2)}
    last_start = max(0, lengths[TRIAL_ID] - TRIAL_CHUNK)
    with opened(runner, *lengths):
        for start in range(0, last_start, TRIAL_CHUNK):
            runner.forward([ForwardInput(TRIAL_ID, ids[start : min(start + TRIAL_CHUNK, last_start)], num_logits=0)])
        prompts = {SHORT_ID: ids[-TRIAL_ROWS:], TRIAL_ID: ids[last_start : lengths[TRIAL_ID]]}
        prefill = runner.forward([ForwardInput(name, text, TRIAL_ROWS) for name, text in prompts.items()]).logits
        runner.forward([ForwardInput(name, ids[:TRIAL_ROWS], num_guesses=TRIAL_ROWS - 1) for name in lengths])
        for name, prompt_length in lengths.items():
            runner.truncate(name, prompt_length + 2)
        decode = runner.forward([ForwardInput(name, ids[-TRIAL_ROWS:], TRIAL_ROWS) for name in lengths]).logits
    return torch.stack([prefill, decode])


def off_note(subject: str, error: Exception) -> str:
    """Log that a fast path stays off, and return the same as a note for the replica's status."""
    cause = describe(error).strip().partition("\n")[0]
    logger.warning(note := f"The {subject} off, which is slower: {cause}.", exc_info=not isinstance(error, Mismatch))
    return note


def _compare(logits: torch.Tensor, expected: torch.Tensor, info: RunnerInfo) -> None:
    """Judge each phase by its mean error over rows, since rounding alone can send one token to another expert."""
    errors = row_errors(logits.flatten(0, -2), expected.flatten(0, -2)).view(logits.shape[:-1])
    error = float(errors.mean(-1).max())
    if not error <= sum(TOLERANCES[name] for name in {info.dtype, info.kv_dtype}):  # NaN too
        raise Mismatch(f"its logits differ from plain torch's by {error:.2g} of their spread")


@contextlib.contextmanager
def _on_all_ranks(ranks: Ranks | None) -> Iterator[None]:
    """Raise on every rank if the block raises on any, so that all go on with the same collectives."""
    try:
        yield
    except Exception:
        if ranks:
            ranks.all_min(0)
        raise
    if ranks and not ranks.all_min(1):
        raise Mismatch("it failed on another rank")


def _without_collectives(ranks: Ranks | None) -> contextlib.AbstractContextManager[None]:
    return ranks.alone() if ranks else contextlib.nullcontext()

"""Turning a GPU's fast paths on. Each must first give the logits that plain torch gives, on the real weights."""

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
from specdec_core.loading.selftest import TOLERANCES, Mismatch, describe, opened, row_errors
from specdec_core.runner.interface import ForwardInput, RunnerInfo
from specdec_core.runner.paged import PagedRunner

logger = logging.getLogger(__name__)

TRIAL_ID = "trial"
TRIAL_PAGES = 16


def choose_kernels(network: Transformer, info: RunnerInfo) -> Iterator[str]:
    """Yields a note for each fast kernel that stays off."""
    assert isinstance(network.builder, EagerBuilder)
    kernels, device = network.builder.load.kernels, network.builder.device
    page_bytes = sum(shape.page_bytes(info.kv_dtype) for shape in network.kv_shapes)
    runner = PagedRunner(network, info, device, TRIAL_PAGES * (page_bytes + network.state_bytes), prefix_cache=False)
    expected = trial_logits(runner)
    for path in fast_paths(network.spec, device):
        plain = getattr(kernels, path.field)
        try:
            setattr(kernels, path.field, path.load())
            _compare(trial_logits(runner), expected, info)
        except Exception as error:  # Triton has many kinds: it may be missing, find no C compiler, or not know the card
            setattr(kernels, path.field, plain)
            yield off_note(f"fast kernel for {path.title} is", error)


def can_graph(network: Network) -> bool:
    """A graph replays fixed kernels, so a forward must never look at its data on the host."""
    builder = getattr(network, "builder", None)
    if not isinstance(builder, EagerBuilder) or builder.has_separate_experts:
        return False
    fast, plain = builder.load.kernels, Kernels()
    has_recurrence = type(fast.recurrence) is not type(plain.recurrence) or not network.state_bytes
    return fast.attend is not plain.attend and fast.multiply is not plain.multiply and has_recurrence


def capture(
    runner: Any, cache: KvCache, info: RunnerInfo, record: Record, trial: Callable[[], torch.Tensor], what: str
) -> list[str]:
    """Put graphs around a runner's network. Returns a note if they stay off."""
    eager, expected = runner.network, trial()
    try:
        runner.network = GraphedNetwork(eager, cache, info.context_length, record)
        _compare(trial(), expected, info)
    except Exception as error:
        runner.network = eager
        return [off_note(f"CUDA graphs of {what} are", error)]
    return []


def trial_logits(runner: PagedRunner) -> torch.Tensor:
    """Of two texts in one batch, past a page's end, with guesses that are cut off again."""
    ids = random.Random(0).choices(range(runner.info.vocab_size // 2), k=2 * PAGE_SIZE)
    length, other = min(PAGE_SIZE - 1, runner.info.context_length - 3), f"{TRIAL_ID} 2"
    with opened(runner, TRIAL_ID, other):
        first = runner.forward([ForwardInput(TRIAL_ID, ids[:length], 2), ForwardInput(other, ids[-2:])])
        second = runner.forward(
            [ForwardInput(other, ids[-3:-2]), ForwardInput(TRIAL_ID, ids[length : length + 3], 3, num_guesses=2)]
        )
        runner.truncate(TRIAL_ID, length + 2)
        return torch.cat([first.logits, second.logits, runner.forward([ForwardInput(TRIAL_ID, ids[:1])]).logits])


def off_note(subject: str, error: Exception) -> str:
    cause = describe(error).strip().partition("\n")[0]
    logger.warning(note := f"The {subject} off, which is slower: {cause}.", exc_info=not isinstance(error, Mismatch))
    return note


def _compare(logits: torch.Tensor, expected: torch.Tensor, info: RunnerInfo) -> None:
    """By the mean over rows, since rounding alone can send one token to another expert."""
    error = float(row_errors(logits, expected).mean())
    if not error <= sum(TOLERANCES[name] for name in {info.dtype, info.kv_dtype}):  # NaN too
        raise Mismatch(f"its logits differ from plain torch's by {error:.2g} of their spread")

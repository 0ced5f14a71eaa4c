"""Checks at load that batching and rollback do not change a model's logits.

Two short texts are read whole, one at a time. Then they are read again together, in pieces, with wrong guesses that
are rolled back. Every row of logits must come out the same.
"""

import contextlib
import os
import random
import secrets
from collections.abc import Iterator, Mapping

import torch

from specdec_core.backends.interface import SUPPRESSED_LOGIT
from specdec_core.cache import cache_folder
from specdec_core.errors import ModelError, Overloaded
from specdec_core.files import write_atomically
from specdec_core.runner.interface import ForwardInput, Runner

# How far rounding alone may move a row of logits, as a share of the row's spread. The arithmetic's and the KV's add
# up. Lower ones would refuse sound models: SmolLM2 shows 0.22 in bfloat16 with int4, and GPT-2 0.013 in float16.
# For scale, one wrong token in the context moves their rows by 0.25 to 0.45.
TOLERANCES = {"float32": 0.001, "float16": 0.05, "bfloat16": 0.15, "int8": 0.05, "int4": 0.3}

# Short, because a start waits for them, and under one page, so that the prefix cache keeps nothing.
LENGTHS = {"self-test-a": 10, "self-test-b": 6}
A, B = LENGTHS
NUM_WRONG_GUESSES = 3
NUM_FAULT_TRIALS = 3
NUM_RETRIES = 4


class Mismatch(Exception):
    """The runner's logits are not those of a fresh forward."""


def self_test(runner: Runner) -> str | None:
    """None if all is well, or why the model must be served without speculation. Raises if it cannot be served.

    A runner with a `load_key` that has passed before is not tested again.
    """
    load_key = getattr(runner, "load_key", None)
    record = cache_folder() / "self-tests" / load_key if load_key else None
    if record and os.path.exists(record):
        return None
    problem = _find_problem(runner)
    if record and problem is None:
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            write_atomically(record, "")
    return problem


def _find_problem(runner: Runner) -> str | None:
    info = runner.info
    if info.context_length <= max(LENGTHS.values()):
        raise ModelError(f"A context of {info.context_length} tokens is too short to serve {info.model}.")
    # Rounding alone can send a token to another expert. A real fault shows on every text, so several are tried.
    for seed in range(0 if info.is_batch_invariant else NUM_RETRIES):
        with contextlib.suppress(Exception):
            if _run_test(runner, seed + 1) is None:
                return None
    try:
        return _run_test(runner, 0)
    except Overloaded as error:
        raise ModelError(f"The KV budget of {info.model} cannot hold two short sequences. Raise it.") from error
    except Exception as error:  # unknown model code fails in unknown ways
        raise ModelError(f"{info.model} failed its self-test and cannot be served: {describe(error)}.") from error


def _run_test(runner: Runner, seed: int) -> str | None:
    """Raises if batching fails, and returns the cause if only speculation does."""
    test = SelfTest(runner, seed)
    with opened(runner, A, B):
        test.read({B: 3, A: 5}, "a batched forward")
        test.read({A: 1, B: 1}, "a step of plain decoding")
        try:
            test.read({A: 2, B: 1}, "a forward with guesses", guess=True)
            test.read({A: 2, B: 1}, "the forward after a rollback")
        except Exception as error:
            return f"{runner.info.model} failed its self-test of speculation: {describe(error)}."
    return None


def lasting_fault(runner: Runner) -> Exception | None:
    """The error that a model raises even for one harmless token, as a lost GPU does, or None if it still works."""
    fault = None
    for _ in range(NUM_FAULT_TRIALS):
        try:
            with opened(runner, A):
                if runner.reserve(A, 1):
                    runner.forward([ForwardInput(A, [0])]).logits.cpu()
        except Exception as error:
            fault = error
        else:
            return None
    return fault


class SelfTest:
    """The texts, their logits from a fresh forward, and how far each has been read again."""

    def __init__(self, runner: Runner, seed: int) -> None:
        self.runner = runner
        info = runner.info
        self.tolerance = 0 if info.is_batch_invariant else sum(TOLERANCES[name] for name in {info.dtype, info.kv_dtype})
        # From the lower half of the ids, which holds no padding rows.
        self.ids = range(info.vocab_size // 2)
        self.random = random.Random(seed)
        self.texts = {name: self.random.choices(self.ids, k=length) for name, length in LENGTHS.items()}
        self.expected = {name: self._fresh_logits(name) for name in LENGTHS}
        self.num_read = dict.fromkeys(LENGTHS, 0)

    def read(self, counts: Mapping[str, int], what: str, *, guess: bool = False) -> None:
        """Read the next tokens of each text in one forward. As guesses, they are followed by wrong ones."""
        inputs = [self._next_input(name, count, guess) for name, count in counts.items()]
        logits = self.runner.forward(inputs).logits.split([item.num_logits for item in inputs])
        for (name, count), rows in zip(counts.items(), logits, strict=True):
            start, end = self.num_read[name], self.num_read[name] + count
            errors = row_errors(rows[:count], self.expected[name][start:end])
            error = float(errors.median() if self.tolerance else errors.max())  # one rerouted token is no fault
            if not error <= self.tolerance:  # NaN too
                raise Mismatch(f"{what} moved the logits by {error:.2g} of their spread, past {self.tolerance:.2g}")
            self.runner.truncate(name, end)
            self.num_read[name] = end

    def _next_input(self, name: str, count: int, guess: bool) -> ForwardInput:
        token_ids = self.texts[name][self.num_read[name] :][:count]
        if guess:
            token_ids += self.random.choices(self.ids, k=NUM_WRONG_GUESSES)
        return ForwardInput(name, token_ids, num_logits=len(token_ids), num_guesses=len(token_ids) - 1 if guess else 0)

    def _fresh_logits(self, name: str) -> torch.Tensor:
        whole_text = ForwardInput(name, self.texts[name], num_logits=LENGTHS[name])
        with opened(self.runner, name):
            logits = self.runner.forward([whole_text]).logits.clone()
        if not logits.isfinite().all():
            raise Mismatch(f"its logits are not finite in {self.runner.info.dtype}")
        return logits


def row_errors(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's error over that row's spread. A constant added to a row changes no token, and counts as none."""
    allowed = expected[0] != SUPPRESSED_LOGIT
    logits, expected = logits[:, allowed], expected[:, allowed]
    return (logits - expected).std(dim=-1) / expected.std(dim=-1).clamp_min(1e-6)


@contextlib.contextmanager
def opened(runner: Runner, *sequence_ids: str) -> Iterator[None]:
    """Open sequences under a salt that no request has, and close them whatever happens."""
    with contextlib.ExitStack() as stack:
        for sequence_id in sequence_ids:
            runner.open(sequence_id, (), secrets.token_hex(16))
            stack.callback(runner.close, sequence_id)
        yield


def describe(error: Exception) -> str:
    kind = "" if isinstance(error, Mismatch | ModelError) else f"{type(error).__name__}: "
    return kind + str(error).rstrip(".")

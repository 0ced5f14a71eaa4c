"""The first cost of each width, timed on made-up tokens so that no request has to pay for it."""

from collections.abc import Iterator
from time import monotonic

from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.control.costs import CALIBRATION_WIDTHS
from specdec_core.control.interface import Measurement
from specdec_core.request import SamplingOptions
from specdec_core.runner.interface import ForwardInput, Runner
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState

SEQUENCE_ID = "calibration"
CONTEXT_LENGTH = 8  # under a page, so that nothing enters the prefix cache
BUDGET_S = 3.0  # a slow model is measured less, rather than starting late


def calibrate(runner: Runner) -> Iterator[Measurement]:
    context_ids = list(range(CONTEXT_LENGTH))
    state = SamplingState(SamplingOptions(), context_ids, runner.info.vocab_size)
    runner.open(SEQUENCE_ID)
    try:
        if not _fits(runner, CONTEXT_LENGTH):
            return
        runner.forward([ForwardInput(SEQUENCE_ID, context_ids)])  # which also warms up
        deadline = monotonic() + BUDGET_S
        for width in CALIBRATION_WIDTHS:
            if monotonic() < deadline and _fits(runner, CONTEXT_LENGTH + width):
                yield _measure(runner, state, width)
    finally:
        runner.close(SEQUENCE_ID)


def _fits(runner: Runner, length: int) -> bool:
    return length <= runner.info.context_length and runner.reserve(SEQUENCE_ID, length)


def _measure(runner: Runner, state: SamplingState, width: int) -> Measurement:
    token_ids = list(range(width))
    stopwatch = Stopwatch()
    logits = runner.forward([ForwardInput(SEQUENCE_ID, token_ids, num_logits=width, num_guesses=width)]).logits
    pick(logits, [Query(state, token_ids[1:], width)])
    runner.truncate(SEQUENCE_ID, CONTEXT_LENGTH)
    verify_s = stopwatch.elapsed_s()
    return Measurement(width=width, num_sequences=1, num_attended=width * CONTEXT_LENGTH, verify_s=verify_s)

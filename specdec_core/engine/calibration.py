"""Times the target at each width on made-up tokens, so that no request has to. The timings are kept on disk."""

import contextlib
import hashlib
from time import monotonic, thread_time

from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.cache import cache_folder
from specdec_core.control.costs import CALIBRATION_WIDTHS
from specdec_core.control.interface import Measurement
from specdec_core.files import write_atomically
from specdec_core.request import SamplingOptions
from specdec_core.runner.interface import ForwardInput, Runner
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState

SEQUENCE_ID = "calibration"
CONTEXT_LENGTH = 8  # under a page, so that nothing enters the prefix cache
BUDGET_S = 2.0  # a slow model is measured less, rather than starting late
MIN_BUSY_SHARE = 0.9  # of its time on a core. With less, other programs or a disk were in the way

TIMINGS = TypeAdapter(list[tuple[PositiveInt, PositiveFloat]], config={"allow_inf_nan": False})  # widths and seconds


def calibrate(runner: Runner) -> list[Measurement]:
    """The time of a forward by width: from the cache, if the same files were timed on the same kernels and threads."""
    load_key = getattr(runner, "load_key", None)
    timings = _cached_timings(runner, load_key) if load_key else _measure_widths(runner)
    return [
        Measurement(width=width, num_sequences=1, num_attended=width * CONTEXT_LENGTH, verify_s=seconds)
        for width, seconds in timings
    ]


def _cached_timings(runner: Runner, load_key: str) -> list[tuple[int, float]]:
    key = repr((load_key, runner.info.device, runner.info.num_threads))
    path = cache_folder() / "calibrations" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValidationError):
        return TIMINGS.validate_json(path.read_bytes())
    started_s, busy_before_s = monotonic(), thread_time()
    timings = _measure_widths(runner)
    if thread_time() - busy_before_s >= MIN_BUSY_SHARE * (monotonic() - started_s):
        with contextlib.suppress(OSError):  # the next start then measures again
            write_atomically(path, TIMINGS.dump_json(timings))
    return timings


def _measure_widths(runner: Runner) -> list[tuple[int, float]]:
    context_ids, timings = list(range(CONTEXT_LENGTH)), []
    state = SamplingState(SamplingOptions(), context_ids, runner.info.vocab_size)
    runner.open(SEQUENCE_ID)
    try:
        if not _fits(runner, CONTEXT_LENGTH):
            return []
        runner.forward([ForwardInput(SEQUENCE_ID, context_ids)])  # which also warms up
        deadline_s = monotonic() + BUDGET_S
        for width in CALIBRATION_WIDTHS:
            if monotonic() < deadline_s and _fits(runner, CONTEXT_LENGTH + width):
                timings.append((width, _measure(runner, state, width)))
    finally:
        runner.close(SEQUENCE_ID)
    return timings


def _fits(runner: Runner, length: int) -> bool:
    return length <= runner.info.context_length and runner.reserve(SEQUENCE_ID, length)


def _measure(runner: Runner, state: SamplingState, width: int) -> float:
    token_ids = list(range(width))
    stopwatch = Stopwatch()
    logits = runner.forward([ForwardInput(SEQUENCE_ID, token_ids, num_logits=width, num_guesses=width)]).logits
    pick(logits, [Query(state, token_ids[1:], width)])
    runner.truncate(SEQUENCE_ID, CONTEXT_LENGTH)
    return stopwatch.elapsed_s()

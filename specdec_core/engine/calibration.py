"""First measurements for the controller, taken on made-up tokens so that no request has to pay for them."""

import uuid
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from time import monotonic

from specdec_core.control.interface import Measurement, Order
from specdec_core.drafters.interface import Drafter
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.runner.interface import Feed, Runner, RunnerInfo
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState

SEQUENCE_ID = "specdec-calibration"
CONTEXT_LENGTH = 8  # under a page, so that nothing enters the prefix cache
# Every narrow width, since a kernel may have a step at any of them. Repeated, so that one stall does not stand.
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, *range(1, 9), *range(1, 9))
# A slow model is measured less rather than starting late.
TARGET_BUDGET_S = 5.0

DRAFT_PROMPT_LENGTH = 48  # the first call shows the cost of catching up
DRAFT_DEPTHS = (1, 4, 2, 4, 1, 4)
# A request that arrives in mid-call waits no longer than this for a draft that has frozen.
DRAFT_DEADLINE_S = 1.0


@dataclass(slots=True)
class MadeUpSequence:
    request: SequenceRequest
    token_ids: list[int]
    sampling: SamplingState


def measure_target(runner: Runner) -> Iterator[Measurement]:
    """Time one forward at each width."""
    context_ids = list(range(CONTEXT_LENGTH))
    state = SamplingState(SamplingOptions(), context_ids, runner.info.vocab_size)
    runner.open(SEQUENCE_ID, cache_salt=SEQUENCE_ID)
    try:
        if not runner.reserve(SEQUENCE_ID, CONTEXT_LENGTH):
            return
        runner.forward([Feed(SEQUENCE_ID, context_ids)])
        deadline = monotonic() + TARGET_BUDGET_S
        for width in WIDTHS:
            length = CONTEXT_LENGTH + width
            if monotonic() > deadline or length > runner.info.context_length or not runner.reserve(SEQUENCE_ID, length):
                continue
            token_ids = list(range(CONTEXT_LENGTH, length))
            started_s = monotonic()
            logits = runner.forward([Feed(SEQUENCE_ID, token_ids, num_logits=width, num_guesses=width)]).logits
            pick(logits, [Query(state, token_ids[1:], width)])  # which also waits for a GPU
            runner.truncate(SEQUENCE_ID, CONTEXT_LENGTH)
            verify_s = monotonic() - started_s
            yield Measurement(width=width, num_sequences=1, num_attended=width * CONTEXT_LENGTH, verify_s=verify_s)
    finally:
        runner.close(SEQUENCE_ID)


def measure_draft(drafter: Drafter, info: RunnerInfo) -> Generator[Measurement, None, None]:
    """Time a few calls. Their measurements have a width of 0: the target took no part."""
    token_ids = [token % info.vocab_size for token in range(DRAFT_PROMPT_LENGTH)]
    request = SequenceRequest(
        sequence_id=SEQUENCE_ID,
        prompt_ids=tuple(token_ids),
        max_tokens=len(DRAFT_DEPTHS),
        cache_salt=uuid.uuid4().hex,  # or the draft would find the prompt in its cache, and seem to read it at once
    )
    sequence = MadeUpSequence(request, token_ids, SamplingState(request.sampling, token_ids, info.vocab_size))
    drafter.open(sequence)
    try:
        for depth in DRAFT_DEPTHS:
            offer = drafter.offer(SEQUENCE_ID, depth)
            if offer is None:
                return
            order = Order(drafter=drafter.name, depth=offer.max_depth)
            timing = drafter.draft({SEQUENCE_ID: order}, DRAFT_DEADLINE_S).timing
            yield Measurement(width=0, num_sequences=0, verify_s=0.0, timings=[timing])
            token_ids.append(0)
    finally:
        drafter.close(SEQUENCE_ID)

"""The round loop: plan, draft, trim, verify, commit, observe."""

import logging
from collections.abc import Callable, Iterable
from time import monotonic

from specdec_core.control.controller import DepthController
from specdec_core.control.interface import Measurement, Plan
from specdec_core.drafters.interface import Drafter
from specdec_core.engine import budget, reporting
from specdec_core.engine.drafting import Drafting
from specdec_core.engine.reporting import SequenceFailure, UnreportedRound
from specdec_core.engine.scheduler import ScheduledBatch, Scheduler
from specdec_core.engine.sequence import LiveSequence
from specdec_core.engine.verify import BatchItem, Verification
from specdec_core.errors import ContextOverflow, InvalidRequest, RequestFailed, SpecdecError, Unavailable
from specdec_core.loading.selftest import describe, lasting_fault
from specdec_core.request import RoundRecord, SequenceRequest, SequenceUpdate
from specdec_core.runner.interface import Runner
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.settings import BatchSettings, SpeculationSettings

logger = logging.getLogger(__name__)

PLAIN = Plan(orders={})

Events = list[SequenceUpdate | SequenceFailure]


class Engine:
    """Runs rounds, on the runner's thread. Only `prepare` and `grammars` may be used from another."""

    def __init__(
        self,
        runner: Runner,
        grammars: GrammarCompiler,
        drafters: Iterable[Drafter],
        controller: DepthController,
        batch: BatchSettings,
        speculation: SpeculationSettings,
        on_measurement: Callable[[Measurement], None] | None = None,
    ) -> None:
        self.runner = runner
        self.controller = controller
        self.drafting = Drafting(drafters, controller, takes_leaves=runner.takes_leaves)
        self.scheduler = Scheduler(
            runner, batch, self._open_drafters, self.drafting.close, self.drafting.reusable_length
        )
        self.num_forwards = 0
        self.grammars = grammars
        self.fault: str | None = None  # why the model no longer works at all
        self._on_measurement = on_measurement
        self._sequences: dict[str, LiveSequence] = {}
        self._events: Events = []
        self._unreported: UnreportedRound | None = None
        self.configure(speculation)

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def configure(self, speculation: SpeculationSettings) -> None:
        self.speculation = speculation
        self.controller.configure(speculation)
        self.drafting.enable(speculation.drafters)

    def prepare(self, request: SequenceRequest) -> LiveSequence:
        """Check a request, and wait for its grammar if that is not compiled yet. Raises `InvalidRequest`."""
        sequence = LiveSequence(request, self.runner.info, self.grammars)
        if len(request.prompt_ids) > self.scheduler.max_length:
            raise self._too_large(sequence)
        return sequence

    def add(self, sequence: LiveSequence) -> None:
        if self.fault:
            raise Unavailable(self.fault)
        if sequence.id in self._sequences:
            raise InvalidRequest("a sequence with this id is already running", "sequence_id")
        self.scheduler.add(sequence)
        self._sequences[sequence.id] = sequence

    def abort(self, sequence_id: str) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            self.scheduler.remove(sequence)
            self.controller.end(sequence.candidate({}), reached_limit=sequence.finish_reason == "length")

    def step(self, deliver: Callable[[Events], None] | None = None) -> Events:
        """Run one forward of the target, and return its events.

        With `deliver`, a GPU's updates of sequences that go on decoding are passed to that while the next forward runs.
        """
        batch = self.scheduler.schedule()
        if batch.too_large or not batch.width:
            self._report()
        for sequence in batch.too_large:
            self._end_too_large(sequence)
        for sequence, cause in batch.unopenable:
            self._fail(sequence, RequestFailed(f"the model could not take on this request: {describe(cause)}"))
        if batch.width:
            self.num_forwards += 1
            try:
                self._round(batch, deliver)
            except Exception as error:
                self._report()
                self._recover(batch.sequences, error)
        return self._take_events()

    def _round(self, batch: ScheduledBatch, deliver: Callable[[Events], None] | None) -> None:
        room = max(0, self.scheduler.max_width - batch.width)  # for guesses
        candidates = self.drafting.candidates(monotonic(), batch.decoding)
        plan = self.controller.plan(monotonic(), candidates, batch.num_prefill_tokens) if candidates else PLAIN
        proposal = self.drafting.draft(budget.fit_plan(plan, room), candidates)
        cuts = self.controller.trim(proposal.drafts) if candidates else {}
        guesses = budget.fit_guesses(proposal.drafts, cuts, room, self.runner)

        verification = Verification(self.runner, batch, guesses, self.drafting.wants_hidden(batch.sequences))
        if self._unreported and deliver:  # the device is busy now
            self._report()
            deliver(self._take_events())
        items = verification.finish()

        verify_s = verification.stopwatch.elapsed_s()
        self._unreported = finished = UnreportedRound(proposal, RoundRecord(verify_s=verify_s))
        for item in items:
            self._commit(item, finished)
        self._observe(reporting.measurement(items, proposal, self.drafting.score_unused(), verify_s))
        if not (deliver and verification.is_on_device and not batch.prefilling):
            self._report()
        for item in items:
            if item.reaches_end and item.sequence.finish_reason:
                self.abort(item.sequence.id)

    def _open_drafters(self, sequence: LiveSequence) -> None:
        self.drafting.open(sequence, min(len(self._sequences), self.scheduler.max_sequences))

    def _commit(self, item: BatchItem, finished: UnreportedRound) -> None:
        """Append a sequence's new tokens and queue its update together, so that a later failure loses neither."""
        sequence = item.sequence
        sequence.num_computed_tokens = item.final_length
        if item.reaches_end:
            try:
                sequence.commit(item.token_ids)
            except InvalidRequest as error:
                self._fail(sequence, error)
                return
            if item.is_decoding and not sequence.finish_reason:
                finished.items.append(item)
            else:
                self._events.append(finished.update(item))
            sequence.is_decoding = sequence.has_reported = True
            if item.is_decoding:
                sequence.is_suspect = False
        elif sequence.request.report_progress and not sequence.has_reported:
            self._events.append(reporting.progress(sequence))
        if item.hidden is not None and not sequence.finish_reason:
            self.drafting.read_hidden(sequence, item.start, item.hidden)

    def _report(self) -> None:
        """Turn the last round's tokens into updates, for the sequences that have not been aborted since."""
        if finished := self._unreported:
            live = [item for item in finished.items if self._sequences.get(item.sequence.id) is item.sequence]
            self._events[:0] = map(finished.update, live)
            self._unreported = None

    def _take_events(self) -> Events:
        events, self._events = self._events, []
        return events

    def _observe(self, measurement: Measurement) -> None:
        self.controller.observe(monotonic(), measurement)
        if self._on_measurement:
            self._on_measurement(measurement)

    def _end_too_large(self, sequence: LiveSequence) -> None:
        if len(sequence.token_ids) > len(sequence.request.prompt_ids):
            self._events.append(SequenceUpdate(sequence_id=sequence.id, finish_reason="length"))
            self.abort(sequence.id)
        else:
            self._fail(sequence, self._too_large(sequence))

    def _recover(self, sequences: list[LiveSequence], error: Exception) -> None:
        """Recompute each sequence of a failed round alone, so that only one that fails by itself is lost."""
        logger.error("A round of %d sequences failed", len(sequences), exc_info=error)
        self.scheduler.requeue(sequences)
        if lasting_fault(self.runner):
            self.fault = f"every forward of the model fails, since {describe(error)}"
            for sequence in list(self._sequences.values()):
                self._fail(sequence, Unavailable(self.fault))
            return
        for sequence in sequences:
            if sequence.is_suspect and sequence.num_failed_rounds > 1:  # so it ran alone, and without guesses
                self._fail(sequence, RequestFailed(f"the model keeps failing on this request: {describe(error)}"))
            sequence.is_suspect = True
            sequence.num_failed_rounds += 1

    def _fail(self, sequence: LiveSequence, error: SpecdecError) -> None:
        self._events.append(SequenceFailure(sequence.id, error))
        self.abort(sequence.id)

    def _too_large(self, sequence: LiveSequence) -> ContextOverflow:
        limit = min(self.scheduler.max_length, self.runner.info.context_length)
        return ContextOverflow(len(sequence.token_ids), limit, "prompt")

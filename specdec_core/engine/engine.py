"""The round loop: plan, draft, trim, verify, commit, observe."""

import logging
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.control.controller import DepthController
from specdec_core.control.interface import Measurement
from specdec_core.drafters.interface import Drafter
from specdec_core.engine import reporting
from specdec_core.engine.drafting import Drafting, Proposal
from specdec_core.engine.reporting import Failure
from specdec_core.engine.scheduler import ScheduledBatch, Scheduler
from specdec_core.engine.sequence import LiveSequence
from specdec_core.engine.verify import Slot, verify
from specdec_core.errors import InvalidRequest, SpecdecError, Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.runner.interface import Runner
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.settings import BatchSettings, SpeculationSettings

logger = logging.getLogger(__name__)


class Engine:
    """Synchronous, and confined to the runner's thread. Only `prepare` may be called from another."""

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
        self.drafting = Drafting(drafters, controller)
        self.scheduler = Scheduler(runner, batch, self._open_drafters, self.drafting.close)
        self.num_forwards = 0
        self._grammars = grammars
        self._on_measurement = on_measurement
        self._sequences: dict[str, LiveSequence] = {}
        self._events: list[SequenceUpdate | Failure] = []
        self.configure(speculation)

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def configure(self, speculation: SpeculationSettings) -> None:
        self.speculation = speculation
        self.controller.configure(speculation)
        self.drafting.enable(speculation.drafters)

    def prepare(self, request: SequenceRequest) -> LiveSequence:
        """Check a request and compile its grammar, which can be slow. Raises `InvalidRequest`."""
        return LiveSequence(request, self.runner.info, self._grammars)

    def add(self, sequence: LiveSequence) -> None:
        if sequence.id in self._sequences:
            raise InvalidRequest("a sequence with this id is already running", "sequence_id")
        self.scheduler.add(sequence)
        self._sequences[sequence.id] = sequence

    def abort(self, sequence_id: str) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            self.scheduler.remove(sequence)
            self.controller.forget(sequence_id)

    def step(self) -> list[SequenceUpdate | Failure]:
        """Run one forward of the target."""
        batch = self.scheduler.schedule()
        for sequence in batch.too_large:
            self._end_too_large(sequence)
        for sequence in batch.unopenable:
            self._fail(sequence, Unavailable("the model could not take on this request"))
        if batch.sequences:
            self.num_forwards += 1
            try:
                self._round(batch)
            except Exception as error:
                self._recover(batch.sequences, error)
        events, self._events = self._events, []
        return events

    def _round(self, batch: ScheduledBatch) -> None:
        candidates = [self.drafting.candidate(sequence) for sequence in batch.decoding]
        plan = self.controller.plan(monotonic(), candidates, batch.num_prefill_tokens)
        proposal = self.drafting.draft(plan, candidates)
        guesses = self._trim(proposal)

        stopwatch = Stopwatch()
        slots = verify(self.runner, batch, guesses, self.drafting.wants_hidden(batch.sequences))
        verify_s = stopwatch.elapsed_s()

        for slot in slots:
            self._commit(slot, proposal, verify_s)
        self._observe(reporting.measurement(slots, proposal, self.drafting.score_unused(), verify_s))
        for slot in slots:
            if slot.is_due and slot.sequence.finish_reason:
                self.abort(slot.sequence.id)

    def _open_drafters(self, sequence: LiveSequence) -> None:
        num_sequences = min(len(self._sequences), self.scheduler.settings.max_sequences)
        # A draft that reads beside a GPU costs it next to nothing. On a CPU the two usually share their cores.
        num_pending_tokens = (
            len(sequence.token_ids) - sequence.num_computed_tokens if self.runner.device.type == "cpu" else 0
        )
        self.drafting.open(sequence, num_sequences, num_pending_tokens)

    def _trim(self, proposal: Proposal) -> dict[str, Sequence[int]]:
        """Keep the guesses that are worth their width. None of them is worth a preemption."""
        guesses = {}
        for sequence_id, cut in self.controller.trim(proposal.drafts).items():
            token_ids = proposal.drafts[sequence_id].token_ids[: cut.depth]
            if self.runner.reserve(sequence_id, len(self._sequences[sequence_id].token_ids) + len(token_ids)):
                guesses[sequence_id] = token_ids
        return guesses

    def _commit(self, slot: Slot, proposal: Proposal, verify_s: float) -> None:
        """Tokens and their update are made together, so whatever fails afterwards loses neither."""
        sequence = slot.sequence
        sequence.num_computed_tokens = slot.final_length
        if slot.is_due:
            try:
                sequence.commit(slot.token_ids)
            except InvalidRequest as error:
                self._fail(sequence, error)
                return
            self._events.append(reporting.update(slot, proposal, verify_s))
            sequence.is_decoding, sequence.has_reported, sequence.is_suspect = True, True, False
        if slot.hidden is not None and not sequence.finish_reason:
            self.drafting.read_hidden(sequence, slot.start, slot.hidden[: slot.final_length - slot.start])

    def _observe(self, measurement: Measurement) -> None:
        self.controller.observe(monotonic(), measurement)
        if self._on_measurement:
            self._on_measurement(measurement)

    def _end_too_large(self, sequence: LiveSequence) -> None:
        if len(sequence.token_ids) > len(sequence.request.prompt_ids):
            self._events.append(SequenceUpdate(sequence_id=sequence.id, finish_reason="length"))
            self.abort(sequence.id)
        else:
            problem = f"{len(sequence.token_ids)} tokens do not fit in the server's KV budget (kv_budget_mb)"
            self._fail(sequence, InvalidRequest(problem, "prompt"))

    def _recover(self, sequences: list[LiveSequence], error: Exception) -> None:
        """Recompute each sequence of a failed round alone, so that only one that fails by itself is lost."""
        logger.error("A round of %d sequences failed", len(sequences), exc_info=error)
        if len(sequences) == 1 and sequences[0].is_suspect:
            self._fail(sequences[0], Unavailable(f"the model failed twice on this request ({type(error).__name__})"))
            return
        for sequence in sequences:
            sequence.is_suspect = True
        self.scheduler.requeue(sequences)

    def _fail(self, sequence: LiveSequence, error: SpecdecError) -> None:
        self._events.append(Failure(sequence.id, error))
        self.abort(sequence.id)

"""One sequence as a gateway holds it, with all that it takes to resume it on another target."""

import asyncio
import dataclasses
import logging

from deployments.service.feed.gateway_end import RemoteTarget
from deployments.service.feed.messages import StartSequence
from deployments.service.feed.prefixes import prefix_hashes
from specdec_core.errors import SpecdecError, Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

logger = logging.getLogger("ray.serve")

NUM_LOSSES_TO_SUSPECT = 2  # one is any replica's bad luck
MAX_LOSSES = 16  # ends a crash that takes several sequences together, which no solo run shows


class ResumableSequence:
    """`updates` gets what one undisturbed target would have sent, however often the sequence is restarted."""

    def __init__(self, request: SequenceRequest, *, shows_causes: bool) -> None:
        """A target's fault may name paths, or stem from another caller's request, so only an operator is shown it."""
        self.updates = asyncio.Queue[SequenceUpdate | SpecdecError]()  # read at once, into the request's outbox
        self.prefix_hashes = prefix_hashes(request)
        self.target: RemoteTarget | None = None  # None while it waits
        self.attempt_id = ""  # its id on that target, which may not have let go of the last attempt yet
        self.has_begun = False
        self.is_suspect = False  # until it has ended a solo run
        self.is_running_solo = False
        self.queued_s = self._arrival_s = self._started_s = asyncio.get_running_loop().time()
        self._request = request
        self._shows_causes = shows_causes
        self._output_ids = list(request.output_ids)
        self._num_attempts = 0
        self._num_losses = 0
        self._awaits_prefill = True

    def start_on(self, target: RemoteTarget, max_load: int | None) -> None:
        self._num_attempts += 1
        self.target, self.attempt_id = target, f"{self._request.sequence_id}.{self._num_attempts}"
        self._started_s = asyncio.get_running_loop().time()
        self._awaits_prefill, self.is_running_solo = True, False
        request = dataclasses.replace(
            self._request,
            sequence_id=self.attempt_id,
            output_ids=tuple(self._output_ids),
            prompt_logprobs=self._request.prompt_logprobs and not self.has_begun,
            report_progress=self._request.report_progress and not self.has_begun,
        )
        target.start(StartSequence(request, self.prefix_hashes, max_load, self.is_suspect))

    def deliver(self, update: SequenceUpdate) -> None:
        if self._awaits_prefill and update.num_prefilled_tokens is None:
            if self.has_begun:  # only the very first update describes the prefill
                update = dataclasses.replace(update, num_cached_tokens=0, queue_s=0.0, prefill_s=0.0)
            else:
                update = dataclasses.replace(update, queue_s=update.queue_s + self._started_s - self._arrival_s)
            self.has_begun, self._awaits_prefill = True, False
        self._output_ids += update.token_ids
        self.updates.put_nowait(update)

    def end_solo_run(self) -> None:
        if self.is_running_solo:
            self.is_running_solo = self.is_suspect = False

    def survives_loss(self, cause: str) -> bool:
        """Note that its target died, froze or gave up. If the sequence is to blame, it fails."""
        logger.warning("Sequence %s lost its target: %s", self._request.sequence_id, cause)
        self._num_losses += 1
        if self.is_running_solo or self._num_losses == MAX_LOSSES:
            self.give_up(f"gave up after losing {self._num_losses} target replicas", cause)
            return False
        self.is_suspect = self._num_losses >= NUM_LOSSES_TO_SUSPECT
        return True

    def give_up(self, message: str, last_loss: str | None) -> None:
        if last_loss and self._shows_causes:
            message += f"; the last was lost: {last_loss}"
        self.updates.put_nowait(Unavailable(message))

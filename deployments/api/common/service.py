"""One validated request in, one stream of deltas out. HTTP and gRPC are translations of this."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial

from deployments.api.common.access import Access
from deployments.api.common.backend import Backend
from deployments.api.common.calls import CallLog, current_call
from deployments.api.common.errors import status_of
from deployments.api.common.model import ServedModel
from deployments.api.common.outbox import Outbox, Pacer
from deployments.api.common.threads import run_in_thread
from deployments.settings.api import ApiSettings
from specdec_core.errors import Unavailable
from specdec_core.frontend.deltas import Delta
from specdec_core.frontend.generation import run_job
from specdec_core.frontend.job import prepare
from specdec_core.frontend.meter import Meter
from specdec_core.frontend.request import Request
from specdec_core.settings import ModelSettings

REFUSAL_WAIT_S = 0.5  # a stream's headers wait this long for a token, so that a target's refusal keeps its status
# Serve's proxy hangs up on a gRPC client that pings four times with no reply between, and has no setting for that.
HEARTBEAT_S = 2.0


class Service:
    def __init__(self, model: ModelSettings, backend: Backend, settings: ApiSettings) -> None:
        """Load the model's config and tokenizer, which blocks."""
        self.settings = settings
        self.model = ServedModel(model, names=settings.served_model_name, sampling_defaults=settings.sampling_defaults)
        self.backend = backend
        self.access = Access(self.settings)
        self.calls = CallLog(backend.record, self.settings.otlp_endpoint)
        self.pacer = Pacer()

    async def generate(self, request: Request, *, stream: bool = True) -> AsyncGenerator[Delta | None, None]:
        """Yield the deltas of every choice, and None as a heartbeat while there are none.

        The first item shows that the request was admitted. Closing the generator aborts every choice.
        """
        call = current_call()
        self.model.check_name(request.model)
        is_second_caller = call.is_operator and self.settings.admin_key not in self.settings.api_key
        caller = call.caller if len(self.settings.api_key) > 1 or is_second_caller else ""  # "": the only one
        with self.backend.admit():
            job = await run_in_thread(prepare, request, self.model, caller)
        meter = call.meter = Meter(job.sequences, call.arrival_s, job.num_prompt_tokens)
        outbox = Outbox(self.pacer if stream else Pacer())
        running = asyncio.create_task(run_job(job, self.model.codec, meter, self.backend.generate, outbox.put))
        running.add_done_callback(partial(_report_failure, outbox))
        wait_s = REFUSAL_WAIT_S
        try:
            while meter.num_unfinished:
                try:
                    async with asyncio.timeout(wait_s) as timeout:
                        delta = meter.count_sent(await outbox.get())
                except TimeoutError:
                    if not timeout.expired():
                        raise
                    delta = None
                if not meter.num_unfinished:
                    call.outcome = "ok"
                wait_s = HEARTBEAT_S
                yield delta
        except Exception as error:
            call.outcome = status_of(error).outcome
            raise
        finally:
            running.cancel()
            self.calls.count(call)


def _report_failure(outbox: Outbox, running: asyncio.Task[None]) -> None:
    if running.cancelled():
        outbox.fail(Unavailable("the answer was cancelled before its end"))
    elif isinstance(error := running.exception(), Exception):
        outbox.fail(error)

"""One validated request in, one stream of deltas out. HTTP and gRPC are translations of this."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from deployments.api.common.access import Access
from deployments.api.common.backend import Backend
from deployments.api.common.calls import CallLog, current_call
from deployments.api.common.errors import status_of
from deployments.api.common.events import Delta
from deployments.api.common.meter import Meter
from deployments.api.common.model import ServedModel
from deployments.api.common.outbox import Outbox, Pacer
from deployments.api.openai.job import prepare
from deployments.api.openai.request import Request
from deployments.settings.api import ApiSettings
from specdec_core.errors import Unavailable
from specdec_core.frontend.choice import Choice
from specdec_core.settings import ModelSettings


class Service:
    def __init__(self, model: ModelSettings, backend: Backend, settings: ApiSettings) -> None:
        """Blocks while the model's config and tokenizer load."""
        self.settings = settings
        self.model = ServedModel(model, names=settings.served_model_name, sampling_defaults=settings.sampling_defaults)
        self.backend = backend
        self.access = Access(self.settings)
        self.calls = CallLog(backend.record, self.settings.otlp_endpoint)
        self.pacer = Pacer()

    async def generate(self, request: Request, default_max_tokens: int | None = None) -> AsyncGenerator[Delta, None]:
        """The first delta shows that the request was admitted. Closing the generator aborts every choice."""
        call = current_call()
        with self.backend.admit():
            job = await asyncio.to_thread(prepare, request, self.model, default_max_tokens)
        meter = call.meter = Meter(job.sequences, call.arrival_s, job.num_prompt_tokens)
        is_streamed = request.stream or call.api == "grpc"
        outbox = Outbox(self.pacer if is_streamed else Pacer())
        choices = [Choice(job, index, self.model.codec) for index in range(len(job.sequences))]
        tasks = [asyncio.create_task(self._follow(choice, meter, outbox)) for choice in choices]
        for task in tasks:
            task.add_done_callback(partial(_end_choice, outbox))

        num_open = len(choices)
        try:
            while num_open:
                delta = await outbox.get()
                delta.usage = meter.sent(delta)
                num_open -= delta.finish_reason is not None
                if not num_open:
                    delta.metrics, call.outcome = meter.metrics(), "ok"
                yield delta
        except Exception as error:
            call.outcome = status_of(error).outcome
            raise
        finally:
            for task in tasks:
                task.cancel()
            self.calls.count(call)

    async def _follow(self, choice: Choice, meter: Meter, outbox: Outbox) -> Delta:
        async with aclosing(self.backend.generate(choice.sequence)) as updates:
            async for update in updates:
                if update.prompt_logprobs:  # up to a context's worth of them
                    delta = await asyncio.to_thread(choice.advance, update)
                else:
                    delta = choice.advance(update)
                meter.produced(update, delta)
                if delta.finish_reason:
                    return delta
                outbox.put(delta)
        raise Unavailable("the answer broke off before its end")


def _end_choice(outbox: Outbox, task: asyncio.Task[Delta]) -> None:
    try:
        outbox.put(task.result())
    except asyncio.CancelledError:
        outbox.fail(Unavailable("the answer was cancelled before its end"))
    except Exception as error:
        outbox.fail(error)

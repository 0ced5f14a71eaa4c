"""The service's engine in this process, with no Ray.

with LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct") as llm:
    for reply in llm.generate(["The capital of France is", "def fibonacci(n):"], max_tokens=32):
        print(reply.text)
"""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, TypeVar, Unpack, cast

from specdec_core.client import GenerateReply, Message, Options, Prompt
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import InvalidRequest, Unavailable
from specdec_core.frontend.choice import Choice
from specdec_core.frontend.deltas import Delta
from specdec_core.frontend.job import Job
from specdec_core.frontend.meter import Meter
from specdec_core.frontend.wire import read_job, write_reply
from specdec_core.loading.fit import split_gpu_memory
from specdec_core.models.checkpoint import fetch
from specdec_core.models.pairing import choose_draft
from specdec_core.options import build_request
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from specdec_core.text.model import TextModel

__all__ = ["LLM", "BatchSettings", "ModelSettings", "SpeculationSettings"]

logger = logging.getLogger(__name__)
T = TypeVar("T")

LINK_TIMEOUT_S = 30.0


class LLM:
    """A target and its draft, each on a thread of its own. Any thread may call `generate`, and calls share batches.

    `draft` is a model, "auto" or "none". Raises `ModelError` if the pair cannot be served.
    """

    def __init__(
        self,
        target: str | ModelSettings,
        draft: str | ModelSettings = "auto",
        *,
        batch: BatchSettings | None = None,
        speculation: SpeculationSettings | None = None,
    ) -> None:
        target = target if isinstance(target, ModelSettings) else ModelSettings(model=str(target))
        if not isinstance(draft, ModelSettings):
            shared = {"device": target.device, "num_threads": target.num_threads, "prefix_cache": target.prefix_cache}
            draft = ModelSettings(model=str(draft), **shared)  # type: ignore[arg-type]
        checkpoint = fetch(target, weights=False)
        choice = choose_draft(checkpoint, draft)
        logger.info("%s", choice.reason)
        self.draft = choice.model  # None: n-gram lookup, and any head
        target = choice.with_head(target)
        if choice.model:
            draft = replace(draft, model=choice.model)
            _, draft = split_gpu_memory(target, draft)  # the draft loads first, and the target's share then includes it
        self._text = TextModel(checkpoint)

        batch, token = batch or BatchSettings(), secrets.token_hex(16)
        self._worker = TargetWorker(target, batch, speculation or SpeculationSettings(), link_token=token)
        self._places = asyncio.Semaphore(batch.max_sequences + batch.max_queued)  # the worker would refuse more
        self._loop, running = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        threading.Thread(target=_serve, args=(self._loop,), name="specdec-llm", daemon=True).start()
        self._stop = weakref.finalize(self, _stop, self._loop, running)
        try:
            self._run(self._start(running, draft if choice.model else None, token))
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> list[GenerateReply]:
        """One whole reply for each prompt, in their order, or `n` for each. The options are the client's.

        A prompt is text, token ids or chat messages. All are checked before any is run. Raises `InvalidRequest`.
        """
        if not self._stop.alive:
            raise Unavailable("this LLM is closed")
        listed = _listed(prompts)
        jobs = []
        for index, prompt in enumerate(listed):
            try:
                jobs.append(read_job(build_request(prompt, options), self._text))
            except InvalidRequest as error:
                error.add_note(f"It is prompt {index} of {len(listed)}, counting from 0.")
                raise
        answers = self._run(_gather(self._answer(job) for job in jobs))
        return [write_reply(delta, bool(options.get("return_rounds"))) for deltas in answers for delta in deltas]

    def close(self) -> None:
        """Free the models. This also happens when the object is dropped, and at exit."""
        self._stop()
        self.__dict__.pop("_worker", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def _start(self, running: contextlib.AsyncExitStack, draft: ModelSettings | None, token: str) -> None:
        server = DraftServer(draft, token=token) if draft else None
        replicas: list[DraftServer | TargetWorker] = [server, self._worker] if server else [self._worker]
        for replica in replicas:
            running.push_async_callback(replica.stop)
            await replica.start()
        if server:
            self._worker.connect_draft(f"127.0.0.1:{server.port}")
            deadline = time.monotonic() + LINK_TIMEOUT_S
            while (link := self._worker.snapshot().link).state != "up":
                if link.state == "refused" or time.monotonic() > deadline:
                    raise Unavailable(f"the draft cannot be reached over loopback: {link.detail}")
                await asyncio.sleep(0.01)

    async def _answer(self, job: Job) -> list[Delta]:
        """As in the service, the last choice carries the usage and the metrics of all."""
        meter = Meter(job.sequences, time.monotonic(), job.num_prompt_tokens)
        choices = [Choice(job, index, self._text.codec) for index in range(len(job.sequences))]
        deltas = await _gather(self._follow(choice, meter) for choice in choices)
        for delta in deltas:
            delta.usage = meter.sent(delta)
        deltas[-1].metrics = meter.metrics()
        return deltas

    async def _follow(self, choice: Choice, meter: Meter) -> Delta:
        whole = Delta(choice.index)
        async with self._places, contextlib.aclosing(self._worker.generate(choice.sequence)) as updates:
            async for update in updates:
                delta = choice.advance(update)
                meter.produced(update, delta)
                whole.extend(delta)
                if delta.finish_reason:
                    break
        return whole


def _listed(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [cast(Prompt, prompts)]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping | Message) else items


async def _gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # which cancels what is left, and closes the loop
        loop.run_forever()


def _stop(loop: asyncio.AbstractEventLoop, running: contextlib.AsyncExitStack) -> None:
    stopped = asyncio.run_coroutine_threadsafe(running.aclose(), loop)
    stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if not threading.current_thread().name.startswith("specdec-"):  # the collector may run on any of our own
        stopped.exception()

"""The service's engine in this process, with no Ray.

with LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct") as llm:
    for reply in llm.generate(["The capital of France is", "def fibonacci(n):"], max_tokens=32):
        print(reply.text)
"""

import asyncio
import contextlib
import logging
import queue
import secrets
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, cast

import grpc

from specdec_core.client import CallFailed, GenerateReply, Message, Prompt
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import InvalidRequest, Unavailable
from specdec_core.files import read_text
from specdec_core.frontend.arguments import make_request
from specdec_core.frontend.deltas import Delta, merge
from specdec_core.frontend.generation import run_all, run_job
from specdec_core.frontend.job import Job, prepare, tokenize
from specdec_core.frontend.meter import Meter
from specdec_core.frontend.replies import write_reply
from specdec_core.loading.fit import split_gpu_memory
from specdec_core.models.checkpoint import fetch
from specdec_core.models.pairing import choose_draft
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from specdec_core.text.model import TextModel

__all__ = ["LLM", "BatchSettings", "ModelSettings", "SpeculationSettings"]

logger = logging.getLogger(__name__)

LINK_TIMEOUT_S = 30.0


class LLM:
    """A target and its draft, each on a thread of its own. Any thread may call it, and calls share batches.

    `draft` is a model, "auto", "self" or "none". Raises `ModelError` if the pair cannot be served.
    """

    def __init__(
        self,
        target: str | ModelSettings,
        draft: str | ModelSettings = "auto",
        *,
        batch: BatchSettings | None = None,
        speculation: SpeculationSettings | None = None,
    ) -> None:
        target = target if isinstance(target, ModelSettings) else ModelSettings(model=target)
        if not isinstance(draft, ModelSettings):
            shared = {"device": target.device, "num_threads": target.num_threads, "prefix_cache": target.prefix_cache}
            draft = ModelSettings(model=draft, **shared)  # type: ignore[arg-type]
        checkpoint = fetch(target, weights=False)
        choice = choose_draft(checkpoint, draft)
        logger.info("%s", choice.reason)
        self.draft = choice.model  # None: n-gram lookup, and any head
        target = choice.with_head(target)
        if choice.model:
            draft = choice.settings(draft)
            _, draft = split_gpu_memory(target, draft)  # the draft loads first, and the target's share then includes it
        self._text = TextModel(checkpoint, target.chat_template and read_text(target.chat_template))
        for note in self._text.notes:
            logger.warning("%s", note)

        batch, token = batch or BatchSettings(), secrets.token_hex(16)
        self._worker = TargetWorker(target, batch, speculation or SpeculationSettings(), link_token=token)
        self._places = asyncio.Semaphore(batch.max_sequences + batch.max_queued)  # the worker would refuse more
        self._loop, running = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        threading.Thread(target=_serve, args=(self._loop,), name="specdec-llm", daemon=True).start()
        self._stop = weakref.finalize(self, _stop, self._loop, running)
        try:
            _wait_for(self._submit(self._start(running, draft if choice.model else None, token)))
        except BaseException:
            self.close()
            raise
        self._text.context_length = self._worker.max_length  # less than the model's own if the KV cache is small

    def generate(
        self, prompts: Prompt | Iterable[Prompt], *, timeout_s: float | None = None, **options: Any
    ) -> list[GenerateReply]:
        """One whole reply for each prompt, in their order, or `n` for each. The options are the client's.

        A prompt is text, token ids or chat messages. All are checked before any is run. Raises `InvalidRequest`.
        """
        listed = _listed(prompts)
        answers: list[tuple[Job, Meter, list[Delta]]] = []
        for index, prompt in enumerate(listed):
            try:
                answers.append((*self._prepare(prompt, options), []))
            except InvalidRequest as error:
                if len(listed) > 1:
                    error.message += f" (at index {index} of the {len(listed)} prompts)"
                raise
        runs = (self._answer(job, meter, deltas.append) for job, meter, deltas in answers)
        _wait_for(self._submit(run_all(runs), timeout_s))
        wholes = [meter.count_sent(whole) for _, meter, deltas in answers for whole in merge(deltas)]
        return [write_reply(replace(whole, call_deltas=[]), bool(options.get("return_rounds"))) for whole in wholes]

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any
    ) -> Generator[GenerateReply, None, None]:
        """Yield the replies to one prompt as they come. Closing the generator cancels the request."""
        job, meter = self._prepare(prompt, options)
        deltas = queue.SimpleQueue[Delta | None]()  # None: the end
        running = self._submit(self._answer(job, meter, deltas.put), timeout_s)
        running.add_done_callback(lambda _: deltas.put(None))
        try:
            while delta := deltas.get():
                yield write_reply(meter.count_sent(delta), bool(options.get("return_rounds")))
            _wait_for(running)
        finally:
            running.cancel()

    def score(self, prompt: str | Sequence[int], *, top: int = 0, timeout_s: float | None = None) -> GenerateReply:
        """The log-probability of each token of the prompt, and the `top` best at its position, in `logprobs`."""
        return self.generate([prompt], timeout_s=timeout_s, echo=True, logprobs=top, max_tokens=0)[0]

    def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> list[int]:
        """The token ids that `generate` would read for the same arguments."""
        return tokenize(make_request(prompt, options), self._text)

    def close(self) -> None:
        """Free the models. This also happens when the object is dropped, and at exit."""
        self._stop()
        self.__dict__.pop("_worker", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> tuple[Job, Meter]:
        job = prepare(make_request(prompt, options), self._text)
        return job, Meter(job.sequences, time.monotonic(), job.num_prompt_tokens)

    def _submit(self, work: Coroutine[Any, Any, None], timeout_s: float | None = None) -> Future[None]:
        """Start `work` on this object's event loop."""
        if not self._stop.alive:
            work.close()
            raise Unavailable("this LLM is closed")
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, timeout_s), self._loop)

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

    async def _answer(self, job: Job, meter: Meter, put: Callable[[Delta], None]) -> None:
        await run_job(job, self._text.codec, meter, self._generate, put)

    async def _generate(self, sequence: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        async with self._places, contextlib.aclosing(self._worker.generate(sequence)) as updates:
            async for update in updates:
                yield update


def _wait_for(running: Future[None]) -> None:
    """Wait for the work to end, and raise its failure as the client would."""
    try:
        running.result()
    except TimeoutError:
        raise CallFailed("the deadline has passed", grpc.StatusCode.DEADLINE_EXCEEDED) from None
    except CancelledError:
        raise Unavailable("this LLM was closed") from None
    finally:
        running.cancel()  # after Ctrl-C


def _listed(prompts: Any) -> list[Prompt]:
    """One prompt or a list of them, as a list."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [cast(Prompt, prompts)]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping | Message) else items


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # which cancels what is left, and closes the loop
        loop.run_forever()


def _stop(loop: asyncio.AbstractEventLoop, running: contextlib.AsyncExitStack) -> None:
    stopped = asyncio.run_coroutine_threadsafe(running.aclose(), loop)
    stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if not threading.current_thread().name.startswith("specdec-"):  # the collector may run on any of our own
        stopped.exception()

"""The target's asyncio interface. It loads the model and runs the engine on a thread of their own."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TypeVar

from specdec_core.control.controller import DepthController
from specdec_core.control.interface import Measurement
from specdec_core.drafters.head import HeadDrafter
from specdec_core.drafters.interface import Drafter
from specdec_core.drafters.lookups import History
from specdec_core.drafters.ngram import NgramDrafter
from specdec_core.drafters.remote import RemoteDrafter
from specdec_core.engine.calibration import calibrate
from specdec_core.engine.engine import Engine
from specdec_core.engine.sequence import LiveSequence
from specdec_core.engine.snapshot import TargetSnapshot
from specdec_core.engine.streams import Stream, Streams
from specdec_core.errors import Overloaded, Unavailable
from specdec_core.link import messages
from specdec_core.link.client import LinkClient, LinkStatus
from specdec_core.link.connection import Handshake
from specdec_core.link.contention import placement
from specdec_core.link.transport import LinkTls
from specdec_core.loading.parallel.leader import Followers, Launch
from specdec_core.loading.selftest import self_test
from specdec_core.loading.target import load_target
from specdec_core.model_thread import ModelThread
from specdec_core.models.checkpoint import fetch
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.runner.interface import RunnerInfo
from specdec_core.sampling import fused
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.settings import BatchSettings, DrafterName, ModelSettings, SpeculationSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")


class TargetWorker:
    """Serves sequences from one target model.

    Call `start` first, and everything on the same event loop. `on_measurement` runs on the engine's thread.
    """

    info: RunnerInfo

    def __init__(
        self,
        model: ModelSettings,
        batch: BatchSettings,
        speculation: SpeculationSettings,
        *,
        link_token: str = "",
        link_tls: LinkTls | None = None,
        on_measurement: Callable[[Measurement], None] | None = None,
        release_draft_after_s: float = 60.0,
        launch_rank: Launch | None = None,
    ) -> None:
        self._model = model
        self._batch = batch
        self._speculation = speculation
        self._link_token = link_token
        self._link_tls = link_tls
        self._on_measurement = on_measurement
        self._release_draft_after_s = release_draft_after_s
        self._thread = ModelThread("specdec-target", self._step, self._on_exit)
        self._link: LinkClient | None = None
        self._followers = Followers(model, launch_rank) if model.tensor_parallel > 1 else None

    @property
    def max_length(self) -> int:
        """The longest sequence that fits both the model's context and the KV budget."""
        return min(self.info.context_length, self._engine.scheduler.max_length)

    @property
    def drafters(self) -> tuple[DrafterName, ...]:
        """Those that this target has, counting the draft model only while a link is set."""
        return tuple(name for name in self._engine.drafting.drafters if name != "model" or self._link)

    async def start(self) -> None:
        await self._thread.start(partial(self._load, asyncio.get_running_loop()))

    async def stop(self) -> None:
        """Stop the engine. Unfinished requests raise `Unavailable`."""
        self.disconnect_draft()
        await self._thread.stop()

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        """Yield a sequence's updates. Closing aborts it. Raises `InvalidRequest`, `Overloaded` or `Unavailable`."""
        if (num_held := len(self._streams.unfinished)) >= self._batch.max_sequences + self._batch.max_queued:
            raise Overloaded(f"the server already holds {num_held} sequences; try again shortly")
        sequence = await self._prepare(request)
        if not self._thread.is_alive:
            raise Unavailable("the replica has stopped")
        stream: Stream = asyncio.Queue()
        self._streams.unfinished.add(stream)
        self._thread.submit(partial(self._streams.add, sequence, stream))
        try:
            while isinstance(item := await stream.get(), SequenceUpdate):
                yield item
                if item.finish_reason:
                    return
            raise item
        finally:
            if stream in self._streams.unfinished:
                self._streams.unfinished.remove(stream)
                self._thread.submit(partial(self._streams.abort, request.sequence_id, stream))

    async def call(self, function: Callable[[Engine], T]) -> T:
        """Run `function` on the engine's thread, between two rounds."""
        return await self._thread.call(lambda: function(self._engine))

    def connect_draft(self, address: str, token: str | None = None) -> None:
        """Link to this draft server in place of any other, in the background, and reconnect whenever needed."""
        if self._link and self._link.address == address:
            return
        link = LinkClient(
            address,
            self._handshake,
            token=token or self._link_token,
            tls=self._link_tls,
            added_delay_s=lambda: self._engine.speculation.added_link_delay_ms / 1000,
            on_change=self._thread.wake,
        )
        self._set_link(link)

    def disconnect_draft(self) -> None:
        if self._link:
            self._set_link(None)

    def snapshot(self) -> TargetSnapshot:
        """The state after the latest round. It never waits for the engine's thread."""
        link = self._link.status() if self._link else LinkStatus()
        if link.state == "up" and self._remote.is_late:
            link = replace(link, state="late")
        fault = self._snapshot.fault or (self._followers.fault() if self._followers else None)
        stalled_s, is_alive = self._thread.stalled_s, self._thread.is_alive
        return replace(self._snapshot, link=link, fault=fault, stalled_s=stalled_s, is_alive=is_alive)

    async def _prepare(self, request: SequenceRequest) -> LiveSequence:
        if not request.sampling.grammar:
            return self._engine.prepare(request)
        compiled = self._engine.grammars.submit(request.sampling.grammar, request.cache_salt)
        with contextlib.suppress(Exception):  # `prepare` reports it
            await asyncio.wrap_future(compiled)
        return await asyncio.to_thread(self._engine.prepare, request)

    def _set_link(self, link: LinkClient | None) -> None:
        self._thread.submit(lambda: self._engine.controller.set_link(link.address if link else None))
        previous, self._link = self._link, link
        self._thread.wake()
        if previous:
            previous.close()

    # From here on, the engine's thread.

    def _load(self, loop: asyncio.AbstractEventLoop) -> None:
        loaded = self._followers.load() if self._followers else load_target(self._model)
        runner, self._experts = loaded.model, loaded.model.experts
        checkpoint = fetch(self._model)
        tokenizer = checkpoint.tokenizer
        info = runner.info
        if runner.device.type == "cuda" and (note := fused.fault(runner.device)):
            info = replace(info, notes=(*info.notes, note))
        controller = DepthController(self._speculation, release_after_s=self._release_draft_after_s)
        self._remote = RemoteDrafter(info.vocab_size, controller.observe_link, controller.observe_prefill)
        drafters: list[Drafter] = []
        if reason := self_test(runner):
            info = replace(info, notes=(*info.notes, f"Served without speculation: {reason}"))
            logger.warning("%s is served without speculation: %s", info.model, reason)
        else:
            history = History() if self._model.prefix_cache else None
            drafters = [self._remote, NgramDrafter(history), *(HeadDrafter(*each) for each in loaded.heads.items())]

        grammars = GrammarCompiler(tokenizer, info.vocab_size, checkpoint.eos_token_ids)
        self._engine = Engine(
            runner, grammars, drafters, controller, self._batch, self._speculation, self._on_measurement
        )
        for measurement in calibrate(runner) if drafters else ():
            controller.observe(monotonic(), measurement)
        self._engine.configure(self._speculation)  # so that the first request has a policy from those timings
        self._streams = Streams(self._engine, loop)
        where = placement(runner.device, info.num_threads * info.num_ranks)
        self._handshake = Handshake(messages.hello(tokenizer, info.vocab_size), tokenizer, where)
        self.info = info
        self._publish()

    def _step(self) -> bool:
        self._poll_link()
        if not self._engine.has_work:
            self._publish()
            return False
        events = self._engine.step(self._streams.deliver)
        self._publish()  # first, so that whoever has seen a sequence finish also sees it freed
        self._streams.deliver(events)
        return True

    def _poll_link(self) -> None:
        link = self._link
        connection = link.connection if link else None
        if connection:
            connection.keep_measured(is_busy=self._engine.has_work)
        self._remote.poll(connection)
        self._engine.controller.set_draft(
            is_answering=self._remote.is_answering, contention=connection.contention if connection else None
        )

    def _publish(self) -> None:
        scheduler = self._engine.scheduler
        self._snapshot = TargetSnapshot(
            num_running=len(scheduler.running),
            num_queued=len(scheduler.waiting),
            num_drafting=self._remote.num_drafting,
            kv=self._engine.runner.usage(),
            num_forwards=self._engine.num_forwards,
            num_preemptions=scheduler.num_preemptions,
            experts=self._experts.usage() if self._experts else None,
            fault=self._engine.fault,
        )

    def _on_exit(self) -> None:
        if self._followers:
            self._followers.close()
        if hasattr(self, "_streams"):  # it is not, if loading failed
            self._streams.fail_all(Unavailable("the replica has stopped"))

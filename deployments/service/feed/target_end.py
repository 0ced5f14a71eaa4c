"""The target's end: it runs what its gateways send, and sends each of them one message a round."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, suppress

from deployments.service.feed.channel import BROKEN, Address, Channel
from deployments.service.feed.messages import Abort, Event, Failure, Hello, Open, Paused, SoloRun, UpdateBatch
from deployments.service.feed.prefixes import TOKENS_PER_KEY, PrefixIndex
from deployments.service.feed.quarantine import NUM_TRIAL_ROUNDS, Quarantine
from specdec_core.errors import Overloaded, RequestFailed, SpecdecError
from specdec_core.request import SequenceRequest, SequenceUpdate

logger = logging.getLogger("ray.serve")

HEARTBEATS_PER_SILENCE = 4  # one late heartbeat must not look like a frozen target
MAX_PREFIX_KEYS = 2**15  # a million tokens, and 3 MB in each gateway

Updates = AsyncGenerator[SequenceUpdate, None]


class Feeds:
    """All the feeds of one target."""

    def __init__(
        self,
        replica_id: str,
        generate: Callable[[SequenceRequest], Updates],
        find_fault: Callable[[], str | None],
        *,
        prefix_cache_tokens: int,
        silent_after_s: float,
    ) -> None:
        self.replica_id = replica_id
        self.generate = generate
        self.find_fault = find_fault
        self.silent_after_s = silent_after_s
        self.prefixes = PrefixIndex(min(prefix_cache_tokens // TOKENS_PER_KEY, MAX_PREFIX_KEYS))
        self.quarantine = Quarantine()
        self.is_draining = False
        self._tasks: dict[Address, asyncio.Task[None]] = {}
        self._feeds: set[_Feed] = set()

    @property
    def num_sequences(self) -> int:
        return sum(len(feed.sequences) for feed in self._feeds)

    def join(self, gateway: Address) -> None:
        """Connect in the background, unless there is a feed to this gateway already."""
        if gateway not in self._tasks and not self.is_draining and self.find_fault() is None:
            self._tasks[gateway] = asyncio.create_task(self._serve(gateway))
            self._tasks[gateway].add_done_callback(lambda _: self._tasks.pop(gateway))

    async def drain(self) -> None:
        """Return once every gateway has hung up, which it does when its last sequence here has ended."""
        self.is_draining = True
        self.announce()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def announce(self, source: "_Feed | None" = None, prefix_keys: list[int] | None = None) -> None:
        """Tell the gateways what they cannot know by themselves."""
        for feed in self._feeds - {source}:
            if prefix_keys:
                feed.news.prefixes.append(prefix_keys)
            feed.has_news.set()

    async def _serve(self, gateway: Address) -> None:
        with ExitStack() as stack:
            try:
                async with asyncio.timeout(self.silent_after_s):
                    channel = await Channel.connect(gateway)
                    stack.callback(channel.close)
                    await channel.authenticate(gateway.key, own_role=b"target", peer_role=b"gateway")
                feed = _Feed(self, channel)
                self._feeds.add(feed)
                stack.callback(self.announce)
                stack.callback(self._feeds.remove, feed)
                await feed.run()
            except* BROKEN as errors:
                logger.info("The feed to %s:%d has ended: %r", gateway.host, gateway.port, errors.exceptions[0])


class _Feed:
    def __init__(self, target: Feeds, channel: Channel) -> None:
        self.sequences: dict[str, asyncio.Task[None]] = {}
        self.news = UpdateBatch(prefixes=[target.prefixes.everything()])
        self.has_news = asyncio.Event()
        self._target = target
        self._channel = channel

    async def run(self) -> None:
        """However this ends, the gateway's sequences end with it."""
        self._channel.send(Hello(self._target.replica_id, self._target.prefixes.max_keys))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sending())
            while True:
                match await self._channel.receive():
                    case Open() as order:
                        self._open(order, tasks)
                    case Abort(sequence_id) if sequence_id in self.sequences:
                        self._forget(sequence_id).cancel()

    async def _keep_sending(self) -> None:
        """A round wakes all its sequences at once, so each has added its update before this one's turn comes."""
        silent_after_s = self._target.silent_after_s
        while True:
            self._send()
            async with asyncio.timeout(silent_after_s):  # news does not pile up for a frozen gateway
                await self._channel.drain()
            with suppress(TimeoutError):
                async with asyncio.timeout(silent_after_s / HEARTBEATS_PER_SILENCE):
                    await self.has_news.wait()

    def _send(self) -> None:
        news, self.news = self.news, UpdateBatch()
        news.num_foreign = self._target.num_sequences - len(self.sequences)
        news.is_draining, news.fault = self._target.is_draining, self._target.find_fault()
        self.has_news.clear()
        self._channel.send(news)

    def _add(self, event: Event) -> None:
        self.news.events.append(event)
        self.has_news.set()

    def _open(self, order: Open, tasks: asyncio.TaskGroup) -> None:
        sequence_id = order.request.sequence_id
        if order.capacity is not None and self._target.num_sequences >= order.capacity:
            self._add(Failure(sequence_id, Overloaded("another gateway has taken the last place")))
            return
        self.sequences[sequence_id] = tasks.create_task(self._follow(order))
        self._target.prefixes.add(order.prefix_keys)
        self._target.announce(self, order.prefix_keys)

    def _forget(self, sequence_id: str) -> asyncio.Task[None]:
        self._target.announce(self)
        return self.sequences.pop(sequence_id)

    async def _follow(self, order: Open) -> None:
        sequence_id = order.request.sequence_id
        try:
            await (self._try(order.request) if order.is_suspect else self._run(order.request))
        except SpecdecError as error:
            self._add(Failure(sequence_id, error))
        except Exception as error:
            logger.exception("Sequence %s failed", sequence_id)
            self._add(Failure(sequence_id, RequestFailed(f"the target could not run this ({type(error).__name__})")))
        if sequence_id in self.sequences:
            self._forget(sequence_id)

    async def _run(self, request: SequenceRequest) -> None:
        def evict() -> None:
            if request.sequence_id in self.sequences:
                self._forget(request.sequence_id).cancel()
                self._add(Paused(request.sequence_id))

        async with self._target.quarantine.shared(evict), aclosing(self._target.generate(request)) as updates:
            async for update in updates:
                self._add(update)

    async def _try(self, request: SequenceRequest) -> None:
        """Both ends of the trial are sent at once, since the next forward may end the process."""
        async with self._target.quarantine.alone(), aclosing(self._target.generate(request)) as updates:
            self._add(SoloRun(request.sequence_id))
            self._send()
            for _ in range(NUM_TRIAL_ROUNDS):
                self._add(update := await anext(updates))
                if update.finish_reason:
                    break
            else:
                self._add(Paused(request.sequence_id))
            self._send()

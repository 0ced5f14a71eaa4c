"""The draft server: streams on the event loop, forwards on a thread of their own."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

import grpc

from specdec_core.backends.cpu import library
from specdec_core.draft_server.batcher import DraftBatcher
from specdec_core.draft_server.peer import Peer
from specdec_core.draft_server.translation import TranslatingRunner
from specdec_core.errors import ConfigError, InvalidRequest, ModelError
from specdec_core.link import messages, transport
from specdec_core.link.contention import placement
from specdec_core.link.local_socket import LocalSocketServer, Send
from specdec_core.loading.load import load_runner
from specdec_core.loading.selftest import self_test
from specdec_core.model_thread import ModelThread
from specdec_core.models.checkpoint import fetch
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.proto.draft_link_pb2_grpc import add_DraftLinkServicer_to_server
from specdec_core.runner.interface import KvUsage, RunnerInfo
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.settings import ModelSettings
from specdec_core.text.retokenize import Translator

MAX_OTHER_TOKENIZERS = 8  # each takes some tens of megabytes for as long as the server runs


class SendQueue:
    """Holds a stream's unsent messages, then the error that ends it, or None if the target has hung up."""

    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._items: asyncio.Queue[wire.DraftMessage | Exception | None] = asyncio.Queue()

    def put(self, item: wire.DraftMessage | Exception | None) -> None:
        if self.has_room.is_set() or not (isinstance(item, wire.DraftMessage) and item.HasField("push")):
            self._items.put_nowait(item)
        if self._items.qsize() >= transport.MAX_BACKLOG:
            self.has_room.clear()

    async def get(self) -> wire.DraftMessage | Exception | None:
        if self._items.qsize() <= transport.MAX_BACKLOG:
            self.has_room.set()
        return await self._items.get()


@dataclass(frozen=True, kw_only=True, slots=True)
class DraftSnapshot:
    num_sequences: int
    kv: KvUsage
    num_drafted_tokens: int
    num_links: int = 0
    stalled_s: float = 0.0  # how long the current forward has run
    is_alive: bool = True
    fault: str | None = None  # why the model can no longer take any forward


class DraftServer:
    """Serves any number of targets. Port 0 picks a free one."""

    info: RunnerInfo

    def __init__(
        self,
        model: ModelSettings,
        *,
        token: str,
        host: str = "127.0.0.1",
        port: int = 0,
        tls: transport.LinkTls | None = None,
    ) -> None:
        self.port = port
        self._model = model
        self._authorization = transport.authorization(token)
        self._host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        self._credentials = tls.server_credentials() if tls else None
        self._thread = ModelThread("specdec-draft", self._step)
        self._server: grpc.aio.Server | None = None
        self._num_links = 0
        self._translating: dict[tuple[str, int], DraftBatcher] = {}  # by the fingerprint and size of a vocabulary

    async def start(self) -> None:
        """Take the port, so that a taken one is reported before a long download, then load and serve."""
        server = grpc.aio.server(options=transport.SERVER_OPTIONS)
        add_DraftLinkServicer_to_server(self, server)
        address = f"{self._host}:{self.port}"
        try:
            if self._credentials:
                self.port = server.add_secure_port(address, self._credentials)
            else:
                self.port = server.add_insecure_port(address)
        except RuntimeError:
            causes = "the port is taken or the address is not this machine's"
            raise ConfigError(
                f"cannot listen on {address}: {causes}" + (", or the TLS files are bad" if self._credentials else "")
            ) from None
        self._server = server
        await self._thread.start(self._load)
        await server.start()

    async def stop(self) -> None:
        if self._server:
            await self._server.stop(grace=None)
        await self._thread.stop()

    def snapshot(self) -> DraftSnapshot:
        return dataclasses.replace(
            self._snapshot, num_links=self._num_links, stalled_s=self._thread.stalled_s, is_alive=self._thread.is_alive
        )

    async def Connect(self, incoming: AsyncIterator[wire.TargetMessage], context: grpc.aio.ServicerContext) -> None:
        if not transport.is_authorized(context, self._authorization):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the link's token is wrong (SPECDEC_LINK_TOKEN)")
        incoming = aiter(incoming)
        hello = (await anext(incoming, wire.TargetMessage())).hello
        if refusal := messages.mismatch(hello, self._hello):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        batcher = await self._batcher_for(hello, incoming, context)

        send_queue = SendQueue()
        loop = asyncio.get_running_loop()
        peer = Peer(hello.vocab_size, send=lambda message: loop.call_soon_threadsafe(send_queue.put, message))

        def submit(request: wire.RoundRequest, arrived_s: float, send: Send | None) -> None:
            library.wake()  # a forward follows
            try:
                batcher.submit(peer, request, arrived_s, send)
            except Exception as error:
                loop.call_soon_threadsafe(send_queue.put, error)

        def take_request(request: wire.RoundRequest, send: Send | None = None) -> None:
            self._thread.submit(partial(submit, request, monotonic(), send))

        reader = asyncio.create_task(self._read(incoming, batcher, peer, send_queue, take_request))
        local_socket = None
        with contextlib.suppress(OSError):
            local_socket = LocalSocketServer(self.port, take_request)
        self._num_links += 1
        try:
            welcome = messages.welcome(self.info, self._placement, local_socket.offer if local_socket else None)
            await context.write(wire.DraftMessage(welcome=welcome))
            while isinstance(item := await send_queue.get(), wire.DraftMessage):
                await context.write(item)
            if item:
                is_theirs = isinstance(item, InvalidRequest)
                await context.abort(
                    grpc.StatusCode.INVALID_ARGUMENT if is_theirs else grpc.StatusCode.INTERNAL, str(item)
                )
        finally:
            reader.cancel()
            if local_socket:
                local_socket.close()
            self._num_links -= 1
            self._thread.submit(partial(batcher.close_all, peer))

    async def _batcher_for(
        self, hello: wire.Hello, incoming: AsyncIterator[wire.TargetMessage], context: grpc.aio.ServicerContext
    ) -> DraftBatcher:
        """The batcher that works in this target's vocabulary. For a new one, the target is asked for its tokenizer."""
        if hello.tokenizer_fingerprint == self._hello.tokenizer_fingerprint:
            return self._batcher
        if (key := (hello.tokenizer_fingerprint, hello.vocab_size)) not in self._translating:
            if len(self._translating) >= MAX_OTHER_TOKENIZERS:
                refusal = f"the draft already translates for {MAX_OTHER_TOKENIZERS} other tokenizers; restart it"
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
            await context.write(wire.DraftMessage(tokenizer_request=wire.TokenizerRequest()))
            message = (await anext(incoming, wire.TargetMessage())).tokenizer
            try:
                batcher = await asyncio.to_thread(self._translating_batcher, message, hello.vocab_size)
            except Exception as error:  # `tokenizers` raises bare exceptions
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"the target's tokenizer is unusable: {error}")
            self._translating = {key: batcher} | self._translating  # a new dict, as the model's thread reads it
        return self._translating[key]

    def _translating_batcher(self, message: wire.Tokenizer, vocab_size: int) -> DraftBatcher:
        tokenizer = messages.read_tokenizer(message)
        runner = TranslatingRunner(self._batcher.runner, Translator(tokenizer, self._tokenizer), vocab_size)
        end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return DraftBatcher(runner, GrammarCompiler(tokenizer, vocab_size, end_ids))

    async def _read(
        self,
        incoming: AsyncIterator[wire.TargetMessage],
        batcher: DraftBatcher,
        peer: Peer,
        send_queue: SendQueue,
        take_request: Callable[[wire.RoundRequest], None],
    ) -> None:
        try:
            async for message in incoming:
                if message.HasField("heartbeat"):
                    send_queue.put(wire.DraftMessage(heartbeat=message.heartbeat))
                elif message.HasField("round"):
                    take_request(message.round)
                elif message.HasField("close"):
                    self._thread.submit(partial(batcher.close, peer, message.close.handle))
                await send_queue.has_room.wait()
        finally:
            send_queue.put(None)

    def _load(self) -> None:
        runner = load_runner(self._model, is_draft=True)
        if reason := self_test(runner):
            raise ModelError(f"{runner.info.model} cannot be a draft: {reason}")
        checkpoint = fetch(self._model, weights=False)
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._hello = messages.hello(tokenizer, runner.info.vocab_size)
        self._batcher = DraftBatcher(
            runner, GrammarCompiler(tokenizer, runner.info.vocab_size, checkpoint.eos_token_ids)
        )
        self.info, self._placement = runner.info, placement(runner.device, runner.info.num_threads)
        self._publish()

    def _step(self) -> bool:
        have_work = [batcher.step() for batcher in (self._batcher, *self._translating.values())]
        self._publish()
        return any(have_work)

    def _publish(self) -> None:
        batchers = (self._batcher, *self._translating.values())
        self._snapshot = DraftSnapshot(
            num_sequences=sum(len(each.sequences) for each in batchers),
            kv=self._batcher.runner.usage(),
            num_drafted_tokens=sum(each.num_drafted_tokens for each in batchers),
            fault=next((each.fault for each in batchers if each.fault), None),
        )

"""Both APIs on loopback without Ray, over real tiny models or over a script."""

import asyncio
import contextlib
import dataclasses
import json
import socket
import threading
import time
from types import SimpleNamespace

import httpx

from deployments.api.common.backend import Backend
from deployments.api.common.calls import CallLog
from deployments.api.common.service import Service
from deployments.service.gateway import servers
from deployments.settings.api import ApiSettings
from deployments.settings.config import change_speculation
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.request import RoundRecord, SequenceUpdate
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from tests import tiny

LINK_TOKEN = "a-token-for-tests"
TIDE = {"type": "object", "properties": {"port": {"type": "string"}}}  # a tool's parameters
TIDE_CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brést"}}</tool_call>'


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class LocalBackend(Backend):
    """What a backend needs besides `generate`."""

    def __init__(self):
        self.settings = SpeculationSettings()
        self.finished = []
        self.ready = True

    async def start(self):
        pass

    async def stop(self):
        pass

    def admit(self):
        return contextlib.nullcontext()

    async def is_ready(self):
        return self.ready

    def explain_wait(self):
        return "no target replica is ready"

    async def speculation_status(self):
        return {"settings": dataclasses.asdict(self.settings), "drafters": [], "pairs": [], "replicas": []}

    async def update_speculation(self, changes):
        self.settings = change_speculation(self.settings, changes)
        return await self.speculation_status()

    async def render_metrics(self):
        return f"requests_total {len(self.finished)}\n".encode()

    def record(self, finished):
        self.finished.append(finished)


class WorkerBackend(LocalBackend):
    """A real target, and a real draft behind the real link."""

    def __init__(self, target, draft, batch):
        super().__init__()
        self.worker = TargetWorker(ModelSettings(model=target), batch, self.settings, link_token=LINK_TOKEN)
        self.draft = draft and DraftServer(ModelSettings(model=draft), token=LINK_TOKEN)

    async def start(self):
        await self.worker.start()
        if self.draft:
            await self.draft.start()
            self.worker.connect_draft(f"127.0.0.1:{self.draft.port}")
            await asyncio.to_thread(wait_until, lambda: self.worker.snapshot().link.state == "up")

    async def stop(self):
        await self.worker.stop()
        if self.draft:
            await self.draft.stop()

    def generate(self, request):
        return self.worker.generate(request)

    async def speculation_status(self):
        return await super().speculation_status() | {"drafters": list(self.worker.drafters)}

    async def update_speculation(self, changes):
        status = await super().update_speculation(changes)
        await self.worker.call(lambda engine: engine.configure(self.settings))
        return status


class ScriptedBackend(LocalBackend):
    """Says what it was told to, and then the end token."""

    def __init__(self):
        super().__init__()
        self._tokenizer = tiny.byte_tokenizer()
        self.num_open = 0
        self.say("Hello")

    def say(self, text, *, per_round=3, then="stop"):
        """`then` may also be "hang", "vanish" or an error to raise."""
        self.token_ids = self._tokenizer.encode(text) + [tiny.EOS] * (then == "stop")
        self.per_round, self.then = per_round, then
        self.requests = []

    @property
    def prompt(self):
        return self._tokenizer.decode(self.requests[-1].prompt_ids)

    def assert_same_requests(self):
        first, *others = (dataclasses.replace(request, sequence_id="", request_id="") for request in self.requests)
        assert others and others == [first] * len(others)

    async def generate(self, request):
        self.requests.append(request)
        self.num_open += 1
        ids = self.token_ids[: request.max_tokens]
        reason = "stop" if tiny.EOS in ids else "length" if len(ids) == request.max_tokens else None
        try:
            for start in range(len(request.output_ids), len(ids), self.per_round):
                tokens = tuple(ids[start : start + self.per_round])
                yield SequenceUpdate(
                    sequence_id=request.sequence_id,
                    token_ids=tokens,
                    finish_reason=reason if start + self.per_round >= len(ids) else None,
                    round=RoundRecord(drafter="model", num_drafted=len(tokens), num_accepted=len(tokens) - 1),
                )
                await asyncio.sleep(0)
            if self.then == "hang":
                await asyncio.Event().wait()
            if isinstance(self.then, Exception):
                raise self.then
        finally:
            self.num_open -= 1


class WatchedCallLog(CallLog):
    num_open = 0

    @contextlib.contextmanager
    def recording(self, call, headers):
        self.num_open += 1
        try:
            with super().recording(call, headers):
                yield
        finally:
            self.num_open -= 1


@dataclasses.dataclass
class Served:
    url: str
    grpc_address: str
    backend: LocalBackend
    http: httpx.Client
    calls: WatchedCallLog

    def outcomes(self):
        """Waits for every call to end, since one may be counted after its caller has the last byte."""
        wait_until(lambda: not self.calls.num_open)
        return [finished.outcome for finished in self.backend.finished]

    def forget_calls(self):
        """For a test that shares the service: nothing of an earlier call is counted or logged after this."""
        self.outcomes()
        self.backend.finished.clear()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def events(self, path, **body):
        """Of a dialect that names each."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
        events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
        assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
        return events


@contextlib.contextmanager
def serving_backend(model, backend, **access):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    service = Service(ModelSettings(model=model), backend, ApiSettings(**access))
    service.calls = calls = WatchedCallLog(backend.record, service.settings.otlp_endpoint)
    running = _running(service)

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    ports = run(running.__aenter__())
    url = f"http://127.0.0.1:{ports.http}"
    try:
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
            yield Served(url, f"127.0.0.1:{ports.grpc}", backend, http, calls)
    finally:
        run(running.__aexit__(None, None, None))
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def serving(target, draft=None, *, batch=None, **access):
    """Serve the model `target`, drafted by `draft`."""
    return serving_backend(target, WorkerBackend(target, draft, batch or BatchSettings()), **access)


@contextlib.asynccontextmanager
async def _running(service):
    await service.backend.start()
    listener = socket.create_server(("127.0.0.1", 0))
    try:
        async with servers.serving(service, listener, "127.0.0.1", 0) as grpc_port:
            yield SimpleNamespace(http=listener.getsockname()[1], grpc=grpc_port)
    finally:
        await service.backend.stop()
        await service.calls.close()

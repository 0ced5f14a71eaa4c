"""A target and a draft in this process, joined by real gRPC."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass, replace

from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from tests import tiny

TOKEN = "test-token"
_ids = itertools.count()


def settings(model, **overrides):
    return model if isinstance(model, ModelSettings) else ModelSettings(model=model, num_threads=1, **overrides)


def encode(text):
    return tuple(tiny.byte_tokenizer().encode(text))


def request(prompt="Once upon a time", max_tokens=24, depth=0, drafters=("model",), *, extra=None, **sampling):
    return SequenceRequest(
        sequence_id=f"sequence-{next(_ids)}",
        prompt_ids=encode(prompt) if isinstance(prompt, str) else tuple(prompt),
        max_tokens=max_tokens,
        depth=depth,
        drafters=drafters,
        sampling=SamplingOptions(**sampling),
        **extra or {},
    )


def again(original, **changes):
    return replace(original, sequence_id=f"sequence-{next(_ids)}", **changes)


@dataclass
class Result:
    updates: list

    @property
    def token_ids(self):
        return [token for update in self.updates for token in update.token_ids]

    @property
    def logprobs(self):
        return [entry for update in self.updates for entry in update.logprobs]

    @property
    def finish_reason(self):
        return self.updates[-1].finish_reason if self.updates else None

    @property
    def rounds(self):
        return [update.round for update in self.updates if update.round]

    @property
    def num_drafted(self):
        return sum(record.num_drafted for record in self.rounds)

    @property
    def num_accepted(self):
        return sum(record.num_accepted for record in self.rounds)


async def run(worker, sequence_request):
    return Result([update async for update in worker.generate(sequence_request)])


async def run_all(worker, requests):
    return await asyncio.gather(*(run(worker, each) for each in requests))


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


async def link(worker, port):
    worker.connect_draft(f"127.0.0.1:{port}")
    await until(lambda: worker.snapshot().link.state == "up")


async def until_empty(*replicas):
    """Wait until these workers and servers hold no sequence and no KV."""
    await until(
        lambda: not any(each.snapshot().kv.num_sequences + each.snapshot().kv.num_live_pages for each in replicas)
    )


@contextlib.asynccontextmanager
async def running(replica):
    try:
        await replica.start()
        yield replica
    finally:
        await replica.stop()


def target(model, batch=None, speculation=None, link_token=TOKEN, **options):
    batch, speculation = batch or BatchSettings(), speculation or SpeculationSettings()
    return running(TargetWorker(settings(model), batch, speculation, link_token=link_token, **options))


def draft(model, **options):
    """Unquantised, unless `model` is settings: in 4 bits a tiny random model guesses next to nothing."""
    return running(DraftServer(settings(model, quantization="none"), token=TOKEN, **options))


@contextlib.asynccontextmanager
async def linked(target_model, draft_model, **options):
    async with draft(draft_model) as server, target(target_model, **options) as worker:
        await link(worker, server.port)
        yield worker, server

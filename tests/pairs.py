"""A real target and a real draft server in this process, for tests of what models put out."""

import asyncio
import contextlib
from dataclasses import dataclass

from specdec_core.engine.worker import TargetWorker
from specdec_core.link.server import DraftServer
from specdec_core.request import SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings


@dataclass
class Answer:
    updates: list

    @property
    def token_ids(self):
        return [token for update in self.updates for token in update.token_ids]

    @property
    def rounds(self):
        return [update.round for update in self.updates if update.round]

    @property
    def num_accepted(self):
        return sum(each.num_accepted for each in self.rounds)

    @property
    def num_drafted(self):
        return sum(each.num_drafted for each in self.rounds)


@contextlib.asynccontextmanager
async def running(target, draft=None, *, prefill_chunk=256, draft_context=None, **settings):
    async with contextlib.AsyncExitStack() as stack:
        model = ModelSettings(model=target, device="cpu", num_threads=1, **settings)
        worker = TargetWorker(model, BatchSettings(prefill_chunk=prefill_chunk), SpeculationSettings(), link_token="t")
        await worker.start()
        stack.push_async_callback(worker.stop)
        if draft:
            model = ModelSettings(model=draft, device="cpu", num_threads=1, context_length=draft_context)
            server = DraftServer(model, token="t")
            stack.push_async_callback(server.stop)
            await server.start()
            worker.connect_draft(f"127.0.0.1:{server.port}")
            stack.callback(worker.disconnect_draft)
            await worker.call(_wait_for_late_drafts)
            while worker.snapshot().link.state != "up":
                await asyncio.sleep(0.005)
        yield worker


async def ask(worker, prompt_ids, max_tokens, **fields):
    fields.setdefault("sequence_id", f"{id(asyncio.current_task())}")
    request = SequenceRequest(prompt_ids=tuple(prompt_ids), max_tokens=max_tokens, **fields)
    return Answer([update async for update in worker.generate(request)])


def prompt(length, seed=0):
    return [3 + (seed * 53 + index * index * 7 + index * 31) % 250 for index in range(length)]


def _wait_for_late_drafts(engine):
    """So that a busy machine cannot change how many tokens are drafted."""
    if remote := engine.drafting.drafters.get("model"):
        draft = remote.draft
        remote.draft = lambda orders, deadline_s: draft(orders, 60.0)

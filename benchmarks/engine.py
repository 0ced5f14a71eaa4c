"""A target in this process, for the benchmarks that look inside it or pin its threads."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from time import monotonic
from typing import Any

from deployments.profile.prompts import Prompt
from deployments.profile.results import Answer, Trial
from specdec_core.engine.worker import TargetWorker
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings
from specdec_core.text.chat import ChatTemplate

LINK_TIMEOUT_S = 600  # the draft may still be loading


class LocalAnswer(Answer):
    """With the streamed experts that were used after its first token."""

    expert_bytes: int = 0
    expert_hits: int = 0
    expert_misses: int = 0


def chat_request(checkpoint: Checkpoint, prompt: Prompt, max_tokens: int, **fields: Any) -> SequenceRequest:
    tokenizer, name = checkpoint.tokenizer, uuid.uuid4().hex
    text = ChatTemplate(tokenizer).render(list(prompt.messages)).text
    return SequenceRequest(
        sequence_id=name,
        prompt_ids=tuple(tokenizer.encode(text, add_special_tokens=False)),
        max_tokens=max_tokens,
        sampling=SamplingOptions(stop_token_ids=frozenset(checkpoint.eos_token_ids)),
        cache_salt=name,
        **fields,
    )


@contextlib.asynccontextmanager
async def started(model: ModelSettings, **options: Any) -> AsyncIterator[TargetWorker]:
    worker = TargetWorker(model, BatchSettings(), SpeculationSettings(), **options)
    try:
        await worker.start()
        yield worker
    finally:
        await worker.stop()


async def link(worker: TargetWorker, port: int) -> None:
    worker.connect_draft(f"127.0.0.1:{port}")
    async with asyncio.timeout(LINK_TIMEOUT_S):
        while worker.snapshot().link.state != "up":
            await asyncio.sleep(0.05)


async def answer(worker: TargetWorker, request: SequenceRequest) -> Trial:
    started_s, times_s, token_ids, before = monotonic(), [], [], None
    async for update in worker.generate(request):
        times_s.append(monotonic() - started_s)
        token_ids += update.token_ids
        before = before or worker.snapshot().experts
    result = LocalAnswer(
        first_chunk_s=times_s[0],
        last_chunk_s=times_s[-1],
        total_s=times_s[-1],
        num_tokens=len(token_ids),
        num_first_chunk_tokens=1,
        text="",
        token_ids=token_ids,
    )
    if before and (after := worker.snapshot().experts):
        result.expert_bytes = after.bytes_read - before.bytes_read
        result.expert_hits = after.num_hits - before.num_hits
        result.expert_misses = after.num_misses - before.num_misses
    return Trial(answers=[result], wall_s=result.total_s)


def peak_gb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9

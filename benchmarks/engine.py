"""One target in this process, for the benchmarks that compare ways to load a model."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from deployments.profile.prompts import Prompt
from deployments.profile.ratios import Sample
from specdec_core.control.interface import Measurement
from specdec_core.engine.worker import TargetWorker
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.settings import BatchSettings, ModelSettings, SpeculationSettings


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    decode_s: float = 0.0  # after the first token
    expert_bytes: int = 0  # read in that time, as are the next two
    expert_hits: int = 0
    expert_misses: int = 0
    rounds: Sequence[Measurement] = ()

    @property
    def sample(self) -> Sample:
        return len(self.token_ids) - 1, self.decode_s


def chat_request(checkpoint: Checkpoint, prompt: Prompt, max_tokens: int, **fields: Any) -> SequenceRequest:
    tokenizer, name = checkpoint.tokenizer, uuid.uuid4().hex
    text = tokenizer.renderer.apply_chat_template(list(prompt.messages), add_generation_prompt=True, tokenize=False)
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


async def answer(worker: TargetWorker, request: SequenceRequest) -> Answer:
    result, first_s, before = Answer(), 0.0, None
    async for update in worker.generate(request):
        first_s, before = first_s or monotonic(), before or worker.snapshot().experts
        result.token_ids += update.token_ids
        result.decode_s = monotonic() - first_s
    if before and (after := worker.snapshot().experts):
        result.expert_bytes = after.bytes_read - before.bytes_read
        result.expert_hits = after.num_hits - before.num_hits
        result.expert_misses = after.num_misses - before.num_misses
    return result

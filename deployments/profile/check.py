"""Run a pair for a moment in this process, over a real link, and ask the controller's estimates what it is worth."""

import asyncio
import contextlib
import copy
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from specdec_core.control.costs import LinkTime
from specdec_core.control.estimates import NGRAM, REMOTE, Estimates
from specdec_core.control.forecast import Forecast
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.request import RoundRecord, SamplingOptions, SequenceRequest
from specdec_core.runner.interface import KvUsage, RunnerInfo
from specdec_core.runner.plan import make_plan, peak_bytes
from specdec_core.settings import BatchSettings, DrafterName, ModelSettings, SpeculationSettings

DEPTH = 4
WIDTHS = (1, 2, 3, 4, 6, 8, 16)
KV_BUDGET_MB = 2048  # left to itself, the first model to load on a GPU would take all of its memory
LINK_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class LoadedModel:
    info: RunnerInfo
    kv: KvUsage
    load_bytes: int  # the most that loading the weights takes, as the check for fit counts it

    @property
    def kv_bytes_per_token(self) -> float:
        return self.kv.page_bytes / self.kv.page_size


@dataclass(frozen=True, kw_only=True)
class DrafterResult:
    tallies: list[tuple[int, int]]  # (accepted, tried) at each position, given that those before it were accepted
    step_s: float
    depth: int  # the best; 0 if none pays
    speedup: float  # at that depth; if none pays, at the one that loses least
    break_even_s: float | None  # the round trip at which it stops paying; None without a link or a gain


@dataclass(frozen=True, kw_only=True)
class PairTrial:
    models: list[LoadedModel]  # the target, then the draft
    verify_s: dict[int, float]  # by width
    drafters: dict[DrafterName, DrafterResult]


async def run_trial(
    target: ModelSettings,
    draft: ModelSettings | None,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    stop_token_ids: frozenset[int],
    on_step: Callable[[str], None],
) -> PairTrial:
    """Raises `ModelError` for a pair that cannot speculate."""
    rounds: dict[DrafterName, list[RoundRecord]] = {}
    async with _started(target, draft, on_step) as (worker, models):
        for drafter in [name for name in worker.drafters if name != NGRAM]:
            rounds[drafter] = []
            for index, prompt_ids in enumerate(prompts, 1):
                on_step(f"Measuring the {drafter} drafter on prompt {index} of {len(prompts)}")
                request = SequenceRequest(
                    sequence_id=f"{drafter}-{index}",
                    prompt_ids=tuple(prompt_ids),
                    max_tokens=max_tokens,
                    sampling=SamplingOptions(stop_token_ids=stop_token_ids),
                    depth=DEPTH,
                    drafters=(drafter,),
                )
                rounds[drafter] += [update.round async for update in worker.generate(request) if update.round]
        estimates = await worker.call(lambda engine: copy.deepcopy(engine.controller.estimates))

    context_length = round(mean(map(len, prompts)) + max_tokens / 2)
    return PairTrial(
        models=models,
        verify_s={width: float(estimates.verify.seconds(width, width * context_length)) for width in WIDTHS},
        drafters={name: _judge(name, records, estimates, context_length) for name, records in rounds.items()},
    )


def break_even_s(estimates: Estimates, context_length: int) -> float | None:
    """The longest round trip over which the controller would still draft for one stream."""

    def pays(link_s: float) -> bool:
        return _forecast(replace(estimates, link=LinkTime([link_s])), context_length).plan(REMOTE)[0] > 0

    if not pays(0.0):
        return None
    low_s, high_s = 0.0, float(estimates.verify.seconds(1))
    while pays(high_s):
        low_s, high_s = high_s, 2 * high_s
    for _ in range(16):
        middle_s = (low_s + high_s) / 2
        low_s, high_s = (middle_s, high_s) if pays(middle_s) else (low_s, middle_s)
    return low_s


def _forecast(estimates: Estimates, context_length: int) -> Forecast:
    return Forecast(estimates, SpeculationSettings(), 1, context_length)


def _judge(drafter: DrafterName, rounds: list[RoundRecord], estimates: Estimates, context_length: int) -> DrafterResult:
    forecast = _forecast(estimates, context_length)
    depth, tokens_per_s = forecast.plan(drafter)
    by_depth = forecast.tokens_per_s_by_depth(drafter)
    tallies = [
        (sum(each.num_accepted > position for each in tried), len(tried))
        for position in range(DEPTH)
        if (tried := [each for each in rounds if each.num_accepted >= position < each.num_drafted])
    ]
    return DrafterResult(
        tallies=tallies,
        step_s=float(estimates.step(drafter).seconds(1)),
        depth=depth,
        speedup=float((tokens_per_s if depth else by_depth[1:].max()) / by_depth[0]),
        break_even_s=break_even_s(estimates, context_length) if drafter == REMOTE else None,
    )


@contextlib.asynccontextmanager
async def _started(
    target: ModelSettings, draft: ModelSettings | None, on_step: Callable[[str], None]
) -> AsyncIterator[tuple[TargetWorker, list[LoadedModel]]]:
    token = secrets.token_hex(16)
    async with contextlib.AsyncExitStack() as stack:
        on_step(f"Loading and timing {target.model}")
        worker = TargetWorker(_modest(target), BatchSettings(), SpeculationSettings(), link_token=token)
        await worker.start()
        stack.push_async_callback(worker.stop)
        if not worker.drafters:
            raise ModelError(" ".join(worker.info.notes))
        models = [LoadedModel(worker.info, worker.snapshot().kv, _load_bytes(target, is_draft=False))]
        if draft:
            on_step(f"Loading {draft.model}")
            server = DraftServer(_modest(draft), token=token)
            stack.push_async_callback(server.stop)
            await server.start()
            stack.callback(worker.disconnect_draft)
            await _link(worker, server)
            models.append(LoadedModel(server.info, server.snapshot().kv, _load_bytes(draft, is_draft=True)))
        yield worker, models


def _load_bytes(settings: ModelSettings, *, is_draft: bool) -> int:
    checkpoint = fetch(settings)
    return peak_bytes(checkpoint, make_plan(checkpoint, settings, is_draft=is_draft))


def _modest(settings: ModelSettings) -> ModelSettings:
    return replace(settings, kv_budget_mb=settings.kv_budget_mb or KV_BUDGET_MB)


async def _link(worker: TargetWorker, server: DraftServer) -> None:
    worker.connect_draft(f"127.0.0.1:{server.port}")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LINK_TIMEOUT_S):
            while worker.snapshot().link.state == "connecting":
                await asyncio.sleep(0.01)
    if (link := worker.snapshot().link).state in ("connecting", "refused"):
        raise ModelError(f"The target could not link to its draft: {link.detail}")

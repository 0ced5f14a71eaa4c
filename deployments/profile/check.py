"""Run a pair for a moment in this process, over a real link, in turns with plain decoding."""

import asyncio
import contextlib
import copy
import itertools
import secrets
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, quantiles
from time import monotonic

from deployments.profile.ratios import Ratio, Sample, paired_ratio
from specdec_core.control.costs import LinkTime
from specdec_core.control.estimates import Estimates
from specdec_core.control.messages import DepthRule, TargetState
from specdec_core.control.policy import rule_now
from specdec_core.draft_server.server import DraftServer
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import ModelError
from specdec_core.loading.plan import make_plan, peak_bytes
from specdec_core.models.checkpoint import fetch
from specdec_core.request import RoundRecord, SamplingOptions, SequenceRequest
from specdec_core.runner.interface import KvUsage, RunnerInfo
from specdec_core.settings import BatchSettings, DrafterName, ModelSettings, SpeculationSettings

FIRST_DEPTH = 4  # for the first prompt; the others get the depth that seems best by then
NUM_PLAIN_TOKENS = 12  # before and after each answer, so that a drift of the machine falls on both alike
MAX_SPREAD = 1.5  # of the ninth decile of plain rounds over the first
MAX_FALL = 0.85  # of a wider forward's time over a narrower one's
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
    predicted: float  # the speed-up at that depth; if none pays, at the one that loses least
    measured: Ratio | None  # over plain decoding, on the same prompts
    break_even_s: float | None  # the round trip at which it stops paying; None without a link or a gain


@dataclass(frozen=True, kw_only=True)
class PairTrial:
    models: list[LoadedModel]  # the target, then the draft
    verify_s: dict[int, float]  # by width
    plain_s: list[float]  # of each plain round
    drafters: dict[DrafterName, DrafterResult]

    @property
    def noise(self) -> str | None:
        """What shows that the machine was too unsteady to time, if anything does."""
        deciles = quantiles(self.plain_s, n=10, method="inclusive") if len(self.plain_s) > 1 else [1.0]
        if deciles[-1] > MAX_SPREAD * deciles[0]:
            return f"the same forward took from {1e3 * deciles[0]:.1f} to {1e3 * deciles[-1]:.1f} ms"
        for narrow, wide in itertools.combinations(self.verify_s, 2):
            if self.verify_s[wide] < MAX_FALL * self.verify_s[narrow]:
                return f"a forward of {wide} tokens seemed faster than one of {narrow}"
        return None


@dataclass
class _Timings:
    """Of one drafter, over all prompts."""

    rounds: list[RoundRecord] = field(default_factory=list)
    pairs: list[tuple[Sample, Sample]] = field(default_factory=list)  # with it, and plain
    plain_s: list[float] = field(default_factory=list)


async def run_trial(
    target: ModelSettings,
    draft: ModelSettings | None,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    stop_token_ids: frozenset[int],
    on_step: Callable[[str], None],
    skipped: Collection[DrafterName] = (),
) -> PairTrial:
    """Measure each drafter that the pair has, but the `skipped`. Raises `ModelError` if the pair cannot speculate."""
    timings: dict[DrafterName, _Timings] = {}
    context_length = round(mean(map(len, prompts)) + max_tokens / 2)
    async with _started(target, draft, on_step) as (worker, models):
        estimates = await _estimates(worker)
        for drafter in [name for name in worker.drafters if name not in skipped]:
            timings[drafter], depth = _Timings(), FIRST_DEPTH
            for index, prompt_ids in enumerate(prompts, 1):
                on_step(f"Measuring the {drafter} drafter on prompt {index} of {len(prompts)}")
                request = SequenceRequest(
                    sequence_id=f"{drafter}-{index}",
                    prompt_ids=tuple(prompt_ids),
                    max_tokens=max_tokens,
                    sampling=SamplingOptions(stop_token_ids=stop_token_ids),
                    depth=None if drafter == "ngram" else depth,  # a lookup's depth goes by the length of its match
                    drafters=(drafter,),
                )
                await _compare(worker, request, timings[drafter])
                estimates = await _estimates(worker)
                depth = _rule(estimates, drafter, context_length).best_depth

    return PairTrial(
        models=models,
        verify_s={width: float(estimates.verify.seconds(width, width * context_length)) for width in WIDTHS},
        plain_s=[seconds for each in timings.values() for seconds in each.plain_s],
        drafters={name: _summarise(name, each, estimates, context_length) for name, each in timings.items()},
    )


def break_even_s(estimates: Estimates, context_length: int) -> float | None:
    """The longest round trip over which one stream would still gain from a draft that takes turns with the target."""

    def pays(link_s: float) -> bool:
        return _rule(replace(estimates, link=LinkTime([link_s])), "model", context_length).depth > 0

    if not pays(0.0):
        return None
    low_s, high_s = 0.0, float(estimates.verify.seconds(1))
    while pays(high_s):
        low_s, high_s = high_s, 2 * high_s
    for _ in range(16):
        middle_s = (low_s + high_s) / 2
        low_s, high_s = (middle_s, high_s) if pays(middle_s) else (low_s, middle_s)
    return low_s


async def _compare(worker: TargetWorker, request: SequenceRequest, timings: _Timings) -> None:
    plain = replace(request, depth=0, max_tokens=min(NUM_PLAIN_TOKENS, request.max_tokens))
    before, drafted, after = [
        await _decode(worker, replace(each, sequence_id=f"{request.sequence_id}-{turn}"))
        for turn, each in enumerate((plain, request, plain))
    ]
    timings.rounds += [record for record, _, _ in drafted]
    timings.plain_s += [record.verify_s for record, _, _ in before + after]
    with_drafts, without = (
        (sum(num_tokens for _, num_tokens, _ in rounds), sum(seconds for _, _, seconds in rounds))
        for rounds in (drafted, before + after)
    )
    timings.pairs.append((with_drafts, without))


async def _decode(worker: TargetWorker, request: SequenceRequest) -> list[tuple[RoundRecord, int, float]]:
    """Each round after the first token, with the tokens that it committed and the seconds since the one before."""
    rounds, last_s = [], monotonic()
    async for update in worker.generate(request):
        if update.round:
            rounds.append((update.round, len(update.token_ids), monotonic() - last_s))
        last_s = monotonic()
    return rounds


async def _estimates(worker: TargetWorker) -> Estimates:
    estimates = await worker.call(lambda engine: copy.deepcopy(engine.controller.estimates))
    estimates.refit(0.0)
    return estimates


def _rule(estimates: Estimates, drafter: DrafterName, context_length: int) -> DepthRule:
    return rule_now(estimates, TargetState(settings=SpeculationSettings(), context_length=context_length), drafter)


def _summarise(drafter: DrafterName, timings: _Timings, estimates: Estimates, context_length: int) -> DrafterResult:
    rule = _rule(estimates, drafter, context_length)
    tallies = [
        (sum(each.num_accepted > position for each in tried), len(tried))
        for position in range(FIRST_DEPTH)
        if (tried := [each for each in timings.rounds if each.num_accepted >= position < each.num_drafted])
    ]
    return DrafterResult(
        tallies=tallies,
        step_s=float(estimates.step(drafter).seconds(1)),
        depth=rule.best_depth if rule.depth else 0,
        predicted=rule.speedup,
        measured=paired_ratio(timings.pairs),
        break_even_s=break_even_s(estimates, context_length) if drafter == "model" else None,
    )


@contextlib.asynccontextmanager
async def _started(
    target: ModelSettings, draft: ModelSettings | None, on_step: Callable[[str], None]
) -> AsyncIterator[tuple[TargetWorker, list[LoadedModel]]]:
    token = secrets.token_hex(16)
    async with contextlib.AsyncExitStack() as stack:
        on_step(f"Loading and timing {target.model}")
        worker = TargetWorker(_with_kv_budget(target), BatchSettings(), SpeculationSettings(), link_token=token)
        await worker.start()
        stack.push_async_callback(worker.stop)
        if not worker.drafters:
            raise ModelError(" ".join(worker.info.notes))
        models = [LoadedModel(worker.info, worker.snapshot().kv, _load_bytes(target, is_draft=False))]
        if draft:
            on_step(f"Loading {draft.model}")
            server = DraftServer(_with_kv_budget(draft), token=token)
            stack.push_async_callback(server.stop)
            await server.start()
            stack.callback(worker.disconnect_draft)
            await _link(worker, server)
            models.append(LoadedModel(server.info, server.snapshot().kv, _load_bytes(draft, is_draft=True)))
        yield worker, models


def _load_bytes(settings: ModelSettings, *, is_draft: bool) -> int:
    checkpoint = fetch(settings)
    return peak_bytes(checkpoint, make_plan(checkpoint, settings, is_draft=is_draft))


def _with_kv_budget(settings: ModelSettings) -> ModelSettings:
    return replace(settings, kv_budget_mb=settings.kv_budget_mb or KV_BUDGET_MB)


async def _link(worker: TargetWorker, server: DraftServer) -> None:
    worker.connect_draft(f"127.0.0.1:{server.port}")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LINK_TIMEOUT_S):
            while worker.snapshot().link.state == "connecting":
                await asyncio.sleep(0.01)
    if (link := worker.snapshot().link).state in ("connecting", "refused"):
        raise ModelError(f"The target could not link to its draft: {link.detail}")

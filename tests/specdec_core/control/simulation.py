"""A made-up target, draft and link on a virtual clock, which drive a controller the way the round loop does."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from specdec_core.control.controller import DepthController
from specdec_core.control.coordinator import CoordinatorState
from specdec_core.control.costs import CALIBRATION_WIDTHS
from specdec_core.control.interface import (
    Candidate,
    Cut,
    DraftOutcome,
    DraftTiming,
    DraftTokens,
    Measurement,
    Offer,
    Order,
    Plan,
)
from specdec_core.control.messages import PairKey
from specdec_core.settings import SpeculationSettings

KEY = PairKey(
    target_model="target",
    target_revision="1",
    draft_model="draft",
    draft_revision="1",
    draft_hardware="a processor",
    device="cpu",
    dtype="float32",
    kernel="native",
    num_threads=2,
)
TICK_S = 1.0  # between reports
HEARTBEAT_S = 0.5


def cpu(width):
    return 110 + 2 * min(width - 1, 5) + 18 * max(width - 6, 0) + 30 * ((width - 1) // 6)


def quantised(width):
    return 40 + 6 * width


def flat(width):
    return 100 + 0.2 * width


def steep(width):
    return 100 * width


def stepped(width):
    return 100 * math.ceil(width / 4) ** 0.9


def buckets(width):
    return 20 + 0.12 * next(size for size in (1, 8, 16, 32, 64, 128, 256, 512, 4096) if size >= width)


@dataclass(frozen=True, kw_only=True)
class World:
    verify_ms: Callable[[int], float] = cpu
    step_ms: float = 10.0
    link_ms: float = 1.5
    is_recorded: bool = False  # the text is trace.json: see benchmarks/record_trace.py. If not, confidence is noise
    acceptance: float = 0.72  # of a text that is not recorded
    spread: float = 0.0  # requests lie this far to either side of `acceptance`
    drafters: tuple[str, ...] = ("model",)
    has_leaves: bool = False
    ahead_slowdown: float | None = None  # of the target while the draft runs ahead; None: it is set not to
    hit_rate: float = 0.7
    num_streams: int = 1
    prompt_length: int = 60
    is_prefill_free: bool = True
    is_prompt_cached: bool = False  # by the target, and not by the draft
    max_tokens: int = 96
    reply_length: int | None = None  # where replies stop by themselves
    noise: float = 0.1
    stall_chance: float = 0.0
    is_draft_frozen: bool = False


class Token(NamedTuple):
    rank: int  # 1 or 2 among the draft's choices; 0 if it is neither
    confidence: float
    second_confidence: float = 0.0
    match_length: int = 0  # of the n-gram lookup before this token
    num_looked_up: int = 0  # tokens that this lookup gets right


@cache
def recorded():
    return [[Token(*row) for row in rows] for rows in json.loads(Path(__file__).with_name("trace.json").read_text())]


@cache
def text(world, number):
    """Request `number` is the same text for every controller, so that they are compared on equal terms."""
    if world.is_recorded:
        return recorded()[number % len(recorded())][: world.reply_length or world.max_tokens]
    rng, chance = random.Random(number), world.acceptance + world.spread * math.sin(2.4 * number)
    return [
        Token(int(rng.random() < chance), rng.uniform(0.3, 0.9)) for _ in range(world.reply_length or world.max_tokens)
    ]


@dataclass
class Stream:
    name: str
    tokens: list[Token]  # that are yet to come
    num_behind: int
    num_committed: int = 0
    is_ahead: bool = False


@dataclass
class Run:
    seconds: float = 0.0
    num_tokens: int = 0
    drafting_s: float = 0.0
    num_probes: int = 0
    num_late: int = 0
    num_leaves: int = 0
    ahead: list[bool] = field(default_factory=list)  # by round
    depths: list[tuple[float, int]] = field(default_factory=list)  # (seconds, the largest depth ordered), but probes
    orders: list[Order] = field(default_factory=list)
    accepted: Counter = field(default_factory=Counter)  # by drafter

    @property
    def speed(self):
        return self.num_tokens / self.seconds


class Target:
    """Its controller sees timings with noise, drift and stalls. A `Run` is scored without them, to take out luck."""

    def __init__(self, controller, coordinator=None, *, seed=0, name="target", key=KEY):
        self.controller, self.coordinator, self.name, self.key = controller, coordinator, name, key
        self.now_s = self._report_s = self._heartbeat_s = self._draft_free_s = self._drift = 0.0
        self._rng, self._streams, self._num_requests = random.Random(seed), [], 0

    @classmethod
    def start(cls, world, coordinator=None, *, seed=0, name="target", key=KEY, link="draft", **settings):
        """The production path: controller, report, coordinator, policy, plan."""
        settings.setdefault("ahead", "auto" if world.ahead_slowdown else "off")
        controller = DepthController(SpeculationSettings(**settings))
        target = cls(controller, coordinator or CoordinatorState(), seed=seed, name=name, key=key)
        for width in CALIBRATION_WIDTHS:
            verify_s = target._timed(world, world.verify_ms(width))
            controller.observe(0.0, Measurement(width=width, num_sequences=1, verify_s=verify_s))
        controller.set_link(link)
        target._tick(world)
        return target

    def run(self, world, seconds=math.inf, *, num_requests=None, fixed_depth=None):
        """Decode for so long, or else exactly requests 0 to `num_requests` - 1."""
        run, numbers = Run(), iter(range(num_requests or 10**9))
        self._end(world, self._streams[0 if num_requests else world.num_streams :])
        if self._draft_free_s == math.inf and not world.is_draft_frozen:
            self._draft_free_s = 0.0
        while run.seconds < seconds:
            while len(self._streams) < world.num_streams and (number := next(numbers, None)) is not None:
                self._begin(world, number if num_requests else self._num_requests, fixed_depth, run)
            if not self._streams:
                break
            self._round(world, fixed_depth, run)
        return run

    def report(self):
        self.controller.apply(self.coordinator.report(self.now_s, self.name, self.key, self.controller.take_report()))

    def status(self):
        return next(pair for pair in self.coordinator.status()["pairs"] if pair["target_id"] == self.name)

    def _begin(self, world, number, fixed_depth, run):
        self._num_requests += 1
        stream = Stream(f"{self._num_requests}", text(world, number), num_behind=world.prompt_length)
        self._streams.append(stream)
        if "model" not in world.drafters or fixed_depth == 0:
            return
        self._describe_draft(world)
        candidate = replace(
            self._candidate(world, stream, None), offers={"model": Offer(max_depth=1, num_behind=world.prompt_length)}
        )
        if fixed_depth or self.controller.should_prefill(candidate, "model", world.num_streams):
            stream.num_behind = 0
            run.seconds += 0 if world.is_prefill_free else 1e-3 * _draft_ms(world, 0, 1, world.prompt_length)

    def _describe_draft(self, world):
        self.controller.set_draft(is_answering=not world.is_draft_frozen, contention=1 if world.is_prefill_free else 2)

    def _end(self, world, streams):
        for stream in list(streams):
            self.controller.end(
                self._candidate(world, stream, None), reached_limit=stream.num_committed >= world.max_tokens
            )
            self._streams.remove(stream)

    def _round(self, world, fixed_depth, run):
        plan = Plan(orders={})
        if is_offered := fixed_depth is not None or self.controller.wants_offers(self.now_s, len(self._streams)):
            candidates = [self._candidate(world, stream, fixed_depth) for stream in self._streams]
            plan = self.controller.plan(self.now_s, candidates, 0)
        drafts, timings, drafting_s = self._draft(world, plan)
        cuts = self.controller.trim(drafts) if drafts else {}
        width = len(self._streams) + sum(cut.depth + len(cut.leaves) for cut in cuts.values())
        verify_ms = world.verify_ms(width) * (world.ahead_slowdown if plan.ahead else 1)
        verify_s, outcomes = self._timed(world, verify_ms), []
        for stream in self._streams:
            stream.is_ahead = stream.name in plan.ahead
            looks_up = is_offered and "ngram" in world.drafters
            outcomes += self._commit(stream, drafts.get(stream.name), cuts.get(stream.name, Cut(0)), looks_up, run)
        self.now_s += verify_s + sum(timing.draft_s + timing.link_s for timing in timings)
        measurement = Measurement(
            width=width,
            num_sequences=len(self._streams),
            verify_s=verify_s,
            timings=timings,
            outcomes=outcomes,
            drafted=[(cut.depth, 0) for cut in cuts.values() if cut.depth],
        )
        self.controller.observe(self.now_s, measurement)
        self._end(world, [stream for stream in self._streams if not stream.tokens])
        self._tick(world)

        run.seconds += drafting_s + 1e-3 * verify_ms
        run.drafting_s += drafting_s
        run.num_probes += plan.is_probe
        run.num_late += any(timing.is_late for timing in timings)
        run.orders += plan.orders.values()
        run.ahead.append(bool(plan.ahead))
        if not plan.is_probe:
            run.depths.append((run.seconds, max((order.depth for order in plan.orders.values()), default=0)))

    def _candidate(self, world, stream, fixed_depth):
        room, match_length, offers = len(stream.tokens) - 1, stream.tokens[0].match_length if stream.tokens else 0, {}
        if "model" in world.drafters and self.now_s >= self._draft_free_s:
            offers["model"] = Offer(max_depth=max(room, 1), num_behind=stream.num_behind)
        if "ngram" in world.drafters and match_length:
            offers["ngram"] = Offer(max_depth=max(room, 1), match_length=match_length)
        return Candidate(
            sequence_id=stream.name,
            context_length=0,
            num_remaining=world.max_tokens - stream.num_committed,
            offers=offers,
            fixed_depth=fixed_depth,
            num_prompt_tokens=world.prompt_length,
            num_prefill_tokens=0 if world.is_prompt_cached else world.prompt_length,
            num_generated=stream.num_committed,
        )

    def _draft(self, world, plan):
        drafts, remote = {}, []
        for stream in self._streams:
            order = plan.orders.get(stream.name)
            if order and order.drafter == "ngram":
                drafts[stream.name] = DraftTokens(drafter="ngram", token_ids=[0] * order.depth)
            elif order:
                drafts[stream.name] = _guess(stream.tokens, order, world.has_leaves)
                remote.append(stream)
        if not remote:
            return drafts, [], 0.0
        if plan.ahead:
            return self._take_ready(world, plan, drafts, remote)
        num_steps = max(len(drafts[stream.name].token_ids) for stream in remote)
        num_behind = sum(stream.num_behind for stream in remote)
        draft_ms = math.inf if world.is_draft_frozen else _draft_ms(world, num_steps, len(remote), num_behind)
        # These stalls end before the deadline, so that they reach the estimators. Longer ones are a frozen draft.
        draft_s, link_s = self._timed(world, draft_ms, stall_s=0.2), self._timed(world, world.link_ms, stall_s=0.2)
        is_late = draft_s + link_s > plan.deadline_s
        for stream in remote:
            stream.num_behind = 0
            if is_late:
                self._draft_free_s = self.now_s + draft_s + link_s
                del drafts[stream.name]
        timing = DraftTiming(
            drafter="model",
            num_sequences=len(remote),
            num_steps=num_steps,
            num_caught_up=num_behind,
            draft_s=0.0 if is_late else draft_s,
            link_s=plan.deadline_s if is_late else link_s,
            is_late=is_late,
        )
        return drafts, [timing], min(1e-3 * (draft_ms + world.link_ms), plan.deadline_s)

    def _take_ready(self, world, plan, drafts, remote):
        """After a miss, wait if the two tokens that a draft brings are worth it."""
        missed = [stream for stream in remote if not (stream.is_ahead and self._rng.random() < world.hit_rate)]
        wait_s = 1e-3 * (world.link_ms + _draft_ms(world, 3, len(missed), 0)) * bool(missed)
        if plan.tokens_per_s * wait_s > 2 * len(missed):
            wait_s = 0.0
            for stream in missed:
                del drafts[stream.name]
        counts = {"num_sequences": len(remote), "num_ahead": len(remote), "num_hits": len(remote) - len(missed)}
        return drafts, [DraftTiming(drafter="model", num_steps=0, draft_s=0.0, link_s=wait_s, **counts)], wait_s

    def _commit(self, stream, draft, cut, looks_up, run):
        tokens, drafter = stream.tokens, draft and draft.drafter
        num_right = {"model": len([*takewhile(lambda t: t.rank == 1, tokens[:99])]), "ngram": tokens[0].num_looked_up}
        num_accepted = min(num_right[drafter], cut.depth) if draft else 0
        is_leaf_right = num_accepted in cut.leaves and tokens[num_accepted].rank == 2
        num_committed = min(1 + num_accepted + is_leaf_right, len(tokens))

        def outcome(drafter, num_checked, **fields):
            num_accepted = min(num_right[drafter], num_checked)
            if drafter == "model" and draft.second_confidences and num_accepted < num_checked:
                wrong = tokens[num_accepted]
                fields |= {"second_confidence": wrong.second_confidence, "is_second_right": wrong.rank == 2}
            fields["match_length"] = tokens[0].match_length if drafter == "ngram" else 0
            return DraftOutcome(
                sequence_id=stream.name, drafter=drafter, num_checked=num_checked, num_accepted=num_accepted, **fields
            )

        if draft:
            run.accepted[drafter] += num_accepted
            run.num_leaves += len(cut.leaves)
            num_checked = max(cut.depth, min(len(draft.token_ids), num_committed))
            yield outcome(drafter, num_checked, confidences=draft.confidences)
        if looks_up and tokens[0].match_length and drafter != "ngram":
            yield outcome("ngram", num_committed, was_verified=False)
        stream.num_behind = 0 if stream.is_ahead else stream.num_behind + num_committed * (drafter != "model")
        stream.tokens = tokens[num_committed:]
        stream.num_committed += num_committed
        run.num_tokens += num_committed

    def _tick(self, world):
        if self.now_s >= self._heartbeat_s:
            self._heartbeat_s = self.now_s + HEARTBEAT_S
            self._drift = 0.98 * self._drift + self._rng.gauss(0, 0.2 * world.noise)
            self._describe_draft(world)
            if not world.is_draft_frozen:
                self.controller.observe_link(self._timed(world, world.link_ms))
        if self.coordinator and self.now_s >= self._report_s:
            self._report_s = self.now_s + TICK_S
            self.report()

    def _timed(self, world, milliseconds, stall_s=2.0):
        stall_s *= self._rng.random() < world.stall_chance
        return 1e-3 * milliseconds * math.exp(self._drift + self._rng.gauss(0, world.noise)) + stall_s


def _draft_ms(world, num_steps, num_sequences, num_behind):
    return world.step_ms * (num_steps * (0.9 + 0.1 * num_sequences) + 0.13 * num_behind)


def _guess(tokens, order, has_leaves):
    """Past a wrong guess, the confidences are those of the true text. Only their spread matters there."""
    num_guessed, product = 0, 1.0
    while num_guessed < order.depth and product >= order.min_confidence:
        product *= tokens[num_guessed].confidence
        num_guessed += 1
    guessed = tokens[: max(num_guessed, 1)]
    return DraftTokens(
        drafter="model",
        token_ids=[0] * len(guessed),
        confidences=[token.confidence for token in guessed],
        second_ids=[1] * len(guessed) * has_leaves,
        second_confidences=[token.second_confidence for token in guessed] * has_leaves,
    )


class FixedDepth:
    """The yardstick. It shares no code with the controller under test."""

    def __init__(self, depth):
        self._depth = depth

    def plan(self, now_s, candidates, num_prefill_tokens):
        orders = {
            each.sequence_id: Order(drafter=drafter, depth=min(self._depth, each.offers[drafter].max_depth))
            for each in candidates
            if self._depth and (drafter := min(each.offers, default=None))
        }
        return Plan(orders=orders, deadline_s=math.inf)

    def trim(self, drafts):
        return {name: Cut(len(draft.token_ids)) for name, draft in drafts.items()}

    def should_prefill(self, *_):
        return self._depth > 0

    def observe(self, *_, **__):
        pass

    wants_offers = should_prefill
    observe_link = end = set_draft = observe


@cache
def fixed_speeds(world, num_requests, depths=(0, 1, 2, 3, 4, 5, 7, 8, 11, 15)):
    """Tokens a second by fixed depth."""
    return {depth: Target(FixedDepth(depth)).run(world, num_requests=num_requests).speed for depth in depths}

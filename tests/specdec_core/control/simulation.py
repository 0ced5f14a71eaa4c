"""A made-up target, draft and link on a virtual clock, which drive a controller the way the round loop does."""

import math
import pickle
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from specdec_core.control.controller import DepthController
from specdec_core.control.coordinator import CoordinatorState
from specdec_core.control.costs import CALIBRATION_WIDTHS
from specdec_core.control.interface import (
    Candidate,
    Cut,
    DraftTiming,
    DraftTokens,
    Measurement,
    Offer,
    Order,
    Outcome,
    Plan,
)
from specdec_core.control.messages import PairKey
from specdec_core.settings import SpeculationSettings

KEY = PairKey(
    target_model="target",
    target_revision="1",
    draft_model="draft",
    draft_revision="1",
    device="cpu",
    dtype="float32",
    kernel="native",
    num_threads=2,
)
TICK_S = 0.5  # between heartbeats, and between reports


def cpu(width):
    return 110 + 2 * min(width - 1, 5) + 18 * max(width - 6, 0) + 30 * ((width - 1) // 6)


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
    acceptance: float = 0.72
    spread: float = 0.0  # requests lie this far to either side of `acceptance`
    is_confidence_informative: bool = False  # if not, it is noise around 0.6
    copying: float = 0.0  # the chance, at each token, that a passage copied from the prompt begins
    drafters: tuple[str, ...] = ("model",)
    num_streams: int = 1
    prompt_length: int = 60
    max_tokens: int = 96
    noise: float = 0.1
    stall_chance: float = 0.0
    is_draft_frozen: bool = False


@dataclass(frozen=True)
class Token:
    is_guessed: bool  # by the draft model
    confidence: float
    match_length: int  # of the n-gram lookup before this token
    is_looked_up: bool


@cache
def text(world, number):
    """Request `number` is the same text for every controller, so that they are compared on equal terms."""
    rng = random.Random(number)
    mean = world.acceptance + world.spread * math.sin(2.4 * number)
    tokens, match_length = [], 0
    for _ in range(world.max_tokens):
        chance, confidence = mean, rng.uniform(0.3, 0.9)
        if match_length == 0 and rng.random() < world.copying:
            match_length = 1
        is_looked_up = match_length > 0 and rng.random() < min(0.2 + 0.2 * match_length, 0.93)
        if world.is_confidence_informative:
            chance = rng.betavariate(1.3 * mean, 1.3 * (1 - mean)) ** (0.3 if is_looked_up else 1)
            confidence = chance**1.4
        tokens.append(Token(rng.random() < chance, confidence, match_length, is_looked_up))
        match_length = match_length + 1 if is_looked_up else 0
    return tokens


@dataclass
class Stream:
    name: str
    number: int
    num_behind: int
    position: int = 0


@dataclass
class Run:
    seconds: float = 0.0
    num_tokens: int = 0
    drafting_s: float = 0.0
    num_probes: int = 0
    num_late: int = 0
    depths: list[tuple[float, int]] = field(default_factory=list)  # (seconds, the largest depth ordered), but probes
    orders: list[Order] = field(default_factory=list)
    accepted: Counter = field(default_factory=Counter)  # by drafter

    @property
    def speed(self):
        return self.num_tokens / self.seconds


class Target:
    """Its controller sees timings with noise, drift and stalls. A `Run` is scored without them, to take out luck."""

    def __init__(self, controller, coordinator=None, *, seed=0, name="target"):
        self.controller, self.coordinator = controller, coordinator
        self.name, self.now_s, self._next_tick_s = name, 0.0, 0.0
        self._rng, self._drift, self._streams, self._num_requests = random.Random(seed), 0.0, [], 0

    @classmethod
    def start(cls, world, coordinator=None, *, seed=0, name="target", **settings):
        """The production path: controller, report, coordinator, policy, plan."""
        controller = DepthController(SpeculationSettings(**settings))
        target = cls(controller, coordinator or CoordinatorState(), seed=seed, name=name)
        for width in CALIBRATION_WIDTHS:
            verify_s = target._timed(world, world.verify_ms(width))
            controller.observe(0.0, Measurement(width=width, num_sequences=1, verify_s=verify_s))
        controller.set_link("draft")
        target._tick(world, is_link_idle=True)
        return target

    def run(self, world, seconds=math.inf, *, num_requests=None, fixed_depth=None):
        """Decode for so long, or else exactly requests 0 to `num_requests` - 1."""
        run, numbers = Run(), iter(range(num_requests or 10**9))
        if num_requests:
            self._end(self._streams)
        self._end(self._streams[world.num_streams :])
        while run.seconds < seconds:
            while len(self._streams) < world.num_streams and (number := next(numbers, None)) is not None:
                self._begin(world, number if num_requests else self._num_requests, fixed_depth)
            if not self._streams:
                break
            self._round(world, fixed_depth, run)
        return run

    def report(self):
        report = pickle.loads(pickle.dumps(self.controller.take_report()))
        self.controller.apply(self.coordinator.report(self.now_s, self.name, KEY, report))

    def _begin(self, world, number, fixed_depth):
        self._num_requests += 1
        self._streams.append(Stream(f"{self._num_requests}", number, num_behind=world.prompt_length))
        request = (world.num_streams, 0, world.max_tokens)  # reading ahead is free here
        wants = self.controller.should_prefill("model", *request) if fixed_depth is None else fixed_depth > 0
        if wants and "model" in world.drafters:
            self._streams[-1].num_behind = 0  # it read the prompt while the target did

    def _end(self, streams):
        for stream in list(streams):
            self.controller.forget(stream.name)
            self._streams.remove(stream)

    def _round(self, world, fixed_depth, run):
        candidates = [self._candidate(world, stream, fixed_depth) for stream in self._streams]
        plan = self.controller.plan(self.now_s, candidates, 0)
        drafts, timings, drafting_s = self._draft(world, plan)
        kept = {name: cut.depth for name, cut in self.controller.trim(drafts).items()}
        width = len(self._streams) + sum(kept.values())
        verify_s = self._timed(world, world.verify_ms(width))
        outcomes = [
            outcome
            for stream in self._streams
            for outcome in self._commit(world, stream, drafts.get(stream.name), kept.get(stream.name, 0), run)
        ]
        self.now_s += verify_s + sum(timing.draft_s + timing.link_s for timing in timings)
        measurement = Measurement(
            width=width, num_sequences=len(candidates), verify_s=verify_s, timings=timings, outcomes=outcomes
        )
        self.controller.observe(self.now_s, measurement)
        self._end(stream for stream in self._streams if stream.position >= world.max_tokens)
        self._tick(world, is_link_idle=not timings or timings[0].is_late)

        run.seconds += drafting_s + 1e-3 * world.verify_ms(width)
        run.drafting_s += drafting_s
        run.num_probes += plan.is_probe
        run.num_late += any(timing.is_late for timing in timings)
        run.orders += plan.orders.values()
        if not plan.is_probe:
            run.depths.append((run.seconds, max((order.depth for order in plan.orders.values()), default=0)))

    def _candidate(self, world, stream, fixed_depth):
        room = world.max_tokens - stream.position - 1
        match_length = text(world, stream.number)[stream.position].match_length
        offers = {}
        if room and "model" in world.drafters:
            offers["model"] = Offer(max_depth=room, num_behind=stream.num_behind)
        if room and "ngram" in world.drafters and match_length:
            offers["ngram"] = Offer(max_depth=room, match_length=match_length)
        return Candidate(
            sequence_id=stream.name, context_length=0, num_remaining=room + 1, offers=offers, fixed_depth=fixed_depth
        )

    def _draft(self, world, plan):
        drafts, remote = {}, []
        for stream in self._streams:
            order = plan.orders.get(stream.name)
            if order and order.drafter == "ngram":
                drafts[stream.name] = DraftTokens(drafter="ngram", token_ids=[0] * order.depth)
            elif order:
                confidences = []
                for token in text(world, stream.number)[stream.position :][: order.depth]:
                    confidences.append(token.confidence)
                    if math.prod(confidences) < order.min_confidence:
                        break
                drafts[stream.name] = DraftTokens(
                    drafter="model", token_ids=[0] * len(confidences), confidences=confidences
                )
                remote.append(stream)
        if not remote:
            return drafts, [], 0.0
        num_steps = max(len(drafts[stream.name].token_ids) for stream in remote)
        num_behind = sum(stream.num_behind for stream in remote)
        draft_ms = world.step_ms * (num_steps * (0.9 + 0.1 * len(remote)) + 0.13 * num_behind)
        # These stalls end before the deadline, so that they reach the estimators. Longer ones are a frozen draft.
        draft_s, link_s = self._timed(world, draft_ms, stall_s=0.2), self._timed(world, world.link_ms, stall_s=0.2)
        is_late = world.is_draft_frozen or draft_s + link_s > plan.deadline_s
        for stream in remote:
            stream.num_behind = 0
            if is_late:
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
        waited_s = math.inf if world.is_draft_frozen else 1e-3 * (draft_ms + world.link_ms)
        return drafts, [timing], min(waited_s, plan.deadline_s)

    def _commit(self, world, stream, draft, num_kept, run):
        ahead = text(world, stream.number)[stream.position :]
        hits = {"model": [t.is_guessed for t in ahead[:64]], "ngram": [t.is_looked_up for t in ahead[:64]]}
        num_committed = 1 + (min([*hits[draft.drafter], False].index(False), num_kept) if draft else 0)

        def outcome(drafter, num_checked, **fields):
            return Outcome(
                sequence_id=stream.name,
                drafter=drafter,
                num_checked=num_checked,
                num_accepted=min([*hits[drafter], False].index(False), num_checked),
                match_length=ahead[0].match_length if drafter == "ngram" else 0,
                **fields,
            )

        if draft:
            run.accepted[draft.drafter] += num_committed - 1
            num_checked = max(num_kept, min(len(draft.token_ids), num_committed))
            yield outcome(draft.drafter, num_checked, confidences=draft.confidences)
        if "ngram" in world.drafters and ahead[0].match_length and not (draft and draft.drafter == "ngram"):
            yield outcome("ngram", num_committed, was_verified=False)
        stream.num_behind += 0 if draft and draft.drafter == "model" else num_committed
        stream.position += num_committed
        run.num_tokens += num_committed

    def _tick(self, world, is_link_idle):
        if self.now_s >= self._next_tick_s:
            self._next_tick_s = self.now_s + TICK_S
            self._drift = 0.98 * self._drift + self._rng.gauss(0, 0.2 * world.noise)
            if is_link_idle and not world.is_draft_frozen:
                self.controller.observe_link(self.now_s, self._timed(world, world.link_ms))
            if self.coordinator:
                self.report()

    def _timed(self, world, milliseconds, stall_s=2.0):
        stall_s *= self._rng.random() < world.stall_chance
        return 1e-3 * milliseconds * math.exp(self._drift + self._rng.gauss(0, world.noise)) + stall_s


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

    def observe(self, *_):
        pass

    observe_link = forget = observe


@cache
def fixed_speeds(world, num_requests):
    """Tokens a second by fixed depth."""
    depths = (0, 1, 2, 3, 4, 5, 7, 8, 11, 15)
    return {depth: Target(FixedDepth(depth)).run(world, num_requests=num_requests).speed for depth in depths}

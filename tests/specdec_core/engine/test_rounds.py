"""The engine stepped by hand, with a drafter that knows the answer: leaves, budgets, the queue and failures."""

import collections
import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_core.control.interface import Cut, DraftTiming, DraftTokens, Offer, Order, Plan
from specdec_core.drafters.interface import Drafted, Drafter
from specdec_core.engine.engine import Engine
from specdec_core.engine.reporting import SequenceFailure
from specdec_core.errors import ContextOverflow, RequestFailed, Unavailable
from specdec_core.loading.load import load_runner
from specdec_core.runner.paged import PagedRunner
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.settings import BatchSettings, SpeculationSettings
from tests import pair, tiny
from tests.pair import again, request


class Oracle(Drafter):
    """Guesses `answer`. A share of its guesses are wrong, and then its second choice is mostly right."""

    name = "model"
    reads_hidden = True

    def __init__(self, answer=(), error_rate=0.0):
        self.answer, self.error_rate, self.random = answer, error_rate, random.Random(0)
        self.sequences, self.hidden = {}, []

    def open(self, sequence):
        self.sequences[sequence.id] = sequence

    def offer(self, sequence_id, max_depth):
        return Offer(max_depth=max_depth)

    def draft(self, orders, deadline_s):
        drafts = {key: self.guess(self.sequences[key], order.depth) for key, order in orders.items()}
        return Drafted(drafts, DraftTiming(drafter="model", num_sequences=len(orders), num_steps=1, draft_s=0))

    def guess(self, sequence, depth):
        right = [*self.answer[len(sequence.token_ids) - len(sequence.request.prompt_ids) :], *[5] * depth][:depth]
        wrong = [(9, self.random.choice([token, token, 8])) for token in right]
        pairs = [
            miss if self.random.random() < self.error_rate else (r, 9) for r, miss in zip(right, wrong, strict=True)
        ]
        firsts, seconds = zip(*pairs, strict=True)
        return DraftTokens(drafter="model", token_ids=firsts, second_ids=seconds, second_confidences=[0.3] * depth)

    def read_hidden(self, sequence_id, start, hidden):
        self.hidden += hidden

    def close(self, sequence_id):
        pass


class Obedient:
    """A controller that orders each request's own depth, and every leaf."""

    def __init__(self):
        self.measurements = []

    def plan(self, now_s, candidates, num_prefill_tokens):
        offered = [each for each in candidates if each.offers]
        depths = {each.sequence_id: min(each.fixed_depth, each.offers["model"].max_depth) for each in offered}
        return Plan(orders={key: Order(drafter="model", depth=depth) for key, depth in depths.items()})

    def trim(self, drafts):
        return {key: Cut(len(draft.token_ids), range(len(draft.second_ids))) for key, draft in drafts.items()}

    def observe(self, now_s, measurement):
        self.measurements.append(measurement)

    def configure(self, settings):
        pass

    def end(self, sequence, reached_limit):
        pass


class Rig:
    def __init__(self, loaded, drafter=None, num_pages=1000, **batch):
        self.runner = PagedRunner(loaded.network, loaded.info, loaded.device, num_pages * loaded.usage().page_bytes)
        self.controller, self.drafter = Obedient(), drafter or Oracle()
        grammars = GrammarCompiler(loaded.tokenizer, tiny.VOCAB_SIZE, [tiny.EOS])
        self.engine = Engine(
            self.runner, grammars, [self.drafter], self.controller, BatchSettings(**batch), SpeculationSettings()
        )
        self.results = collections.defaultdict(lambda: pair.Result([]))
        self.errors = {}

    def add(self, asked):
        self.engine.add(self.engine.prepare(asked))
        return self.results[asked.sequence_id]

    def step(self, num_steps=1):
        for event in (event for _ in range(num_steps) for event in self.engine.step()):
            if isinstance(event, SequenceFailure):
                self.errors[event.sequence_id] = event.error
            else:
                self.results[event.sequence_id].updates.append(event)

    def run(self, *requests):
        results = [self.add(asked) for asked in requests]
        for _ in range(5000):
            if not self.engine.has_work:
                assert self.runner.usage().num_live_pages == 0
                return results
            self.step()
        pytest.fail("the engine is stuck")

    def fail_when(self, condition):
        forward = self.runner.forward

        def failing(feeds, **options):
            if condition(feeds):
                raise RuntimeError("CUDA error: an illegal memory access")
            return forward(feeds, **options)

        self.runner.forward = failing


@pytest.fixture(scope="module")
def loaded(tiny_target):
    runner = load_runner(pair.settings(tiny_target))
    runner.tokenizer = tiny.byte_tokenizer()
    return runner


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "seed": 4, "top_p": 0.9, "frequency_penalty": 0.5},
        {"temperature": 1.0, "grammar": "start: /([a-c][0-9]){20}/", "stop_token_ids": frozenset({tiny.EOS})},
    ],
)
def test_leaves_save_rounds_and_change_no_bit_of_the_output(loaded, options):
    asked = request(max_tokens=70, depth=5, extra={"num_logprobs": 2}, **options)
    (plain,) = Rig(loaded).run(again(asked, depth=0))
    with_leaves, without = (Rig(loaded, Oracle(plain.token_ids, 0.4)) for _ in range(2))
    without.engine.drafting._takes_leaves = False
    (leafy,), (bare,) = with_leaves.run(asked), without.run(asked)
    assert (leafy.token_ids, leafy.logprobs) == (bare.token_ids, bare.logprobs) == (plain.token_ids, plain.logprobs)
    assert len(leafy.rounds) < len(bare.rounds)
    assert all(map(torch.equal, with_leaves.drafter.hidden, without.drafter.hidden))

    outcomes = [outcome for measurement in with_leaves.controller.measurements for outcome in measurement.outcomes]
    num_leaves = leafy.num_accepted - sum(outcome.num_accepted for outcome in outcomes)
    assert abs(num_leaves - sum(outcome.is_second_right for outcome in outcomes)) <= 2  # the stop token gains nothing
    (next_turn,) = with_leaves.run(request([*asked.prompt_ids, *plain.token_ids[:35]], 5))
    assert next_turn.updates[0].num_cached_tokens == 48
    assert next_turn.token_ids == Rig(loaded).run(request([*asked.prompt_ids, *plain.token_ids[:35]], 5))[0].token_ids


def test_the_width_budget_trims_the_deepest_drafts_and_spares_a_shallow_one(loaded):
    rig, forced = Rig(loaded, max_width=64), {"logit_bias": {5: 100.0}}
    *deep, shallow = rig.run(*(request("a", 200, 1024, **forced) for _ in range(4)), request("a", 31, 2, **forced))
    assert max(measurement.width for measurement in rig.controller.measurements) == 64
    assert [result.token_ids for result in deep] == [[5] * 200] * 4
    assert {record.num_drafted for record in shallow.rounds} == {2}


def test_small_requests_pass_a_large_one_which_starts_no_later_for_it(loaded):
    rig = Rig(loaded, num_pages=16)
    long = rig.add(request("a" * 100, 40))
    rig.step()
    large, small = rig.add(request("b" * 200, 3)), rig.add(request("c", 4))
    rig.step(4)
    assert small.finish_reason == "length" and not large.updates
    endless = [rig.add(request(letter * 30, 60)) for letter in "de"]
    while not long.finish_reason:
        rig.step()
    assert all(result.updates for result in endless)
    rig.step()
    assert large.updates
    rig.run()
    assert [result.token_ids for result in endless] == [
        Rig(loaded).run(request(letter * 30, 60))[0].token_ids for letter in "de"
    ]


@pytest.mark.parametrize("length", [8, 100])
def test_a_shorter_prompt_is_answered_in_the_middle_of_a_long_prefill(loaded, length):
    rig = Rig(loaded, prefill_chunk=16)
    long = rig.add(request("a" * 600, 1))
    rig.step()
    short = rig.add(request("b" * length, 10))
    while not short.finish_reason:
        rig.step()
    assert rig.engine.scheduler.running[0].num_pending_tokens > 400
    rig.run()
    assert long.updates


def test_short_prompts_leave_a_long_one_half_of_each_chunk(loaded):
    rig = Rig(loaded, prefill_chunk=16)
    long = rig.add(request("a" * 160, 1))
    for index in range(20):
        rig.add(request([10 + index] * 12, 1))
        rig.step()
    assert long.updates


def test_a_long_prefill_reports_its_progress_if_asked(loaded):
    (result,) = Rig(loaded, prefill_chunk=16).run(request("a" * 50, 2, extra={"report_progress": True}))
    assert [update.num_prefilled_tokens for update in result.updates] == [16, 32, 48, None, None]
    assert result.updates[3].prefill_s > 0


def test_one_request_takes_every_slot_only_while_nobody_else_wants_one(loaded):
    rig = Rig(loaded, max_sequences=8)
    asked = [request("a", 30, temperature=1.0, choice_index=index, extra={"request_id": "n"}) for index in range(16)]
    choices = list(map(rig.add, asked))
    rig.step(2)
    assert len(rig.engine.scheduler.running) == 8
    bystanders = [rig.add(request(letter, 5)) for letter in "bcd"]
    rig.step(5)
    assert all(each.finish_reason for each in bystanders) and not any(each.finish_reason for each in choices)
    rig.run()
    assert [each.token_ids for each in choices] == [each.token_ids for each in Rig(loaded).run(*asked)]
    assert not rig.engine.scheduler._siblings


def test_a_prompt_that_can_never_fit_is_refused_before_it_queues(loaded):
    with pytest.raises(ContextOverflow, match="length is 64 tokens"):
        Rig(loaded, num_pages=4).engine.prepare(request("a" * 65))


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 30), st.integers(0, 4), st.integers(0, 9)), max_size=9))
def test_whatever_arrives_under_a_tight_budget_finishes_with_its_own_text(loaded, arrivals):
    rig, asked = Rig(loaded, num_pages=8, max_sequences=3, prefill_chunk=24), []
    for index, (length, max_tokens, depth, pause) in enumerate(arrivals):
        asked.append(request([10 + index % 3] * length, max_tokens, depth, temperature=1.0, seed=index))
        rig.add(asked[-1])
        rig.step(pause)
    rig.run()
    expected = Rig(loaded).run(*(dataclasses.replace(each, depth=0) for each in asked))
    assert [rig.results[each.sequence_id].token_ids for each in asked] == [result.token_ids for result in expected]


def test_guesses_that_fail_a_forward_are_given_up_and_nobody_is_lost(loaded):
    rig = Rig(loaded)
    rig.fail_when(lambda feeds: any(feed.num_guesses > 8 for feed in feeds))
    results = rig.run(request("a", 40, 30), request("b", 40, 2))
    assert [len(result.token_ids) for result in results] == [40, 40]
    assert results[1].num_drafted > 20
    assert rig.engine.num_forwards - len(rig.controller.measurements) == 2


def test_a_request_that_fails_a_sound_model_ends_with_the_cause(loaded):
    rig, poison = Rig(loaded), request([7])
    rig.fail_when(lambda feeds: any(feed.sequence_id == poison.sequence_id for feed in feeds))
    assert len(rig.run(poison, request())[1].token_ids) == 24
    error = rig.errors[poison.sequence_id]
    assert isinstance(error, RequestFailed) and "illegal memory access" in str(error)
    assert rig.engine.fault is None


def test_a_model_whose_every_forward_fails_says_why_and_takes_no_more(loaded):
    rig = Rig(loaded, max_sequences=1)
    rig.fail_when(lambda feeds: True)
    rig.run(request(), request())
    assert "RuntimeError: CUDA error: an illegal memory access" in rig.engine.fault
    assert [(type(error), str(error)) for error in rig.errors.values()] == [(Unavailable, rig.engine.fault)] * 2
    with pytest.raises(Unavailable, match="CUDA error"):
        rig.add(request())

"""The target's side of running ahead, against a scripted draft and a clock that only waiting moves."""

import heapq
import itertools
from types import SimpleNamespace

import pytest

from specdec_core.control.interface import Lookahead, Order, Plan
from specdec_core.drafters import remote
from specdec_core.link.connection import Reply
from specdec_core.proto import draft_link_pb2 as wire
from tests.pair import request

FORWARD_S, STEP_S = 0.1, 0.01
RIGHT, SECOND, UNGUESSED = 10, 11, 12  # the draft's choices are the first two, everywhere


class Link:
    """A draft that answers each commit after a round trip, and then pushes its best branch, a node a step."""

    draft = SimpleNamespace(context_length=1000)

    def __init__(self, round_trip_s):
        self.round_trip_s, self.now_s, self.is_stuck = round_trip_s, 0.0, False
        self.round_trips_s, self.sent, self._due, self._numbers = [], [], [], itertools.count()

    def send(self, message):
        self.sent.append(message)
        if self.is_stuck:
            return
        self._post(0, wire.RoundReply(round_id=message.round.round_id))
        for order in message.round.orders:
            length = order.base_length + len(order.new_ids)
            self._due = [item for item in self._due if item[0] <= self.now_s + self.round_trip_s]
            heapq.heapify(self._due)
            for depth in range(order.ahead.num_tokens):
                paths = [[RIGHT] * depth] + ([[SECOND] + [RIGHT] * (depth - 1)] if depth else [])
                nodes = [wire.Node(path=path, token_ids=[RIGHT, SECOND], confidences=[0.8, 0.1]) for path in paths]
                growth = wire.Growth(handle=order.handle, base_length=length, nodes=nodes)
                self._post((depth + 1) * STEP_S, wire.Push(growths=[growth], step_s=STEP_S))

    def receive(self, timeout_s):
        if self._due and self._due[0][0] <= self.now_s + timeout_s:
            due_s, _, message = heapq.heappop(self._due)
            self.now_s = max(self.now_s, due_s)
            return Reply(message, due_s)
        self.now_s += timeout_s
        return None

    def _post(self, after_s, message):
        heapq.heappush(self._due, (self.now_s + self.round_trip_s + after_s, next(self._numbers), message))


@pytest.fixture
def start(monkeypatch):
    """Gives a link, and a function that commits tokens and returns the next round's guesses and timing."""

    def start(round_trip_s):
        link, asked = Link(round_trip_s), request(max_tokens=500, depth=None)
        monkeypatch.setattr(remote, "monotonic", lambda: link.now_s)
        sequence = SimpleNamespace(request=asked, token_ids=list(asked.prompt_ids))
        drafter = remote.RemoteDrafter(100, lambda _: None, lambda _: None)
        drafter.poll(link)
        drafter.open(sequence)
        key = asked.sequence_id
        orders = {key: Order(drafter="model", depth=4, min_confidence=0.1, is_optional=True)}
        plan = Plan(orders=orders, ahead={key: Lookahead(num_tokens=24, num_branches=2)}, tokens_per_s=2 / FORWARD_S)

        def commit(*token_ids, after_s=FORWARD_S):
            link.now_s += after_s
            sequence.token_ids += token_ids
            drafter.poll(link)
            drafter.follow(plan)
            drafted = drafter.draft(orders, deadline_s=10)
            return drafted.drafts.get(key), drafted.timing

        commit(RIGHT)
        commit(after_s=round_trip_s + 1)
        return link, commit

    return start


@pytest.mark.parametrize("taken", [[RIGHT] * 5, [SECOND], [SECOND, RIGHT]])
def test_a_hit_on_any_branch_waits_for_nothing(start, taken):
    link, commit = start(4 * FORWARD_S)
    draft, timing = commit(*taken)
    assert (draft.token_ids, draft.second_ids) == ([RIGHT] * 4, [SECOND] * 4)
    assert (timing.link_s, timing.num_hits, timing.num_ahead) == (0, 1, 1)
    assert link.sent[-1].round.orders[0].new_ids == taken


def test_a_miss_over_a_short_link_is_worth_a_wait(start):
    _, commit = start(0.1 * FORWARD_S)
    draft, timing = commit(UNGUESSED)
    assert len(draft.token_ids) >= 3 and timing.num_hits == 0 and 0 < timing.link_s < 0.6 * FORWARD_S


def test_a_miss_over_a_long_link_is_a_plain_round_until_the_answer_is_nearly_there(start):
    _, commit = start(2 * FORWARD_S)
    for token_id in (UNGUESSED, RIGHT):
        draft, timing = commit(token_id)
        assert (draft, timing.link_s, timing.is_late) == (None, 0, False)
    draft, timing = commit(RIGHT, after_s=FORWARD_S + 2.5 * STEP_S)
    assert draft.token_ids and 0 < timing.link_s < FORWARD_S


def test_a_draft_that_sticks_costs_one_short_wait(start):
    link, commit = start(0.1 * FORWARD_S)
    link.is_stuck = True
    waits_s = [commit(UNGUESSED)[1].link_s for _ in range(5)]
    assert 0 < waits_s[0] < FORWARD_S / 2 and not any(waits_s[1:])

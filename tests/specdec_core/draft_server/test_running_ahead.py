"""The draft's loop, stepped by hand: what it pushes, what it holds, and whom it serves."""

import asyncio
from collections import Counter

import pytest

from specdec_core.draft_server.batcher import NUM_CHOICES, DraftBatcher
from specdec_core.draft_server.peer import Peer
from specdec_core.draft_server.sequence import KEPT_BRANCHES_PER_ROW
from specdec_core.draft_server.server import SendQueue
from specdec_core.errors import InvalidRequest
from specdec_core.link.transport import MAX_BACKLOG, MAX_BRANCHES, MAX_TOKENS_AHEAD
from specdec_core.loading.load import load_runner
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.runner.interface import ForwardInput
from tests import pair, tiny
from tests.pair import request
from tests.specdec_core.link.by_hand import first_order

ASKED = request()
LENGTH = len(ASKED.prompt_ids)


@pytest.fixture
def batcher(tiny_draft):
    return DraftBatcher(load_runner(pair.settings(tiny_draft, quantization="none"), is_draft=True), grammars=None)


class Target:
    def __init__(self, batcher, share=0.0):
        self.batcher, self.share, self.heard = batcher, share, []
        self.peer = Peer(tiny.VOCAB_SIZE, self.heard.append)

    def send(self, **order):
        self.batcher.submit(self.peer, wire.RoundRequest(orders=[wire.Order(**order)], share=self.share), 0.0)

    def take_nodes(self):
        nodes = [node for message in self.heard for growth in message.push.growths for node in growth.nodes]
        self.heard.clear()
        return nodes


def lookahead(num_tokens, num_branches):
    return wire.Lookahead(num_tokens=num_tokens, num_branches=num_branches)


def settle(batcher):
    while batcher.step():
        pass


def afresh(runner, token_ids):
    runner.open("afresh")
    best = runner.forward([ForwardInput("afresh", token_ids)]).logits.softmax(1)[0].topk(NUM_CHOICES)
    runner.close("afresh")
    return best.indices.tolist(), pytest.approx(best.values.tolist(), abs=1e-4)


def test_every_node_holds_the_models_choices_after_its_path_also_once_a_side_branch_is_committed(batcher):
    target, committed = Target(batcher), list(ASKED.prompt_ids)
    target.send(**first_order(1, ASKED, ahead=lookahead(6, 4)))
    assert [message.round.guesses for message in target.heard] == [[]]  # a commit is answered at once
    for _ in range(12):
        settle(batcher)
        nodes = target.take_nodes()
        for node in nodes:
            assert (node.token_ids, list(node.confidences)) == afresh(batcher.runner, [*committed, *node.path])
        side = next(node for node in reversed(nodes) if node.path).path[:2]
        target.send(handle=1, base_length=len(committed), new_ids=side, ahead=lookahead(6, 4))
        committed += side


def test_a_hit_computes_nothing_twice_and_a_miss_frees_the_dead_branches(batcher):
    target = Target(batcher)
    target.send(**first_order(1, ASKED, ahead=lookahead(8, 3)))
    settle(batcher)
    nodes = target.take_nodes()
    taken = next(node for node in reversed(nodes) if node.path).path[:1]
    target.send(handle=1, base_length=LENGTH, new_ids=taken, ahead=lookahead(8, 3))
    settle(batcher)
    before, after = {tuple(node.path) for node in nodes}, {(*taken, *node.path) for node in target.take_nodes()}
    assert after and not before & after
    assert batcher.runner.usage().num_sequences > 1
    target.send(handle=1, base_length=LENGTH + 1, new_ids=[0, 0, 0])
    settle(batcher)
    assert batcher.runner.usage().num_sequences == 1 and not target.take_nodes()


@pytest.mark.parametrize("asked", [(5, 1), (3, 4), (10**9, 10**9)])
def test_the_tree_and_its_kv_stay_within_the_lookahead_and_the_drafts_own_limits(batcher, asked):
    num_tokens, num_branches = min(asked[0], MAX_TOKENS_AHEAD), min(asked[1], MAX_BRANCHES)
    target = Target(batcher)
    target.send(**first_order(1, ASKED, ahead=lookahead(*asked)))
    while batcher.step():
        assert batcher.runner.usage().num_sequences <= KEPT_BRANCHES_PER_ROW * num_branches
    assert max(len(growth.nodes) for each in target.heard for growth in each.push.growths) == num_branches
    nodes = target.take_nodes()
    assert len(nodes) < (num_tokens + 1) * num_branches and all(len(node.path) < num_tokens for node in nodes)
    batcher.close_all(target.peer)
    assert batcher.runner.usage().num_live_pages == 0


def test_nothing_is_guessed_past_a_stop_token(batcher):
    best = afresh(batcher.runner, ASKED.prompt_ids)[0][0]
    target = Target(batcher)
    target.send(**first_order(1, request(stop_token_ids=frozenset({best})), ahead=lookahead(6, 4)))
    settle(batcher)
    nodes = target.take_nodes()
    assert nodes[0].token_ids[0] == best and len(nodes) > 1 and not any(best in node.path for node in nodes)


@pytest.mark.parametrize(("shares", "expected"), [((0.75, 0.25), 3), ((0.5, 0.5), 1), ((0.9, 0.1), 9), ((0, 0), 1)])
def test_targets_get_the_rows_of_a_step_by_their_shares(batcher, shares, expected):
    targets = [Target(batcher, share) for share in shares]
    for target in targets:
        target.send(**first_order(1, ASKED, ahead=lookahead(64, 4)))
    rows = Counter()
    for step in range(45):
        batcher.step()
        rows.update({target: len(target.take_nodes()) * (step >= 5) for target in targets})
    assert rows[targets[0]] / rows[targets[1]] == pytest.approx(expected, rel=0.1)
    assert rows.total() == pytest.approx(4 * 40, abs=2)


def test_an_order_that_a_target_waits_for_takes_no_extra_step_whatever_its_share(batcher):
    large, small = Target(batcher, 0.99), Target(batcher, 0.01)
    large.send(**first_order(1, ASKED, ahead=lookahead(64, 8)))
    small.send(**first_order(1, ASKED, depth=3))
    for _ in range(3):
        batcher.step()
    (guess,) = small.heard[0].round.guesses
    for index in range(3):
        token_ids, _ = afresh(batcher.runner, [*ASKED.prompt_ids, *guess.token_ids[:index]])
        assert [guess.token_ids[index], guess.second_ids[index]] == token_ids[:2]


@pytest.mark.parametrize("share", [-0.1, 2, float("nan")])
def test_a_share_out_of_range_is_refused(batcher, share):
    with pytest.raises(InvalidRequest, match="between 0 and 1"):
        Target(batcher, share).send(**first_order(1, ASKED, depth=1))


def test_only_a_model_that_fails_on_any_token_is_a_fault(batcher, monkeypatch):
    target, forward = Target(batcher), batcher.runner.forward
    monkeypatch.setattr(batcher.runner, "forward", lambda feeds: forward(feeds[: len(feeds[0].token_ids) == 1]))
    target.send(**first_order(1, ASKED, depth=1))
    settle(batcher)
    assert batcher.fault is None and not target.heard[0].round.guesses[0].token_ids
    monkeypatch.setattr(batcher.runner, "forward", lambda feeds: 1 / 0)
    target.send(**first_order(2, ASKED, depth=1))
    settle(batcher)
    assert batcher.fault == "ZeroDivisionError: division by zero" and batcher.runner.usage().num_sequences == 0


async def test_a_stream_that_nobody_reads_drops_pushes_and_keeps_replies():
    outbox = SendQueue()
    for _ in range(10 * MAX_BACKLOG):
        outbox.put(wire.DraftMessage(push=wire.Push()))
    outbox.put(wire.DraftMessage(round=wire.RoundReply()))
    assert not outbox.has_room.is_set()
    async with asyncio.timeout(60):
        kinds = [(await outbox.get()).WhichOneof("kind") for _ in range(MAX_BACKLOG + 1)]
    assert kinds == ["push"] * MAX_BACKLOG + ["round"] and outbox.has_room.is_set()

"""What an ordinary caller may learn of the service from its status and its health."""

import json

import pytest

from deployments.service.gateway.backend import PoolBackend
from deployments.settings.config import parse_config
from specdec_core.settings import SpeculationSettings
from tests.deployments.service.scripted import calling

PRIVATE = ["10.0.0.7", "/home/ops", "4711"]
REPLICA = {
    "role": "target",
    "model": "/home/ops/models/tiny.gguf",
    "revision": "abc123",
    "node": "10.0.0.7",
    "pid": 4711,
    "num_sequences": 2,
    "drafters": ["ngram"],
    "notes": ("/home/ops/.cache is full",),
    "link": {"state": "down", "address": "10.0.0.7:4711", "detail": "cannot reach 10.0.0.7"},
    "a_field_of_tomorrow": ["/home/ops"],
}
PAIR = {"link": "10.0.0.7:4711", "key": {"target_model": "/home/ops/tiny", "kernel": "/home/ops/head"}, "depth": 3}


class Coordinator:
    async def call(self, method):
        return SpeculationSettings(), [PAIR], [REPLICA]


def backend(*keys):
    return PoolBackend(parse_config({"api_key": keys}), Coordinator())


async def test_the_operator_sees_everything():
    with calling(is_operator=True):
        status = await backend("one", "other").speculation_status()
    assert (status["replicas"], status["pairs"], status["is_operator"]) == ([REPLICA], [PAIR], True)


async def test_a_caller_sees_the_same_shape_with_no_address_or_path():
    status = await backend("one").speculation_status()
    assert not [text for text in PRIVATE if text in json.dumps(status)]
    (replica,), (pair,) = status["replicas"], status["pairs"]
    assert (replica.keys(), pair.keys(), status["is_operator"]) == (REPLICA.keys(), PAIR.keys(), False)
    assert replica["revision"] == "abc123"
    assert (replica["model"], replica["num_sequences"], replica["link"]["state"]) == ("tiny.gguf", 2, "down")


async def test_one_caller_among_several_sees_nothing_that_was_learnt_from_requests():
    assert (await backend("one", "other").speculation_status())["pairs"] == []


@pytest.mark.parametrize("is_operator", [True, False])
async def test_only_the_operator_learns_why_a_target_was_lost(is_operator):
    served = backend()
    served.pool.last_loss = "cannot read /home/ops/model"
    with calling(is_operator=is_operator):
        assert ("/home/ops" in served.explain_wait()) == is_operator

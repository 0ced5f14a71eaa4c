"""A target of two ranks in a placement group, with a draft on another node."""

import asyncio

import psutil
import pytest
import ray

from tests import tiny
from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, until

pytestmark = pytest.mark.ray

STORY = {"prompt": "Once upon a time", "max_tokens": 100, "logit_bias": ASCII, "temperature": 0.8, "seed": 3}


@pytest.fixture(scope="module")
def service(cluster, tiny_target, tiny_draft, tmp_path_factory):
    args = harness.service_args(tiny_target, tiny_draft, tmp_path_factory.mktemp("ranks"))
    args["target"]["tensor_parallel"] = 2
    args["health"]["stuck_after_s"] = harness.SILENT_AFTER_S + 2
    args["speculation"] = {"policy": "fixed", "fixed_depth": 2, "drafters": ["model"]}
    with cluster.serving(args) as service:
        yield service


def other_ranks():
    processes = psutil.Process().children(recursive=True)
    found = psutil.process_iter(["cmdline"])
    return [each.pid for each in found if each in processes and "ray::Rank" in " ".join(each.info["cmdline"] or [])]


def placement_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


async def test_two_ranks_give_the_models_own_tokens_with_a_draft(service, tiny_target):
    await service.until_settled(num_targets=1)
    prompt = [5, 6, 7, 8]
    answer = await service.complete({"prompt": prompt, "max_tokens": 30, "ignore_eos": True})
    assert answer.choices[0][1] == tiny.reference_greedy(tiny_target, prompt, 30)
    assert answer.speculation["num_accepted_draft_tokens"] > 0
    assert [len(group["bundles"]) for group in placement_groups()] == [2]


@pytest.mark.parametrize(("harm", "rank"), [(harness.kill, 1), (harness.freeze, 1), (harness.kill, 0)])
async def test_a_rank_that_dies_or_hangs_takes_its_replica_along_and_the_text_is_the_same(service, harm, rank):
    await service.until_settled(num_targets=1)
    expected = await service.complete(STORY)
    (target,) = await service.replicas("target")
    pids = [target["pid"], *other_ranks()]
    assert len(pids) == 2
    await service.slow_down(0.5)
    answer = harness.Answer()
    stream = asyncio.create_task(service.complete(STORY, answer=answer))

    async def has_begun():
        return answer.choices

    async def have_ended():
        return not any(map(harness.is_alive, pids))

    await until(has_begun, "the stream has begun")
    harm(pids[rank])
    assert await stream == expected
    await until(have_ended, "both ranks have ended")
    assert (len(other_ranks()), len(placement_groups())) == (1, 1)

import asyncio

import pytest

from specdec_core.errors import InvalidRequest, RequestFailed, Unavailable
from specdec_core.request import SequenceUpdate
from tests.deployments.service.scripted import calling, request, tokens_of, until

POISON = (666,)
CUDA_ERROR = "RuntimeError: CUDA error: an illegal memory access"


def break_down(target, request, token):
    target.fault = CUDA_ERROR
    raise Unavailable(CUDA_ERROR)


@pytest.mark.parametrize("fate", ["dies", "freezes", "is stuck", "breaks down"])
async def test_a_lost_sequence_resumes_from_its_committed_tokens(site, fate):
    pool = await site.gateway(silent_after_s=1)
    first = await site.target(is_paused=True, silent_after_s=0.1)
    updates = []

    async def read():
        async for update in pool.generate(request(prompt_logprobs=True)):
            updates.append(update)

    stream = asyncio.create_task(read())
    await until(lambda: first.num_open)
    first.step()
    await until(lambda: updates)
    second = await site.target(silent_after_s=0.1)
    match fate:
        case "dies":
            first.kill()
        case "freezes":
            first.freeze()
        case "is stuck":
            first.fault = "stuck"
        case "breaks down":
            first.before_token = break_down
            first.step()
    await stream
    assert [(update.token_ids, update.prefill_s) for update in updates] == [((i,), i == 0) for i in range(6)]
    assert (second.requests[0].output_ids, second.requests[0].prompt_logprobs) == ((0,), False)


async def test_heartbeats_carry_a_sequence_through_a_slow_forward(site):
    pool, target = await site.gateway(silent_after_s=1), await site.target(is_paused=True, silent_after_s=0.1)
    asyncio.get_running_loop().call_later(1.5, target.resume)
    assert await tokens_of(pool, request(2)) == [0, 1]
    assert len(target.requests) == 1


@pytest.mark.parametrize("fatal_token", [0, 3, 20])
async def test_a_request_that_crashes_its_replicas_is_given_up_and_no_bystander_pays(site, fatal_token):
    def crash(target, request, token):
        if request.prompt_ids == POISON and token == fatal_token:
            target.kill()

    async def poison_and_retry(pool):
        for _ in range(2):
            with pytest.raises(Unavailable, match="gave up after losing 3 target replicas"):
                await tokens_of(pool, request(60, POISON))

    first, second = await site.gateway(), await site.gateway()
    async with site.replacing(crash):
        bystanders = [tokens_of(pool, request(300)) for pool in (first, second) * 2]
        *answers, _ = await asyncio.gather(*bystanders, poison_and_retry(first))
    assert answers == [list(range(300))] * 4
    assert sum(target.is_dead for target in site.targets) == 6


@pytest.mark.parametrize("is_operator", [True, False])
async def test_when_every_forward_fails_only_the_operator_is_told_the_cause(site, is_operator):
    pool = await site.gateway()
    async with site.replacing(break_down):
        with calling(is_operator=is_operator), pytest.raises(Unavailable, match="gave up") as raised:
            await tokens_of(pool, request())
    assert (CUDA_ERROR in str(raised.value)) == is_operator


async def test_reports_of_a_prefills_progress_pass_through_and_are_not_its_first_update(site):
    async def prefilling(sequence):
        for count in range(20):
            yield SequenceUpdate(sequence_id=sequence.sequence_id, num_prefilled_tokens=count)
        yield SequenceUpdate(sequence_id=sequence.sequence_id, token_ids=(1,), finish_reason="length", prefill_s=1)

    pool, target = await site.gateway(), await site.target()
    target.feeds.generate = prefilling
    updates = [update async for update in pool.generate(request(report_progress=True))]
    assert [update.num_prefilled_tokens for update in updates] == [*range(20), None]
    assert updates[-1].prefill_s == 1


async def test_the_wait_for_a_target_is_bounded_and_says_why_the_last_was_lost(site):
    pool = await site.gateway(wait_for_target_s=0.05)
    await site.target(break_down)
    expected = f"no target replica was ready within 0.05 s.*{CUDA_ERROR}"
    with calling(is_operator=True), pytest.raises(Unavailable, match=expected):
        await tokens_of(pool, request())


async def test_a_gateway_whose_model_has_been_replaced_keeps_nobody_waiting(site):
    pool = await site.gateway()
    stream = asyncio.create_task(tokens_of(pool, request()))
    asyncio.get_running_loop().call_soon(pool.expect_no_target, "replaced")
    with pytest.raises(Unavailable, match="replaced"):
        await stream


@pytest.mark.parametrize("error", [InvalidRequest("too long", "prompt"), RequestFailed("fails alone")])
async def test_a_requests_own_fault_reaches_its_caller_and_no_other_replica(site, error):
    def refuse(*_):
        raise error

    pool, targets = await site.gateway(), [await site.target(refuse), await site.target(refuse)]
    with pytest.raises(type(error), match=str(error)):
        await tokens_of(pool, request())
    assert sum(len(target.requests) for target in targets) == 1

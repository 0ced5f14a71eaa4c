"""Both ends of failover, joined directly. Each scripted replica counts up from where the request left off."""

import asyncio

import pytest
from ray.exceptions import ActorDiedError

from deployments.service import failover
from specdec_core.errors import InvalidRequest, Overloaded, Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

SILENT_AFTER_S = 0.4
REQUEST = SequenceRequest(sequence_id="s", prompt_ids=(9,), max_tokens=6, prompt_logprobs=True)


class Replica:
    """`fate` befalls it after `num_tokens` tokens."""

    def __init__(self, fate=None, num_tokens=0, fault=None):
        self.fate, self.num_tokens, self.fault = fate, num_tokens, fault
        self.is_cancelled = False

    def open(self, request):
        self.request = request
        self._num_delivered = 0
        self._messages = failover.send(self._generate(request), lambda: self.fault, SILENT_AFTER_S)
        return self

    async def _generate(self, request):
        for count, token in enumerate(range(len(request.output_ids), request.max_tokens)):
            if count == self.num_tokens and self.fate:
                await self._meet_fate()
            finish = "length" if token == request.max_tokens - 1 else None
            yield SequenceUpdate(
                sequence_id=request.sequence_id, token_ids=(token,), finish_reason=finish, prefill_s=float(count == 0)
            )

    async def _meet_fate(self):
        if isinstance(self.fate, Exception):
            raise self.fate
        if self.fate == "stuck":
            self.fault = "stuck"
        await asyncio.sleep(3 * SILENT_AFTER_S if self.fate == "slow" else 3600)

    async def __anext__(self):
        message = await anext(self._messages)
        if self.fate in ("dies", "freezes") and self._num_delivered > self.num_tokens:
            await self._messages.aclose()
            await asyncio.sleep(3600 if self.fate == "freezes" else 0)
            raise ActorDiedError()
        self._num_delivered += max(1, len(message)) if isinstance(message, list) else 0
        return message

    def cancel(self):
        self.is_cancelled = True


async def run(*replicas, wait_for_target_s=60):
    remaining = iter(replicas)
    gateway = failover.Failover(
        open_stream=lambda request: next(remaining).open(request),
        on_resume=lambda: None,
        silent_after_s=SILENT_AFTER_S,
        wait_for_target_s=wait_for_target_s,
    )
    return [update async for update in gateway.generate(REQUEST)]


@pytest.mark.parametrize("fate", ["dies", "freezes", "stuck"])
async def test_a_lost_sequence_resumes_from_its_committed_tokens(fate):
    first, second = Replica(fate, num_tokens=2), Replica()
    assert await run(first, second) == await run(Replica())
    assert (second.request.output_ids, second.request.prompt_logprobs) == ((0, 1), False)
    assert first.is_cancelled


async def test_heartbeats_carry_a_sequence_through_a_slow_forward():
    assert len(await run(Replica("slow", num_tokens=2))) == REQUEST.max_tokens


async def test_a_poisonous_request_is_given_up_before_it_reaches_every_replica():
    spared = Replica()
    with pytest.raises(Unavailable, match="losing 3 target replicas"):
        await run(*(Replica("dies", num_tokens=1) for _ in range(3)), spared)
    assert not hasattr(spared, "request")


async def test_refusals_by_an_unhealthy_replica_use_up_no_retries():
    assert len(await run(*(Replica(fault="stuck") for _ in range(4)), Replica())) == REQUEST.max_tokens


async def test_the_wait_for_a_healthy_replica_is_bounded():
    with pytest.raises(Unavailable, match="no target replica was ready"):
        await run(Replica(fault="stuck"), wait_for_target_s=-1)


@pytest.mark.parametrize("error", [Overloaded("full"), InvalidRequest("too long", "prompt")])
async def test_a_refusal_reaches_the_caller_as_it_is(error):
    with pytest.raises(type(error), match=str(error)):
        await run(Replica(error))


async def test_a_stream_that_has_begun_waits_for_room_instead_of_being_refused():
    assert await run(Replica("dies", num_tokens=2), Replica(Overloaded("full")), Replica()) == await run(Replica())

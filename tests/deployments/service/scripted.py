"""Gateways and targets joined by real feeds, with no Ray and no model. A target counts up from where a request is."""

import asyncio
import contextlib
import itertools

from deployments.api.common.calls import Call, CallLog
from deployments.service.feed.target_end import Feeds
from deployments.service.gateway.pool import TargetPool
from deployments.settings.config import Health
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.settings import BatchSettings

PATIENCE_S = 60  # only a failing test waits this long
_ids = itertools.count()


def new_pool(silent_after_s=PATIENCE_S, wait_for_target_s=PATIENCE_S, **batch):
    return TargetPool(
        BatchSettings(**batch), Health(silent_after_s=silent_after_s, wait_for_target_s=wait_for_target_s)
    )


def request(max_tokens=6, prompt_ids=(9,), **fields):
    return SequenceRequest(sequence_id=f"s{next(_ids)}", prompt_ids=tuple(prompt_ids), max_tokens=max_tokens, **fields)


async def tokens_of(pool, sequence):
    return [token async for update in pool.generate(sequence) for token in update.token_ids]


def calling(caller="", *, is_operator=False):
    """Tasks that start in this block belong to one call."""
    call = Call(caller=caller, is_operator=is_operator, is_health_check=True)
    return CallLog(lambda _: None).recording(call, {})


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.001)


class ScriptedTarget:
    """`before_token(target, request, token)` may raise, or kill it. While `is_paused`, only `step` runs rounds."""

    def __init__(self, before_token=None, is_paused=False, silent_after_s=PATIENCE_S):
        self.before_token, self.is_paused = before_token, is_paused
        self.requests, self.num_open, self.fault, self.is_dead = [], 0, None, False
        self.feeds = Feeds(
            f"t{next(_ids)}",
            self._generate,
            lambda: self.fault,
            prefix_cache_tokens=4096,
            silent_after_s=silent_after_s,
        )
        self._round = asyncio.Event()

    def step(self):
        self._round.set()
        self._round = asyncio.Event()

    def resume(self):
        self.is_paused = False
        self.step()

    def kill(self):
        self.is_dead = True
        for feed in self.feeds.open_feeds:
            feed._channel.close()

    def freeze(self):
        for feed in self.feeds.open_feeds:
            feed._channel.send = lambda message: None

    async def _generate(self, request):
        self.requests.append(request)
        self.num_open += 1
        try:
            for count, token in enumerate(range(len(request.output_ids), request.max_tokens)):
                await (self._round.wait() if self.is_paused else asyncio.sleep(0.001))
                if self.before_token:
                    self.before_token(self, request, token)
                yield SequenceUpdate(
                    sequence_id=request.sequence_id,
                    token_ids=(token,),
                    finish_reason="length" if token == request.max_tokens - 1 else None,
                    prefill_s=float(count == 0),
                )
        finally:
            self.num_open -= 1


class Site:
    def __init__(self):
        self.gateways, self.targets = {}, []

    async def gateway(self, **limits):
        pool = new_pool(**limits)
        self.gateways[pool] = await pool.listen("127.0.0.1")
        await self._join()
        return pool

    async def target(self, *args, **kwargs):
        self.targets.append(target := ScriptedTarget(*args, **kwargs))
        await self._join()
        return target

    @contextlib.asynccontextmanager
    async def replacing(self, before_token):
        """One target at a time, and another as soon as that has died or failed."""

        async def replace():
            while True:
                self.targets.append(target := ScriptedTarget(before_token))
                for address in self.gateways.values():
                    target.feeds.join(address)
                await until(lambda: self.targets[-1].is_dead or self.targets[-1].fault)

        task = asyncio.create_task(replace())
        try:
            yield
        finally:
            task.cancel()

    async def _join(self):
        targets = [t for t in self.targets if not (t.is_dead or t.fault or t.feeds.is_draining)]
        for target, address in itertools.product(targets, self.gateways.values()):
            target.feeds.join(address)
        ids = {target.feeds.replica_id for target in targets}
        await until(lambda: all(ids <= {t.replica_id for t in pool.targets} for pool in self.gateways))

    async def close(self):
        for pool in self.gateways:
            await pool.close()
        for target in self.targets:
            await target.feeds.drain()
            assert target.num_open == 0

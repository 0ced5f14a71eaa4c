import asyncio
import json
import logging

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from deployments.service.gateway.load_shedding import GENERATION_ROUTES, CapacityReporter, LoadShedder
from tests.deployments.service.scripted import until


class Site:
    """A proxy, in front of a gateway that holds each generation until `may_end` is set."""

    def __init__(self):
        self.capacity, self.num_begun, self.refused, self.may_end = 3, 0, [], asyncio.Event()
        self.proxy = LoadShedder(CapacityReporter(self._gateway, lambda: self.capacity, self.refused.append))
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.proxy), base_url="http://proxy")

    async def _gateway(self, scope, receive, send):
        if scope["path"] in GENERATION_ROUTES:
            self.num_begun += 1
            await Request(scope, receive).body()
            await self.may_end.wait()
        await Response()(scope, receive, send)

    def post(self, count, **options):
        return [asyncio.create_task(self.http.post("/v1/completions", **options)) for _ in range(count)]


@pytest.fixture
async def site():
    site = Site()
    await site.http.get("/health")
    return site


async def test_the_excess_is_refused_logged_and_counted_while_other_routes_pass(site, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "ray.serve.specdec.requests")
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", True)
    calls = site.post(30, json={})
    await until(lambda: sum(call.done() for call in calls) == 27)
    refusal = next(call.result() for call in calls if call.done())
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert refusal.json()["error"]["code"] == "overloaded"
    lines = [json.loads(record.message) for record in caplog.records if "specdec" in record.name]
    assert {line["id"] for line in lines} == {call.result().headers["x-request-id"] for call in calls if call.done()}

    health = await site.http.get("/health", headers={"x-specdec-refused": "1000"})
    assert (health.status_code, site.refused) == (200, [27])
    assert not any("specdec" in name for name in health.headers)
    site.may_end.set()
    assert [response.status_code for response in await asyncio.gather(*calls)].count(200) == 3


async def test_the_proxy_follows_the_services_capacity(site):
    site.capacity = 5
    await site.http.get("/health")
    calls = site.post(6, json={})
    await until(lambda: any(call.done() for call in calls))
    site.may_end.set()
    assert sorted(response.status_code for response in await asyncio.gather(*calls)) == [200] * 5 + [429]


@pytest.mark.parametrize("slow", ["receive", "send"])
async def test_clients_that_stall_hold_no_places(site, slow):
    async def stall(*_):
        await asyncio.Event().wait()

    async def receive():
        return {"type": "http.request"}

    site.may_end.set()
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    stalled = [
        asyncio.create_task(site.proxy(dict(scope), stall if slow == "receive" else receive, stall)) for _ in "abcd"
    ]
    await until(lambda: site.num_begun == 4 if slow == "send" else len(site.proxy._budget.arriving) == 4)
    assert (await site.post(1, json={})[0]).status_code == 200
    for task in stalled:
        task.cancel()


async def test_a_flood_under_one_key_leaves_room_for_another(site):
    flood = site.post(30, json={}, headers={"Authorization": "Bearer one"})
    await until(lambda: sum(call.done() for call in flood) == 27)
    (other,) = site.post(1, json={}, headers={"Authorization": "Bearer other"})
    await until(lambda: site.num_begun == 4)
    site.may_end.set()
    assert (await other).status_code == 200
    await asyncio.gather(*flood)
    assert not site.proxy._num_generating

"""One small target, deployed as `serve deploy` does it, with a draft server outside Ray behind TLS."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import threading
from importlib.resources import files

import grpc
import httpx
import pytest
import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from benchmarks import soak
from deployments import app
from specdec_core.draft_server.server import DraftServer
from specdec_core.errors import Overloaded
from specdec_core.link.transport import LinkTls
from specdec_core.proto.inference_pb2 import GenerateRequest
from specdec_core.proto.inference_pb2_grpc import InferenceStub
from specdec_core.settings import ModelSettings
from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, slow_down, until

pytestmark = pytest.mark.ray

TOKEN = "a-link-token-for-tests"
CAPACITY = 8
SILENT_AFTER_S, STUCK_AFTER_S = 4, 9
FIXED = {"policy": "fixed", "fixed_depth": 3, "drafters": ["model"], "added_link_delay_ms": 0}
STORY = {"prompt": "Once upon a time", "max_tokens": 40, "logit_bias": ASCII}


@contextlib.contextmanager
def draft_server(model, tls):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server = DraftServer(ModelSettings(model=model, num_threads=1), token=TOKEN, tls=tls)
    try:
        asyncio.run_coroutine_threadsafe(server.start(), loop).result()
        yield f"127.0.0.1:{server.port}"
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def deploy(args, user_config):
    application = {
        "name": app.APP_NAME,
        "import_path": "deployments.app:build",
        "runtime_env": {"env_vars": {"SPECDEC_LINK_TOKEN": TOKEN}},
        "args": args,
        "deployments": [{"name": "Target", "user_config": user_config}],
    }
    _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))


@pytest.fixture(scope="module")
def args(tiny_target, tiny_draft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-target")
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=draft -addext subjectAltName=DNS:draft"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with draft_server(tiny_draft, LinkTls(cert_file=cert, key_file=key)) as address:
        yield harness.service_args(tiny_target, None, folder) | {
            "draft": {"address": address},
            "link": {"ca_file": cert, "server_name": "draft"},
            "batch": {"max_sequences": CAPACITY // 2, "max_queued": CAPACITY // 2},
            "health": {"silent_after_s": SILENT_AFTER_S, "stuck_after_s": STUCK_AFTER_S},
        }


@pytest.fixture(scope="module")
def service(cluster, args):
    deploy(args, user_config=FIXED)
    try:
        asyncio.run(harness.until_running())
        yield harness.Service(cluster)
    finally:
        harness.delete(args)


async def until_depth(service, depth):
    async def is_reached():
        return (await service.complete(STORY)).speculation["max_depth"] == depth

    await until(is_reached, f"requests are drafted to depth {depth}")


async def test_a_draft_address_takes_the_place_of_the_draft_deployment(service):
    await until_depth(service, FIXED["fixed_depth"])
    assert set(serve.status().applications[app.APP_NAME].deployments) == {"Gateway", "Target"}
    assert TOKEN not in (await service.request("GET", "/v1/speculation")).text


async def test_settings_change_through_the_api_and_through_user_config_with_no_reload(service, args):
    (before,) = await service.replicas("target")
    assert (await service.configure(fixed_depth=5))["settings"]["fixed_depth"] == 5
    depth = (await service.complete(STORY)).speculation["max_depth"]
    assert depth in (5, 0), "applied by the time of the reply, though on a busy machine the draft may be late"
    await until_depth(service, 5)

    refusal = await service.request("POST", "/v1/speculation", {"min_depth": 3, "max_depth": 2})
    assert refusal.status_code == 400
    assert "max_depth" in refusal.text

    deploy(args, user_config=FIXED | {"fixed_depth": 2})
    await until_depth(service, 2)
    assert [replica["pid"] for replica in await service.replicas("target")] == [before["pid"]]


async def test_a_change_of_args_restarts_nothing_that_it_does_not_concern(service, args):
    def pids():
        return [process.pid for role in soak.TITLES for process in soak.processes(role)]

    async def until_capacity(capacity):
        async def is_reached():
            (name,) = [each["name"] for each in ray.util.list_named_actors(True) if "#Gateway#" in each["name"]]
            return (
                harness.in_replica("Gateway", name.rpartition("#")[2], lambda g: g._backend.pool.capacity) == capacity
            )

        await until(is_reached, f"the service holds {capacity} sequences")

    before = pids()
    target = args["target"] | {"autoscaling": {"max_replicas": 2, "sequences_per_replica": 1000}}
    changed = {"target": target, "batch": args["batch"] | {"max_queued": CAPACITY}, "speculation": {"max_depth": 7}}
    deploy(args | changed, user_config=FIXED)
    await until_capacity(CAPACITY // 2 + CAPACITY)

    async def has_both_settings():
        return (await service.status())["settings"].items() >= (FIXED | {"max_depth": 7}).items()

    await until(has_both_settings, "the target has the new args under its user_config")
    deploy(args, user_config=FIXED)
    await until_capacity(CAPACITY)
    await harness.until_running()
    assert pids() == before


async def test_the_metrics_count_what_the_replies_report(service):
    await service.configure(**FIXED)
    names = ("generation_tokens", "spec_decode_num_drafts", "spec_decode_num_accepted_tokens")
    before = [await service.metric(f"{name}_total") for name in names]
    answer = await service.complete(STORY)
    counted = [await service.metric(f"{name}_total") - old for name, old in zip(names, before, strict=True)]
    figures = answer.speculation
    assert counted == [answer.num_tokens, figures["num_spec_steps"], figures["num_accepted_draft_tokens"]]
    assert await service.metric("replicas", role="target") == 1
    assert await service.metric("verify_seconds", width="1") > 0


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
async def test_prometheus_scrapes_the_service_and_every_query_of_the_dashboard_has_data(service, tmp_path):
    await service.configure(**FIXED)
    job = {"job_name": "specdec", "scrape_interval": "1s", "authorization": {"credentials": harness.API_KEY}}
    job["static_configs"] = [{"targets": [service.url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    dashboard = json.loads(files("deployments").joinpath("configs/grafana.json").read_text())
    empty = {
        query["expr"].replace("$__rate_interval", "1m") for panel in dashboard["panels"] for query in panel["targets"]
    }
    address = f"127.0.0.1:{harness.free_port()}"

    async def every_query_has_data():
        await service.complete(STORY)
        async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as http:
            with contextlib.suppress(httpx.HTTPError):  # until it is ready
                for query in list(empty):
                    found = (await http.get("/api/v1/query", params={"query": query})).raise_for_status().json()
                    if any(series["value"][1] != "NaN" for series in found["data"]["result"]):
                        empty.remove(query)
        return not empty

    with subprocess.Popen(
        ["prometheus", f"--web.listen-address={address}", "--log.level=error"], cwd=tmp_path
    ) as server:
        try:
            await until(every_query_has_data, empty)
        finally:
            server.kill()


async def test_at_ten_times_capacity_the_excess_is_refused_at_once_and_the_rest_is_served(service):
    expected = await service.complete(STORY)
    num_refused = await service.metric("requests_total", outcome="overloaded")
    await service.slow_down(1)
    async with service.http() as http, service.grpc() as client:
        body = STORY | {"temperature": 0}
        calls = [asyncio.create_task(http.post("/v1/completions", json=body)) for _ in range(10 * CAPACITY)]

        async def refusals():
            done = [call.result() for call in calls if call.done()]
            return len(done) >= 9 * CAPACITY and done

        # Every refusal is out before any of the others has been served.
        refused = await until(refusals, "the excess is refused")
        assert {(response.status_code, "retry-after" in response.headers) for response in refused} == {(429, True)}
        await service.until_sequences(CAPACITY)
        with pytest.raises(Overloaded):
            await client.generate("one more", max_tokens=1)
        assert (await http.get("/health")).status_code == 200

        await service.slow_down(0)
        served = [response.json() for response in await asyncio.gather(*calls) if response.is_success]
    assert len(served) == 10 * CAPACITY - len(refused) > 0
    assert {body["choices"][0]["text"] for body in served} == {expected.choices[0][0]}
    assert await service.metric("requests_total", outcome="overloaded") > num_refused + len(refused)


async def test_a_change_in_link_time_reaches_the_coordinator_whose_policy_changes_the_depth(service):
    (target,) = await service.replicas("target")
    slow_down(target["id"], 0.05)  # or a draft as large as its target would never pay

    async def until_policy(link_delay_ms, holds):
        await service.configure(policy="auto", drafters=["model"], added_link_delay_ms=link_delay_ms)

        async def is_followed():
            depth = (await service.complete(STORY | {"max_tokens": 20})).speculation["mean_depth"]
            (pair,) = (await service.status())["pairs"]
            return holds(pair["link_ms"], pair["depth"], depth) and pair["policy_version"]

        return await until(is_followed, f"depth follows a link delay of {link_delay_ms} ms")

    near = await until_policy(0, lambda link_ms, planned, used: link_ms < 300 and planned > 0 and used > 0.5)
    far = await until_policy(600, lambda link_ms, planned, used: link_ms > 300 and planned == 0 and used == 0)
    applied = harness.in_replica("Target", target["id"], lambda t: t.worker._engine.controller.policy.version)
    assert near < far <= applied + 1
    slow_down(target["id"], 0)


async def test_a_slow_prefill_is_waited_for_also_by_a_client_that_pings(service):
    (target,) = await service.replicas("target")
    slow_down(target["id"], SILENT_AFTER_S + 2, once=True)
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    async with grpc.aio.insecure_channel(service.grpc_address, pings) as channel:
        request = GenerateRequest(prompt="Once", max_tokens=4, ignore_eos=True)
        call = InferenceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {harness.API_KEY}")])
        replies = [reply async for reply in call]
    assert replies[-1].usage.completion_tokens == 4
    assert await service.metric("failovers_total") == 0


async def test_a_stuck_forward_fails_the_health_check_and_its_replica_is_replaced(service):
    expected = await service.complete(STORY)
    (target,) = await service.replicas("target")
    slow_down(target["id"], 3600)
    stream = asyncio.create_task(service.complete(STORY))

    async def is_unhealthy():
        return (await service.request("GET", "/health")).status_code == 503

    await until(is_unhealthy, "/health fails")
    assert await stream == expected
    assert (await service.request("GET", "/health")).status_code == 200
    assert target["id"] not in [replica["id"] for replica in await service.replicas("target")]


async def test_a_target_whose_forwards_fail_is_replaced_and_health_names_the_cause(service):
    expected = await service.complete(STORY)
    (target,) = await service.replicas("target")
    harness.break_forwards("Target", target["id"], "CUDA error: an illegal memory access")
    stream = asyncio.create_task(service.complete(STORY))

    async def names_the_cause():
        return "CUDA error" in (await service.request("GET", "/health")).text

    await until(names_the_cause, "/health names the cause")
    assert await stream == expected
    assert not harness.is_alive(target["pid"])

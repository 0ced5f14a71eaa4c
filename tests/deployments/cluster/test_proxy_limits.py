"""Each limit at its real size, passed ten times over through Serve's proxy, with a cap on each process's memory."""

import asyncio
import json
import resource

import grpc
import psutil
import pytest
import ray
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from ray.serve.context import _get_global_client

from benchmarks import soak
from deployments.api.common import limits
from deployments.service import serve_patches
from specdec_core.proto import inference_pb2 as pb
from tests.deployments.cluster import harness
from tests.deployments.service import floods
from tests.deployments.service.floods import assert_bystanders_are_answered, until_refused

pytestmark = pytest.mark.ray

GROWTH_CAPS = {"Proxy": 3 * 2**29, "Gateway": 2**31}  # in bytes, beyond what each holds at rest
NEARLY_A_BODY = limits.MAX_BODY_BYTES - 2**16


@pytest.fixture(scope="module")
def processes(cluster, tiny_target, tmp_path_factory):
    args = harness.service_args(tiny_target, "none", tmp_path_factory.mktemp("state"))
    with cluster.serving(args):
        (gateway,) = soak.processes("Gateway")
        (proxy,) = harness.proxies().values()
        found = {"Proxy": psutil.Process(harness.pid_of(proxy)), "Gateway": gateway}
        for name, process in found.items():
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + GROWTH_CAPS[name], -1))
        yield found
        found["Proxy"].rlimit(resource.RLIMIT_DATA, (-1, -1))


@pytest.fixture
async def ports(cluster, processes):
    """Floods come with one caller's key, and bystanders with another."""
    yield floods.Ports(cluster.http_port, cluster.grpc_port, harness.OTHER_KEY)
    assert all(harness.is_alive(process.pid) for process in processes.values())
    assert await harness.Service(cluster).metric("requests_total", outcome="error") == 0


async def assert_others_are_served(ports):
    await assert_bystanders_are_answered(floods.Ports(ports.http, ports.grpc, harness.API_KEY))


def test_both_ports_listen_on_the_host_alone(cluster, processes):
    addresses = {each.laddr for each in processes["Proxy"].net_connections() if each.status == "LISTEN"}
    ours = {ip.removeprefix("::ffff:") for ip, port in addresses if port in (cluster.http_port, cluster.grpc_port)}
    assert ours == {"127.0.0.1"}


def test_reflection_still_answers(ports):
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}") as channel:
        assert "specdec.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()


async def test_long_bodies_and_headers(ports):
    for flag in (True, False):
        async with (
            floods.long_body(ports, is_declared=flag) as bodies,
            floods.long_headers(ports, is_ended=flag) as heads,
        ):
            await assert_others_are_served(ports)
            await until_refused(bodies, 413, f"limit of {limits.MAX_BODY_BYTES} bytes")
            await until_refused(heads, 431, f"limit of {limits.MAX_HEADER_BYTES} bytes")


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_long_grpc_messages(ports, compression):
    message = bytes(10 * limits.MAX_BODY_BYTES)
    async with floods.grpc_messages(ports, 4, message, compression=compression) as answers:
        await assert_others_are_served(ports)
        await until_refused(answers, "RESOURCE_EXHAUSTED", "larger than max", 4)


async def test_a_message_with_no_key_is_not_parsed(ports):
    ports.key = "wrong"
    async with floods.grpc_messages(ports, 1, b"\xff" * 2**20) as answers:
        await until_refused(answers, "UNAUTHENTICATED", "key is missing or wrong")


async def test_half_sent_bodies_and_calls(ports):
    count = 10 * limits.MAX_PROXY_BYTES // NEARLY_A_BODY
    async with (
        floods.half_sent_bodies(ports, count, NEARLY_A_BODY) as large,
        floods.half_sent_bodies(ports, 400, 0) as small,
        floods.silent_grpc_calls(ports, 10 * limits.MAX_GRPC_READS) as calls,
    ):
        await assert_others_are_served(ports)
        await until_refused(large, 429, "memory limit of 128 MiB", count - count // 10)
        await until_refused(calls, "RESOURCE_EXHAUSTED", f"limit of {limits.MAX_GRPC_READS}")
        await assert_others_are_served(ports)
        await until_refused(small, 408, f"limit of {limits.READ_TIMEOUT_S:g} s", 400)


@pytest.mark.parametrize(
    ("count", "path", "make_body", "status", "words"),
    [
        (40, "/tokenize", lambda: {"prompt": "ab " * (NEARLY_A_BODY // 3)}, 400, "limit"),
        (10, "/tokenize", lambda: {"prompt": "ab " * (2**20 // 3)}, 200, '"count"'),
        (10, "/v1/completions", lambda: {"prompt": [[]] * (NEARLY_A_BODY // 3)}, 413, "limit of 384 MiB once parsed"),
        (2, "/v1/chat/completions", lambda: {"messages": [1] * (NEARLY_A_BODY // 4)}, 400, "messages"),
    ],
    ids=["text over the limit", "text within it", "empty lists", "bad items"],
)
async def test_bodies_that_grow_as_they_are_parsed(ports, count, path, make_body, status, words):
    async with floods.whole_bodies(ports, count, path, make_body()) as answers:
        await assert_others_are_served(ports)
        await until_refused(answers, status, words)
        await harness.until(lambda: asyncio.sleep(0, len(answers) == count), "all are answered")
    assert {each for each, _ in answers} <= {200, 400, 413, 429}


async def test_grpc_messages_that_grow_as_they_are_parsed(ports):
    one = pb.GenerateRequest(messages=[{}]).SerializeToString()
    async with floods.grpc_messages(ports, 40, one * (NEARLY_A_BODY // len(one))) as answers:
        await assert_others_are_served(ports)
        await until_refused(answers, "INVALID_ARGUMENT", "limit of 384 MiB once parsed")
        await harness.until(lambda: asyncio.sleep(0, len(answers) == 40), "all are answered")
    assert {each for each, _ in answers} <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}


async def test_a_request_of_128_choices_leaves_a_bystander_a_slot(cluster, ports):
    service = harness.Service(cluster)
    await service.slow_down(0.2)  # so that it would take minutes
    body = {"prompt": "Once", "n": 128, "max_tokens": 1000, "ignore_eos": True}
    async with floods.whole_bodies(
        floods.Ports(ports.http, ports.grpc, harness.API_KEY), 1, "/v1/completions", body
    ) as ends:
        await service.until_sequences(128)
        await assert_others_are_served(ports)
        assert not ends
    await service.slow_down(0)


async def test_an_ordinary_caller_is_shown_no_machine(cluster, ports, tiny_target):
    async with harness.Service(cluster).http() as http:
        full = (await http.get("/v1/speculation")).json()
        shown = (await http.get("/v1/speculation", headers={"Authorization": f"Bearer {ports.key}"})).json()
    for private in (tiny_target, "127.0.0.1", f'"pid": {full["replicas"][0]["pid"]}'):
        assert (private in json.dumps(full), private in json.dumps(shown)) == (True, False)


def test_the_controller_reads_the_settings_that_quieten_it(cluster):
    def read(_):
        from ray.serve._private import controller, proxy_state

        state, values = proxy_state.ProxyState, vars(controller) | vars(proxy_state)
        readers = controller.ServeController.run_control_loop, state._reconcile_internal, state.try_update_status
        names = [name for reader in readers for name in reader.__code__.co_names]
        return {name: values[name] for name in names if isinstance(values.get(name), int | float)}

    def restore(_, values):
        from ray.serve._private import controller, proxy_state

        for module in (controller, proxy_state):
            vars(module).update({name: value for name, value in values.items() if name in vars(module)})

    in_controller = _get_global_client()._controller.__ray_call__.remote
    before = ray.get(in_controller(read))
    serve_patches.quieten_controller()
    after = ray.get(in_controller(read))
    ray.get(in_controller(restore, before))
    assert len(before.items() - after.items()) == 4

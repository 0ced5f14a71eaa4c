"""The clients that people have, against the real service and Serve's own proxies."""

import asyncio
import json
import shutil
import subprocess

import grpc
import openai
import pytest
from google.protobuf import json_format
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from specdec_core.client import CallFailed, Client, GenerateReply
from specdec_core.errors import InvalidRequest
from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import API_KEY, until

pytestmark = pytest.mark.ray

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def service(cluster, tiny_target, tmp_path_factory):
    args = harness.service_args(tiny_target, None, tmp_path_factory.mktemp("clients")) | {"draft": {"model": "none"}}
    with cluster.serving(args) as service:
        yield service


def sdk(service, api_key=API_KEY):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key=api_key, max_retries=0)


def test_the_openai_package_and_the_grpc_client_get_one_answer(service):
    with sdk(service) as http, Client(service.grpc_address, api_key=API_KEY) as client:
        options = {"model": http.models.list().data[0].id, "max_tokens": 24, "temperature": 1, "seed": 3}
        whole = http.chat.completions.create(messages=HELLO, **options)
        chunks = http.chat.completions.create(messages=HELLO, **options, stream=True)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
        reply = client.generate(HELLO, **options)
        assert whole.choices[0].message.content == streamed == reply.text != ""
        assert whole.usage.completion_tokens == reply.usage.completion_tokens
        assert http.completions.create(prompt="Hi", **options).choices[0].text == client.generate("Hi", **options).text


def test_refusals_keep_their_status_through_the_proxies(service):
    with sdk(service, "wrong") as http, pytest.raises(openai.AuthenticationError):
        http.models.list()
    with sdk(service) as http, pytest.raises(openai.NotFoundError):
        http.chat.completions.create(model="other", messages=HELLO, stream=True)
    with Client(service.grpc_address) as client, pytest.raises(CallFailed) as raised:
        client.generate("Hi")
    assert raised.value.code == grpc.StatusCode.UNAUTHENTICATED
    with Client(service.grpc_address, api_key=API_KEY) as client, pytest.raises(InvalidRequest, match=r"^top_p: "):
        client.generate("Hi", top_p=2)


async def test_a_client_that_leaves_stops_the_work(service):
    long = {"max_tokens": 1000, "ignore_eos": True, "n": 64}
    async with service.grpc() as client, service.http() as http:
        replies = client.stream("x", **long)
        await anext(replies)
        await replies.aclose()
        await until(lambda: service.metric("requests_total", outcome="cancelled"), "the call is cancelled")
        await service.until_sequences(0)

        post = asyncio.create_task(http.post("/v1/completions", json=long | {"prompt": "x"}))
        await until(lambda: service.metric("num_sequences_running"), "the request runs")
        post.cancel()

    async def both_are_cancelled():
        return await service.metric("requests_total", outcome="cancelled") == 2

    await until(both_are_cancelled, "both requests are counted as cancelled")
    await service.until_sequences(0)


def test_health_and_reflection_need_no_key(service):
    with grpc.insecure_channel(service.grpc_address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        assert "specdec.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")
def test_grpcurl_calls_the_service_with_no_proto_file(service):
    request = json.dumps({"prompt": "Hi", "max_tokens": 1, "ignore_eos": True})
    command = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {API_KEY}", "-d", request, service.grpc_address]
    reply = json_format.Parse(subprocess.check_output([*command, "specdec.v1.Inference/Generate"]), GenerateReply())
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 1)

"""A Ray cluster of three nodes on this machine, and the service on it as its users and its operator see it."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from dataclasses import dataclass, field
from unittest import mock

import httpx
import psutil
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.cluster_utils import Cluster
from ray.serve.context import _get_global_client

from deployments import app
from deployments.api.grpc.methods import SERVICER_FUNCTIONS
from deployments.local import ray_environment, ray_node
from deployments.service import coordinator_actor, serve_patches
from deployments.settings.config import parse_config
from specdec_core.client import AsyncClient
from specdec_core.runner.paged import PagedRunner

API_KEY, OTHER_KEY = "the-operators-key", "a-callers-key"
SILENT_AFTER_S = 8
PATIENCE_S = 200  # only a failing test waits this long
# The byte tokenizer's printable ASCII. Favouring it gives the tiny models one character for each token.
ASCII = {str(token_id): 30 for token_id in range(3, 97)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def until(condition, what):
    """Wait for an async `condition` to return something true, and return that."""
    try:
        async with asyncio.timeout(PATIENCE_S):
            while not (result := await condition()):
                await asyncio.sleep(0.2)
    except TimeoutError:
        raise AssertionError(f"gave up waiting until {what}") from None
    return result


async def until_running():
    async def is_running():
        status = serve.status().applications[app.APP_NAME]
        if status.status == "DEPLOY_FAILED":
            raise app.explain_failure(status)
        return status.status == "RUNNING"

    await until(is_running, "the application runs")


class Nodes:
    def __init__(self):
        self.http_port, self.grpc_port = free_port(), free_port()
        head = {"include_dashboard": False, "_system_config": {"health_check_period_ms": 500}}
        with ray_node.without_dashboard_agent():
            self.ray = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, **head})
        self.target_node = self.add("target_node")
        self.draft_node = self.add("draft_node")

    def add(self, group, count=2, ports=None):
        """The nodes share this machine, so the proxy of each needs an HTTP and a gRPC port of its own."""
        http_port, grpc_port = ports or (free_port(), free_port())
        env = {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(http_port), "RAY_SERVE_WORKER_PROXY_GRPC_PORT": str(grpc_port)}
        with ray_node.without_dashboard_agent(), mock.patch.dict(os.environ, env):
            return self.ray.add_node(num_cpus=0, resources={group: count})

    def start_serve(self, proxy_location="HeadOnly"):
        serve.start(
            proxy_location=proxy_location,
            http_options={"host": "127.0.0.1", "port": self.http_port},
            grpc_options={"port": self.grpc_port, "grpc_servicer_functions": SERVICER_FUNCTIONS},
            logging_config={"enable_access_log": False},
        )

    def replace_draft_node(self):
        self.ray.remove_node(self.draft_node, allow_graceful=False)
        self.draft_node = self.add("draft_node")

    @contextlib.contextmanager
    def serving(self, args, *, wait=True):
        try:
            deploy(config := parse_config(args))
            if wait:
                asyncio.run(until_running())
            yield Service(self, config)
        finally:
            delete(args)


def delete(args):
    """And the coordinator, which would stay for a minute and be taken for that of the next test."""
    serve.delete(app.APP_NAME)
    with contextlib.suppress(ValueError):  # a deployment that failed may have none
        ray.kill(ray.get_actor(**coordinator_actor.actor_address(app.APP_NAME, args["state_dir"])))


def deploy(config):
    serve.run_many([serve.RunTarget(app.build_from(config), name=app.APP_NAME)], wait_for_applications_running=False)


@contextlib.contextmanager
def running_cluster(proxy_location="HeadOnly"):
    before = os.environ.copy()
    os.environ.update(ray_environment.LOW_IDLE_CPU | serve_patches.CLUSTER_ENV)
    with contextlib.ExitStack() as stack:
        stack.callback(os.environ.update, before)
        stack.callback(os.environ.clear)
        nodes = Nodes()
        stack.callback(nodes.ray.shutdown)
        ray.init(address=nodes.ray.address, log_to_driver=False)
        stack.callback(ray.shutdown)
        nodes.start_serve(proxy_location)
        stack.callback(serve.shutdown)
        yield nodes


def service_args(target, draft, state_dir, *, targets=None, drafts=None, **sections):
    """A config with each model pinned to its node. `targets` and `drafts` are their autoscaling sections."""

    def replica(model, group, autoscaling):
        resources = {"custom": {group: 1}}
        return {"model": model, "num_threads": 1, "resources": resources, "autoscaling": autoscaling}

    return {
        "target": replica(target, "target_node", targets),
        "draft": replica(draft, "draft_node", drafts),
        "state_dir": str(state_dir),
        "api_key": [API_KEY, OTHER_KEY],
        "admin_key": API_KEY,
        "health": {"silent_after_s": SILENT_AFTER_S},
    } | sections


@dataclass
class Answer:
    """What has come of one completion so far."""

    choices: dict = field(default_factory=dict)  # by index: (text, token ids, finish reason)
    num_tokens: int | None = None
    speculation: dict = field(default_factory=dict, compare=False)

    def add(self, body):
        assert "error" not in body, body
        for choice in body["choices"]:
            text, ids, _ = self.choices.get(choice["index"], ("", [], None))
            ids = ids + (choice.get("token_ids") or [])
            self.choices[choice["index"]] = (text + choice["text"], ids, choice["finish_reason"])
        if body.get("usage"):
            self.num_tokens = body["usage"]["completion_tokens"]
            self.speculation = body["metrics"]["speculative_decoding"]


class Service:
    def __init__(self, nodes, config=None, ports=None):
        self.nodes, self.config = nodes, config
        http_port, grpc_port = ports or (nodes.http_port, nodes.grpc_port)
        self.url = f"http://127.0.0.1:{http_port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"

    def http(self):
        headers = {"Authorization": f"Bearer {API_KEY}"}
        return httpx.AsyncClient(base_url=self.url, headers=headers, timeout=PATIENCE_S, trust_env=False, verify=False)

    def grpc(self):
        return AsyncClient(self.grpc_address, api_key=API_KEY)

    async def request(self, method, path, body=None):
        async with self.http() as http:
            return await http.request(method, path, json=body)

    async def complete(self, body, *, stream=True, answer=None):
        answer = answer or Answer()
        body = {"temperature": 0, "return_token_ids": True, "stream": stream} | body
        if stream:
            body["stream_options"] = {"include_usage": True}
        async with self.http() as http, http.stream("POST", "/v1/completions", json=body) as response:
            if not (stream and response.is_success):
                await response.aread()
                answer.add(response.raise_for_status().json())
                return answer
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    answer.add(json.loads(line.removeprefix("data: ")))
        assert answer.num_tokens is not None, "the stream was cut"
        return answer

    async def status(self):
        async def answered():
            response = await self.request("GET", "/v1/speculation")
            return response.is_success and response.json()

        return await until(answered, "the coordinator answers")

    async def replicas(self, role):
        """Without those that were killed, which the coordinator lists until they have been silent for long enough."""
        return [r for r in (await self.status())["replicas"] if r["role"] == role and is_alive(r["pid"])]

    async def configure(self, **changes):
        await self.status()
        return (await self.request("POST", "/v1/speculation", changes)).raise_for_status().json()

    async def slow_down(self, seconds):
        """Keep streams open for as long as a test needs. Replicas that start later run at full speed."""
        for target in await self.replicas("target"):
            if psutil.Process(target["pid"]).status() != psutil.STATUS_STOPPED:
                slow_down(target["id"], seconds)

    async def metric(self, name, **labels):
        text = (await self.request("GET", "/metrics")).raise_for_status().text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"specdec:{name}" and labels.items() <= s.labels.items())

    async def until_sequences(self, count, role="target"):
        async def is_reached():
            return sum(r["num_sequences"] + r["num_queued"] for r in await self.replicas(role)) == count

        await until(is_reached, f"{role} replicas hold {count} sequences")

    async def until_settled(self, num_targets, num_drafts=1):
        """Every replica is up and linked, and there is no sequence, KV page or stray lease."""

        async def is_settled():
            targets, drafts = await self.replicas("target"), await self.replicas("draft")
            addresses = [draft["address"] for draft in drafts]
            is_linked = all(t["link"]["state"] == "up" and t["link"]["address"] in addresses for t in targets)
            return (
                (len(targets), len(drafts)) == (num_targets, num_drafts)
                and (not drafts or (is_linked and sum(draft["num_leases"] for draft in drafts) == num_targets))
                and not any(r["num_sequences"] + r["num_queued"] + r["kv"]["num_live_pages"] for r in targets + drafts)
                and replica_states("Target") == {"RUNNING": num_targets}
            )

        await until(is_settled, f"{num_targets} targets and {num_drafts} drafts are up and hold nothing")


class GatewayNode(Service):
    """A worker node with room for one gateway, and the service at its address. Serve needs a proxy on every node."""

    def __init__(self, nodes):
        self._ports = free_port(), free_port()
        super().__init__(nodes, ports=self._ports)
        self.start()

    def start(self):
        self.node = self.nodes.add("gateway_node", 1, self._ports)

    def proxy_pid(self):
        return pid_of(proxies()[self.node.node_id])

    def kill(self):
        """All of its processes at once: left to themselves, its workers would outlive their raylet for a while."""
        raylet = psutil.Process(self.node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.ray.remove_node(self.node, allow_graceful=False)

    async def is_healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return (await self.request("GET", "/health")).is_success
        return False


def replica_states(deployment):
    return dict(serve.status().applications[app.APP_NAME].deployments[deployment].replica_states)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    while is_alive(pid):
        time.sleep(0.01)


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)


def proxies():
    """By node id."""
    return ray.get(_get_global_client()._controller.get_proxies.remote())


def coordinator_pid(state_dir):
    actor = ray.get_actor(**coordinator_actor.actor_address(app.APP_NAME, str(state_dir)))
    return pid_of(actor)


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def in_replica(deployment, replica_id, function):
    """Run `function` on a deployment's object, inside its replica."""
    actor = ray.get_actor(f"SERVE_REPLICA::{app.APP_NAME}#{deployment}#{replica_id}", namespace="serve")
    return ray.get(actor.__ray_call__.remote(lambda _: function(serve.get_replica_context().servable_object)))


def slow_down(replica_id, seconds, *, once=False):
    """Lengthen the target's forwards."""

    def patch(target):
        runner = target.worker._engine.runner

        def forward(*args, **kwargs):
            if once:
                del runner.forward
            time.sleep(seconds)
            return type(runner).forward(runner, *args, **kwargs)

        runner.forward = forward

    in_replica("Target", replica_id, patch)


def break_forwards(deployment, replica_id, message):
    """As after a CUDA error, every later forward raises."""

    def patch(_):
        def forward(*_, **__):
            raise RuntimeError(message)

        PagedRunner.forward = forward

    in_replica(deployment, replica_id, patch)

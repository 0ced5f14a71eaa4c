"""Describes all that is public as facts, each a name and a value, so that two versions can be compared.

This also runs against the code of a release, by way of record.py.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import math
from collections.abc import Iterator
from typing import Any

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

from deployments import app, cli
from deployments.api.common.backend import FinishedRequest
from specdec_core import client, errors
from specdec_core.control.controller import DepthController
from specdec_core.control.coordinator import CoordinatorState
from specdec_core.control.messages import PairKey
from specdec_core.proto import draft_link_pb2, inference_pb2
from specdec_core.request import RoundRecord
from specdec_core.runner.interface import KvUsage, RunnerInfo
from specdec_core.settings import SpeculationSettings
from tests.deployments.api.harness import ScriptedBackend, serving, serving_backend

Facts = Iterator[tuple[str, Any]]

# A limit may be loosened. Every other fact must keep its value.
LOWER, UPPER = " at least", " at most"
_LIMITS = {
    "integer": (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")),
    "number": (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")),
    "string": (("minLength",), ("maxLength",)),
    "array": (("minItems",), ("maxItems",)),
}
_TRIED_NUMBERS = (0, 0.5, 1, 2, 1024, 10_000, 65_535)  # for the config's ranges that its JSON schema does not show


def broken(recorded: dict[str, Any], present: dict[str, Any]) -> list[str]:
    """The recorded facts that no longer hold."""

    def holds(name: str, was: Any, now: Any) -> bool:
        if name.endswith(LOWER):
            return now is None or (was is not None and now <= was)
        if name.endswith(UPPER):
            return now is None or (was is not None and now >= was)
        return now == was

    return [
        f"{name}: was {was!r}, is {repr(present[name]) if name in present else 'gone'}"
        for name, was in recorded.items()
        if name not in present or not holds(name, was, present[name])
    ]


def internal(name: str) -> Any:
    """A module of `deployments`, which release 0.1.0 kept one folder higher."""
    is_moved = importlib.util.find_spec(f"deployments.{name.partition('.')[0]}") is not None
    return importlib.import_module(f"deployments.{name if is_moved else name.partition('.')[2]}")


def python() -> Facts:
    yield from _signature("deployments.app.build", app.build)
    yield "specdec_core.client.DEFAULT_ADDRESS", client.DEFAULT_ADDRESS
    for key in client.Options.__annotations__:
        yield f"specdec_core.client.Options[{key}]", True
    error_names = [name for name, value in vars(errors).items() if inspect.isclass(value)]
    for module, names in ((client, client.__all__), (errors, error_names)):
        for name in names:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, True
            if inspect.isclass(value) and value.__module__ == module.__name__:
                yield from ((f"{path} is a {base.__name__}", True) for base in value.__mro__[1:-1])
                for member, function in inspect.getmembers(value, inspect.isfunction):
                    if not member.startswith("_") or member.endswith("__"):
                        yield from _signature(f"{path}.{member}", function)
    yield from ((f"InvalidRequest.{name}", True) for name in vars(errors.InvalidRequest("message", "field")))
    yield from ((f"CallFailed.{name}", True) for name in vars(client.CallFailed("message", None)))


def _signature(path: str, function: Any) -> Facts:
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    yield path, next((test.__name__.removeprefix("is") for test in tests if test(function)), "function")
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{path} requires", [each.name for each in named if each.default is each.empty]
    for position, each in enumerate(parameters):
        is_positional = each.kind is each.POSITIONAL_OR_KEYWORD
        yield f"{path}({each.name})", f"position {position}" if is_positional else each.kind.description
        if each.default is not each.empty:
            yield f"{path}({each.name}) default", repr(each.default)


def commands() -> Facts:
    root = typer.main.get_command(cli.app)
    for path, command in [("specdec", root), *((f"specdec {name}", each) for name, each in root.commands.items())]:
        yield f"{path} requires", [each.opts[0] for each in command.params if each.required]
        for each in command.params:
            for flag in (*each.opts, *each.secondary_opts):
                yield f"{path} {flag}", "a switch" if getattr(each, "is_flag", False) else "a value"
                yield f"{path} {flag} default", None if each.default is None else str(each.default)
                if each.multiple:
                    yield f"{path} {flag} repeats", True
                if each.type_descriptor.annotation in (int, float):
                    yield f"{path} {flag}{LOWER}", each.min
                    yield f"{path} {flag}{UPPER}", each.max


def config() -> Facts:
    module = internal("settings.config")
    schema = module.ServiceConfig.model_json_schema()
    facts = dict(_schema("", schema, schema))
    yield from facts.items()
    for key in sorted({name.partition(" ")[0] for name in facts if name.endswith((" integer", " number"))}):
        for number in _TRIED_NUMBERS:
            try:
                module.load_config(None, {key: number})
            except errors.ConfigError:
                continue
            yield f"{key} takes {number}", True


def _schema(path: str, node: dict[str, Any], root: dict[str, Any]) -> Facts:
    """The fields, types, choices, defaults and limits in a JSON schema."""
    if "default" in node and not isinstance(node["default"], dict):  # a section's default is that of its keys
        yield f"{path} default", node["default"]
    if "$ref" in node:
        target = root
        for key in node["$ref"].split("/")[1:]:
            target = target[key]
        yield from _schema(path, target, root)
    for alternative in node.get("anyOf", ()):
        yield from _schema(path, alternative, root)
    choices = [node["const"]] if "const" in node else node.get("enum", ())
    yield from ((f"{path} takes {choice}", True) for choice in choices)
    if (kind := node.get("type")) and not choices:
        yield f"{path} takes {kind}", True
        for keys, side in zip(_LIMITS.get(kind, ()), (LOWER, UPPER), strict=False):
            yield f"{path} {kind}{side}", next((node[key] for key in keys if key in node), None)
    if "properties" in node:
        yield f"{path} requires", sorted(node.get("required", ()))
    for name, field in node.get("properties", {}).items():
        yield from _schema(f"{path}.{name}".removeprefix("."), field, root)
    for key, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(node.get(key), dict):
            yield from _schema(path + suffix, node[key], root)


def protos() -> Facts:
    for module in (inference_pb2, draft_link_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        yield from _messages(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                takes = "stream " * method.client_streaming + method.input_type
                gives = "stream " * method.server_streaming + method.output_type
                yield f"{file.package}.{service.name}/{method.name}", f"{takes} -> {gives}"


def _messages(scope: str, messages: Any, enums: Any) -> Facts:
    for enum in enums:
        yield from ((f"{scope}.{enum.name}.{value.name}", value.number) for value in enum.value)
    for message in messages:
        path = f"{scope}.{message.name}"
        yield path, True
        for field in message.field:
            label = "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional
            if field.HasField("oneof_index") and not field.proto3_optional:
                label = f"oneof {message.oneof_decl[field.oneof_index].name} "
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            yield f"{path}.{field.name}", f"{label}{kind} = {field.number}"
        yield from _messages(path, message.nested_type, message.enum_type)


def metrics() -> Facts:
    collector = internal("service.metrics").Metrics()
    collector.record_round(RoundRecord(drafter="model", num_drafted=2, num_accepted=1, link_s=0.01))
    counts = {"num_prompt_tokens": 5, "num_cached_tokens": 0, "num_output_tokens": 4}
    times = {"total_s": 1, "time_to_first_token_s": 0.4, "time_per_token_s": 0.2}
    collector.record_request(FinishedRequest(outcome="ok", **counts, **times))
    kv = {field.name: 1 for field in dataclasses.fields(KvUsage)}
    replica = {"role": "target", "id": "target", "num_sequences": 1, "num_queued": 0, "kv": kv}
    for family in text_string_to_metric_families(collector.render({"replicas": [replica], "pairs": _pairs()}).decode()):
        for sample in family.samples:
            yield sample.name, family.type
            yield from ((f"{sample.name} by {label}", True) for label in sample.labels)
            if math.isfinite(bound := float(sample.labels.get("le", "inf"))):
                yield f"{sample.name} has the bucket {bound:g}", True


def _pairs() -> list[Any]:
    controller, coordinator = DepthController(SpeculationSettings()), CoordinatorState()
    controller.set_link("draft")
    controller.observe_link(0.0, 0.01)
    models = dict.fromkeys(("target_model", "target_revision", "draft_model", "draft_revision"), "name")
    key = PairKey(**models, device="cpu", dtype="float32", kernel="native", num_threads=1)
    coordinator.report(0.0, "target", key, controller.take_report())
    return coordinator.status()["pairs"]


def http(target: str, draft: str) -> Facts:
    """Requests are described by the OpenAPI schema. Replies have none, so they are taken from a running service."""
    messages = [{"role": "user", "content": "Hello"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    extras = {"max_tokens": 12, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    extras |= {"return_token_origins": True, "speculation": {"depth": 2, "drafters": ["model"]}}
    with serving(target, draft) as served:
        yield from _routes(served.http.get("/openapi.json").json())
        yield from _generation(served, "/v1/completions", prompt="Hello", logprobs=1, **extras)
        yield from _generation(
            served, "/v1/chat/completions", messages=messages, logprobs=True, top_logprobs=1, **extras
        )
        model = served.http.get("/v1/models").json()["data"][0]["id"]
        for path in ("/", "/docs", "/health", "/metrics", "/v1/models", "/v1/models/{name}", "/v1/speculation"):
            yield from _reply(f"GET {path}", served.http.get(path.format(name=model)))
        yield "HEAD /health status", served.http.head("/health").status_code
        yield from _reply("GET an unknown model", served.http.get("/v1/models/unknown"))
        for path, body in (
            ("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
            ("/detokenize", {"tokens": [5]}),
            ("/v1/speculation", {"max_depth": 3}),
        ):
            yield from _reply(f"POST {path}", served.http.post(path, json=body))
        yield from _reply("POST a bad request", served.http.post("/v1/completions", json={"prompt": "a", "n": 0}))
    with serving_backend(target, ScriptedBackend()) as served:
        served.backend.say('<think>So.</think><tool_call>{"name": "f", "arguments": {}}</tool_call>')
        thinking = {"enable_thinking": True}
        yield from _generation(
            served, "/v1/chat/completions", messages=messages, tools=tools, chat_template_kwargs=thinking
        )
    yield from fields("GET /v1/speculation gives pairs", _pairs())
    for path, kind in (("replicas[]", RunnerInfo), ("replicas[].kv", KvUsage)):
        yield from ((f"GET /v1/speculation gives {path}.{field.name}", True) for field in dataclasses.fields(kind))


def _routes(openapi: dict[str, Any]) -> Facts:
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route, True
            if body := operation.get("requestBody"):
                yield from _schema(f"{route} body", body["content"]["application/json"]["schema"], openapi)


def _generation(served: Any, path: str, **body: Any) -> Facts:
    yield from _reply(f"POST {path}", served.http.post(path, json=body))
    yield from fields(f"POST {path} streams ", served.chunks(path, stream_options={"include_usage": True}, **body))


def _reply(route: str, response: Any) -> Facts:
    yield f"{route} status", response.status_code
    yield f"{route} type", response.headers["content-type"]
    if response.headers["content-type"] == "application/json":
        yield from fields(f"{route} gives ", response.json())


def fields(path: str, value: Any) -> Facts:
    """Where a JSON value holds what type."""
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for name, item in value.items():
            is_keyed_by_token = path.endswith("[].logprobs.top_logprobs[]")
            inner = f"{path}{'' if path.endswith(' ') else '.'}{'*' if is_keyed_by_token else name}"
            yield inner, True
            yield from fields(inner, item)
    elif value is not None:
        yield f"{path} is a {'number' if type(value) in (int, float) else type(value).__name__}", True


WITHOUT_MODELS = {"python": python, "commands": commands, "config": config, "protos": protos, "metrics": metrics}

"""The proto's messages to the validated request, and deltas to them."""

from dataclasses import asdict
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from pydantic import ValidationError

from deployments.api.errors import TooLarge
from deployments.api.events import Delta, Logprob
from deployments.api.limits import MAX_BODY_BYTES, MAX_LOGPROBS
from deployments.api.schema import ChatRequest, CompletionRequest, Request, explain
from deployments.api.strict_json import parse_json
from specdec_core.errors import InvalidRequest
from specdec_core.proto import inference_pb2 as pb


def read_request(request: pb.GenerateRequest) -> Request:
    if request.ByteSize() > MAX_BODY_BYTES:
        raise TooLarge(f"is longer than the limit of {MAX_BODY_BYTES} bytes", "request")
    if sum(map(bool, (request.prompt, request.messages, request.prompt_token_ids))) > 1:
        raise InvalidRequest("give only one of prompt, messages and prompt_token_ids", "prompt")
    body: dict[str, Any] = _fields(request) | {
        "temperature": request.temperature,
        "logit_bias": {str(token_id): bias for token_id, bias in request.logit_bias.items()},
        "speculation": _fields(request.speculation),
    }
    if "json_schema" in body:
        schema = _json_object(body.pop("json_schema"), "json_schema")
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if "chat_template_kwargs_json" in body:
        body["chat_template_kwargs"] = _json_object(body.pop("chat_template_kwargs_json"), "chat_template_kwargs_json")
    try:
        if request.messages:
            return ChatRequest.model_validate(body | _chat_fields(request))
        prompt = body.pop("prompt_token_ids", request.prompt)
        return CompletionRequest.model_validate(body | {"prompt": prompt})
    except ValidationError as error:
        raise explain(error.errors()[0]) from None


def _chat_fields(request: pb.GenerateRequest) -> dict[str, Any]:
    if not 0 <= request.logprobs <= MAX_LOGPROBS:
        raise InvalidRequest(f"should be from 0 to {MAX_LOGPROBS}", "logprobs")
    choice: Any = request.tool_choice or "auto"
    if choice not in ("auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}
    return {
        "messages": [_message(message) for message in request.messages],
        "tools": [_tool(tool, f"tools[{i}]") for i, tool in enumerate(request.tools)],
        "tool_choice": choice,
        "logprobs": request.HasField("logprobs"),
        "top_logprobs": request.logprobs,
    }


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments_json}} for c in message.tool_calls]
    return _fields(message) | {"content": message.content, "tool_calls": calls}


def _tool(tool: pb.Tool, field: str) -> dict[str, Any]:
    parameters = _json_object(tool.parameters_json, f"{field}.parameters_json") if tool.parameters_json else None
    return {"function": _fields(tool) | {"parameters": parameters}}


def _fields(message: Message) -> dict[str, Any]:
    """Those that are set."""
    return {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}


def _json_object(text: str, field: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, field), dict):
        raise InvalidRequest("should be a JSON object", field)
    return value


def write_reply(delta: Delta) -> pb.GenerateReply:
    reply = pb.GenerateReply(
        text=delta.text,
        choice_index=delta.index,
        token_ids=[token.id for token in delta.tokens],
        token_origins=[token.origin for token in delta.tokens],
        logprobs=[pb.TokenLogprobs(token=_logprob(p.token), top=map(_logprob, p.top)) for p in delta.logprobs],
        reasoning=delta.reasoning,
        tool_calls=[pb.ToolCall(id=c.id, name=c.name, arguments_json=c.arguments) for c in delta.tool_calls],
        finish_reason=delta.finish_reason,
    )
    if delta.metrics:
        ParseDict({"usage": asdict(delta.usage), "metrics": delta.metrics}, reply)
    return reply


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token_id=logprob.token_id, text=logprob.text, logprob=logprob.value)

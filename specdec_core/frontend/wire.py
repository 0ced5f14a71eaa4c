"""A request to and from its gRPC message. A field that has one name and one shape in both needs no code here."""

import json
from typing import Any

from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.conversation import MessageFields, ToolChoiceFields, ToolFields
from specdec_core.frontend.request import Request
from specdec_core.frontend.strict_json import Json, to_json
from specdec_core.proto import inference_pb2 as pb

# Starts the details of an INTERNAL or UNAVAILABLE that the service itself gives, which another call would get too.
# The status alone does not tell, since Serve reports a gateway's death as INTERNAL too.
OWN_FAILURE = "specdec: "
ERROR_CODE_KEY = "error-code"  # trailing metadata, with what is `error.code` on HTTP
MAX_INT32 = 2**31 - 1

_IN_ANSWER_FORMAT = {"response_format", "structured_outputs", "json_schema", "strict"}


def read_request(message: pb.GenerateRequest) -> Request:
    if sum(map(bool, (message.prompt, message.messages, message.prompt_token_ids))) > 1:
        raise InvalidRequest("give only one of prompt, messages and prompt_token_ids", "prompt")
    num_objects = len(message.messages) + len(message.tools) + len(message.input_extra) + len(message.resume_token_ids)
    if num_objects <= limits.MAX_OBJECTS:
        num_objects += sum(len(each.tool_calls) for each in message.messages)
    if num_objects > limits.MAX_OBJECTS:
        raise InvalidRequest(f"has more messages, calls and tools than the limit of {limits.MAX_OBJECTS}", "request")
    fields = to_json(message)
    fields["prompt"] = None if message.messages else fields.pop("prompt_token_ids", fields["prompt"])
    fields["tool_choice"] = message.tool_choice or None
    fields["resume_token_ids"] = [list(choice.ids) for choice in message.resume_token_ids]
    return Request.parse(fields)


def write_request(request: Request) -> pb.GenerateRequest:
    """The inverse of `read_request`, for a request with one prompt."""
    fields: Json = {}
    for name, value in request.model_dump(exclude_unset=True, exclude=_IN_ANSWER_FORMAT).items():
        fields |= _proto_fields(name, value)
    if answer := request.answer_format():
        fields["structured_outputs_json"] = answer.model_dump_json(by_alias=True, exclude_defaults=True)
    return pb.GenerateRequest(**fields)


def _proto_fields(name: str, value: Any) -> Json:
    match name, value:
        case "prompt", [str(text)]:
            return {name: text}
        case "prompt", [token_ids]:
            if not 0 <= min(token_ids, default=0) <= max(token_ids, default=0) <= MAX_INT32:
                raise InvalidRequest("has a token id outside the vocabulary", name)
            return {"prompt_token_ids": token_ids}
        case "messages", _:
            return {name: [_message(message) for message in value]}
        case "tools", _:
            return {name: [_tool(tool) for tool in value]}
        case "tool_choice", _:
            return _tool_choice(value)
        case "chat_template_kwargs", _:
            return {"chat_template_kwargs_json": _json_text(value)}
        case "logit_bias", _:
            return {name: {min(int(token_id), MAX_INT32): bias for token_id, bias in value.items()}}
        case "max_tokens", _:
            return {name: min(value, MAX_INT32)}
        case "seed", _ if value >= 2**63:  # a seed is read modulo 2**64
            return {name: value - 2**64}
        case "resume_token_ids", _:
            return {name: [{"ids": ids} for ids in value]}
    return {name: value}


def _message(message: MessageFields) -> Json:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = _json_text(call["function"].get("arguments", ""))
        calls.append({"id": call.get("id"), "name": call["function"]["name"], "arguments_json": arguments})
    return {**message, "tool_calls": calls}


def _tool(tool: ToolFields) -> Json:
    fields: Json = dict(tool["function"])
    if "parameters" in fields:
        fields["parameters_json"] = _json_text(fields.pop("parameters"))
    return fields


def _tool_choice(choice: ToolChoiceFields) -> Json:
    if allowed := choice.get("allowed_tools"):
        names = [tool["function"]["name"] for tool in allowed["tools"]]
        if not names:  # the proto cannot tell an empty list from none
            raise InvalidRequest('allows no tool; send "none" for that', "tool_choice")
        return {"tool_choice": allowed.get("mode"), "allowed_tools": names}
    return {"tool_choice": choice["function"]["name"] if "function" in choice else choice["type"]}


def _json_text(value: str | Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

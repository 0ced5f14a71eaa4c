"""The proto's messages to the validated request, and the service's answers to them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from pydantic import ValidationError

from deployments.api.common.errors import TooLarge
from deployments.api.common.limits import MAX_BODY_BYTES, MAX_LOGPROBS
from deployments.api.common.model import ServedModel
from deployments.api.common.strict_json import parse_json
from deployments.api.openai import job
from deployments.api.openai.request import ChatRequest, CompletionRequest, Request, explain
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.wire import set_fields
from specdec_core.proto import inference_pb2 as pb


def read_request(request: pb.GenerateRequest) -> Request:
    _check_size(request)
    if sum(map(bool, (request.prompt, request.messages, request.prompt_token_ids))) > 1:
        raise InvalidRequest("give only one of prompt, messages and prompt_token_ids", "prompt")
    body: dict[str, Any] = set_fields(request) | {
        "temperature": request.temperature,
        "logit_bias": {str(token_id): bias for token_id, bias in request.logit_bias.items()},
        "speculation": set_fields(request.speculation),
    }
    for name in ("return_rounds", "allowed_tools"):  # read elsewhere
        body.pop(name, None)
    strict = body.pop("strict", None)
    if "json_schema" in body:
        schema = _json_object(body.pop("json_schema"), "json_schema")
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    for name in ("chat_template_kwargs_json", "structured_outputs_json"):
        if name in body:
            body[name.removesuffix("_json")] = _json_object(body.pop(name), name)
    if "prediction" in body:
        body["prediction"] = {"type": "content", "content": request.prediction}
    if "resume_token_ids" in body:
        body["resume_token_ids"] = [list(choice.ids) for choice in request.resume_token_ids]
    try:
        if request.messages:
            return ChatRequest.model_validate(body | _chat_fields(request))
        prompt = body.pop("prompt_token_ids", request.prompt)
        return CompletionRequest.model_validate(body | {"prompt": prompt})
    except ValidationError as error:
        raise explain(error.errors()[0]) from None


def _check_size(request: Message) -> None:
    if request.ByteSize() > MAX_BODY_BYTES:
        raise TooLarge(f"is longer than the limit of {MAX_BODY_BYTES} bytes", "request")


def _chat_fields(request: pb.GenerateRequest) -> dict[str, Any]:
    if not 0 <= request.logprobs <= MAX_LOGPROBS:
        raise InvalidRequest(f"should be from 0 to {MAX_LOGPROBS}", "logprobs")
    return {
        "messages": [_message(message) for message in request.messages],
        "tools": [_tool(tool, f"tools[{i}]") for i, tool in enumerate(request.tools)],
        "tool_choice": _tool_choice(request.tool_choice or "auto", request.allowed_tools),
        "logprobs": request.HasField("logprobs"),
        "top_logprobs": request.logprobs,
    }


def _tool_choice(choice: str, allowed_names: Sequence[str]) -> str | dict[str, Any]:
    if choice not in ("auto", "none", "required"):
        return {"type": "function", "function": {"name": choice}}
    if choice == "none" or not allowed_names:
        return choice
    tools = [{"function": {"name": name}} for name in allowed_names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice, "tools": tools}}


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments_json}} for c in message.tool_calls]
    return set_fields(message) | {"content": message.content, "tool_calls": calls}


def _tool(tool: pb.Tool, field: str) -> dict[str, Any]:
    parameters = _json_object(tool.parameters_json, f"{field}.parameters_json") if tool.parameters_json else None
    return {"function": set_fields(tool) | {"parameters": parameters}}


def _json_object(text: str, field: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, field), dict):
        raise InvalidRequest("should be a JSON object", field)
    return value


def tokenize(request: pb.GenerateRequest, model: ServedModel) -> pb.TokenizeReply:
    validated = read_request(request)
    model.check_name(validated.model)
    if isinstance(validated, ChatRequest):
        tokens = job.tokenize(validated, model)
    elif request.prompt_token_ids:
        model.check_ids(tokens := list(request.prompt_token_ids), "prompt_token_ids")
    else:
        tokens = model.codec.encode(request.prompt, add_special_tokens=validated.add_special_tokens)
    pieces = [model.codec.tokenizer.id_to_token(token) or "" for token in tokens]
    return pb.TokenizeReply(tokens=tokens, token_strs=pieces, max_model_len=model.context_length)


def detokenize(request: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeReply:
    _check_size(request)
    model.check_name(request.model)
    model.check_ids(request.tokens, "tokens")
    return pb.DetokenizeReply(prompt=model.codec.decode(list(request.tokens)))


def write_models(model: ServedModel) -> pb.ListModelsReply:
    listed = [pb.Model(id=name, root=model.root, max_model_len=model.context_length) for name in model.names]
    return pb.ListModelsReply(models=listed)


def read_changes(request: pb.UpdateSpeculationRequest) -> dict[str, Any]:
    return dict.fromkeys(request.clear) | set_fields(request.settings)


def write_status(status: Mapping[str, Any]) -> pb.SpeculationStatus:
    text = json.dumps(status)
    return ParseDict(json.loads(text), pb.SpeculationStatus(status_json=text), ignore_unknown_fields=True)

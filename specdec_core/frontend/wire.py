"""Between the gRPC API's messages and the core: a request as a job, and a delta as a reply."""

import json
from dataclasses import asdict
from typing import Any, get_args

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from specdec_core.errors import InvalidRequest
from specdec_core.frontend.deltas import Delta, Logprob, Position
from specdec_core.frontend.job import Job, prepare_chat, prepare_completion
from specdec_core.proto import inference_pb2 as pb
from specdec_core.request import RoundRecord
from specdec_core.settings import Ahead, DrafterName
from specdec_core.text.model import TextModel
from specdec_core.text.options import Options, ReasoningEffort

_NAMES = {"ahead": get_args(Ahead), "drafters": get_args(DrafterName), "reasoning_effort": get_args(ReasoningEffort)}
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}


def read_job(request: pb.GenerateRequest, model: TextModel) -> Job:
    """For a caller in this process. The service reads a request through its own schema, which also limits sizes."""
    fields: dict[str, Any] = (
        set_fields(request) | set_fields(request.speculation) | {"logit_bias": dict(request.logit_bias)}
    )
    for name in ("prompt", "prompt_token_ids", "messages", "model", "speculation", "return_rounds"):
        fields.pop(name, None)
    for name, known in _NAMES.items():
        if name in fields and not set(fields[name] if name == "drafters" else [fields[name]]) <= set(known):
            raise InvalidRequest(f"should be one of {', '.join(known)}", name)
    for name in ("json_schema", "chat_template_kwargs_json", "structured_outputs_json"):
        if name in fields:
            fields[name.removesuffix("_json")] = _json_object(fields.pop(name), name)
    fields |= _answer_fields(fields.pop("structured_outputs", {}))
    fields["tools"] = [_tool(tool) for tool in request.tools]
    fields["resume_token_ids"] = [list(choice.ids) for choice in request.resume_token_ids]
    if request.messages:
        return prepare_chat(model, [_turn(message) for message in request.messages], Options(**fields))
    if request.tools:
        raise InvalidRequest("need messages, not a prompt", "tools")
    return prepare_completion(model, [request.prompt or list(request.prompt_token_ids)], Options(**fields))


def set_fields(message: Message) -> dict[str, Any]:
    return {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}


def _answer_fields(outputs: dict[str, Any]) -> dict[str, Any]:
    if len(outputs) > 1 or not outputs.keys() <= _STRUCTURED_OUTPUTS.keys():
        raise InvalidRequest(f"takes one of {', '.join(_STRUCTURED_OUTPUTS)}", "structured_outputs")
    if isinstance(outputs.get("json"), str):
        outputs = {"json": _json_object(outputs["json"], "structured_outputs.json")}
    return {_STRUCTURED_OUTPUTS[name]: value for name, value in outputs.items()}


def _turn(message: pb.Message) -> dict[str, Any]:
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments_json}} for c in message.tool_calls]
    return set_fields(message) | {"tool_calls": calls}


def _tool(tool: pb.Tool) -> dict[str, Any]:
    parameters = _json_object(tool.parameters_json, "tools") if tool.parameters_json else None
    return {"function": set_fields(tool) | {"name": tool.name, "parameters": parameters}}


def _json_object(text: str, field: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidRequest(f"is not JSON: {error}", field) from None
    if not isinstance(value, dict):
        raise InvalidRequest("should be a JSON object", field)
    return value


def write_reply(delta: Delta, with_rounds: bool = False) -> pb.GenerateReply:
    reply = pb.GenerateReply(
        text=delta.text,
        choice_index=delta.index,
        token_ids=[token.id for token in delta.tokens],
        token_origins=[token.origin for token in delta.tokens],
        logprobs=map(_position, delta.logprobs),
        reasoning=delta.reasoning,
        tool_calls=[pb.ToolCall(id=c.id, name=c.name, arguments_json=c.arguments) for c in delta.tool_calls],
        finish_reason=delta.finish_reason,
        stop_string=delta.stop_string,
        warnings=delta.warnings,
        rounds=map(_round, delta.rounds) if with_rounds else None,
    )
    if delta.metrics:
        ParseDict({"usage": asdict(delta.usage), "metrics": delta.metrics}, reply, ignore_unknown_fields=True)
    return reply


def _position(position: Position) -> pb.TokenLogprobs:
    top = map(_logprob, position.top)
    return pb.TokenLogprobs(token=_logprob(position.token), top=top, text_offset=position.text_offset)


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token_id=logprob.token_id, text=logprob.text, logprob=logprob.value, utf8=logprob.utf8)


def _round(record: RoundRecord) -> pb.Round:
    return pb.Round(
        drafter=record.drafter,
        num_drafted=record.num_drafted,
        num_accepted=record.num_accepted,
        draft_ms=1e3 * record.draft_s,
        link_ms=1e3 * record.link_s,
        verify_ms=1e3 * record.verify_s,
        is_probe=record.is_probe,
    )

"""Plain Python values to the messages of the gRPC API. OpenAI's shapes are taken beside the proto's own."""

import difflib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message as ProtoMessage

from specdec_core.errors import InvalidRequest
from specdec_core.proto import inference_pb2 as pb

Turn = pb.Message | pb.GenerateReply | Mapping[str, Any]  # a reply stands for the assistant's turn that it was
Prompt = str | Sequence[int] | Sequence[Turn]  # text, token ids or chat messages
Fields = dict[str, Any]
AnyMessage = TypeVar("AnyMessage", bound=ProtoMessage)

_SWITCH = {True: "on", False: "off"}
_KINDS = {
    FieldDescriptor.TYPE_BOOL: "True or False",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_INT32: "a whole number of 32 bits",
    FieldDescriptor.TYPE_INT64: "a whole number of 64 bits",
    FieldDescriptor.TYPE_STRING: "valid Unicode text",
}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type
_THOUGHT_KEYS = {"thinking": "thinking", "reasoning": "text"}


def build_request(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    """`options` are those of `specdec_core.client.Options`."""
    fields: Fields = {}
    for name, value in options.items():
        if value is not None:
            fields |= _option_fields(name, value)
    speculation = {name: fields.pop(name) for name in pb.Speculation.DESCRIPTOR.fields_by_name if name in fields}
    if speculation:
        fields["speculation"] = build_message(pb.Speculation, speculation)
    return build_message(pb.GenerateRequest, _prompt_fields(prompt) | fields)


def build_update(settings: Mapping[str, Any]) -> pb.UpdateSpeculationRequest:
    fields: Fields = {}
    for name, value in settings.items():
        fields |= {name: None} if value is None else _option_fields(name, value)
    if fields.get("drafters") == []:  # the proto cannot tell this from a field that is not set
        raise InvalidRequest("is empty; for plain decoding, set max_depth to 0", "drafters")
    cleared = [name for name, value in fields.items() if value is None]
    return pb.UpdateSpeculationRequest(settings=build_message(pb.SpeculationSettings, fields), clear=cleared)


def build_message(kind: type[AnyMessage], fields: Mapping[str, Any], path: str = "") -> AnyMessage:
    """As `kind(**fields)`, but an error names the field, after `path`, and says what it takes."""
    known = kind.DESCRIPTOR.fields_by_name
    message = kind()
    for name, value in fields.items():
        if name not in known:
            raise _unknown(name, list(known), path)
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            one = _KINDS.get(known[name].type)
            wanted = f"a list, each {one}" if known[name].is_repeated else one
            raise InvalidRequest(f"should be {wanted}" if one else str(error), path + name) from None
    return message


def join_replies(replies: Iterable[pb.GenerateReply]) -> pb.GenerateReply:
    """The replies of one choice, as one."""
    whole, texts, thoughts = pb.GenerateReply(), [], []
    for reply in replies:
        whole.MergeFrom(reply)  # appends to lists, but replaces strings
        texts.append(reply.text)
        thoughts.append(reply.reasoning)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    return whole


def _option_fields(name: str, value: Any) -> Fields:
    match name, value:
        case "depth", "auto":
            return {}
        case "ahead", bool():
            return {name: _SWITCH[value]}
        case "logprobs", bool():
            return {name: 0} if value else {}
        case "seed", int() if 2**63 <= value < 2**64:  # the service reads a seed modulo 2**64
            return {name: value - 2**64}
        case "stop" | "drafters" | "allowed_tools", str():  # protobuf would take each character for an item
            return {name: [value]}
        case "drafters", tuple():
            return {name: list(value)}
        case "logit_bias", Mapping():
            return {name: {int(key) if str(key).isdecimal() else key: bias for key, bias in value.items()}}
        case "json_schema", _:
            return {name: _json_text(value, name)}
        case "chat_template_kwargs" | "structured_outputs", _:
            return {f"{name}_json": _json_text(value, name)}
        case "response_format", _:
            return _format_fields(value)
        case "prediction", {"content": content}:
            return {name: _content_fields(content, "prediction.content", separator="")["content"]}
        case "tool_choice", {"function": {"name": tool_name}}:
            return {name: tool_name}
        case "tool_choice", {"allowed_tools": {"mode": mode, "tools": [_, *_] as tools}}:
            return {name: mode, "allowed_tools": [_tool(tool, "tool_choice").name for tool in tools]}
        case "tools", _:
            return {name: [_tool(tool, f"tools[{i}]") for i, tool in enumerate(_list(value, name))]}
    return {name: value}


def _format_fields(response_format: Any) -> Fields:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"json_schema": {"schema": schema} as holder} | ({"schema": schema} as holder):
            return {"json_schema": _json_text(schema, "response_format"), "strict": holder.get("strict")}
        case {"type": "json_object"}:
            return {"json_schema": '{"type": "object"}'}
    raise InvalidRequest('should have the type "text", "json_object" or "json_schema" with a schema', "response_format")


def _prompt_fields(prompt: Any) -> Fields:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    items = _list(prompt, "prompt", "text, a list of token ids or a list of messages")
    if items and isinstance(items[0], str):
        raise InvalidRequest("should be one prompt, not a list of them", "prompt")
    if items and isinstance(items[0], pb.Message | pb.GenerateReply | Mapping):
        return {"messages": [_turn(turn, f"messages[{i}]") for i, turn in enumerate(items)]}
    return {"prompt_token_ids": items}


def _turn(turn: Any, path: str) -> pb.Message:
    if isinstance(turn, pb.Message):
        return turn
    if isinstance(turn, pb.GenerateReply):
        reasoning = turn.reasoning or None
        return pb.Message(role="assistant", content=turn.text, reasoning=reasoning, tool_calls=turn.tool_calls)
    fields = _given(turn, path)
    if reasoning := fields.pop("reasoning_content", None):
        fields["reasoning"] = reasoning
    fields |= _content_fields(fields.get("content", fields.pop("refusal", "")), f"{path}.content")
    calls = _list(fields.get("tool_calls", ()), f"{path}.tool_calls")
    fields["tool_calls"] = [_call(call, f"{path}.tool_calls[{i}]") for i, call in enumerate(calls)]
    fields.pop("annotations", None)  # OpenAI's replies have it, and it never reaches a prompt
    return build_message(pb.Message, fields, f"{path}.")


def _content_fields(content: Any, path: str, separator: str = "\n") -> Fields:
    if isinstance(content, str):
        return {"content": content}
    texts, thoughts = [], []
    for i, part in enumerate(_list(content, path, "text or a list of parts")):
        match part:
            case {"type": str(kind)} if isinstance(text := part.get(_TEXT_KEYS.get(kind)), str):
                texts.append(text)
            case {"type": str(kind)} if isinstance(text := part.get(_THOUGHT_KEYS.get(kind)), str):
                thoughts.append(text)
            case _:
                raise InvalidRequest(
                    'should be {"type": "text", "text": ...}; the model reads only text', f"{path}[{i}]"
                )
    return {"content": separator.join(texts)} | ({"reasoning": "\n".join(thoughts)} if thoughts else {})


def _tool(tool: Any, path: str) -> pb.Tool:
    if isinstance(tool, pb.Tool):
        return tool
    return build_message(pb.Tool, _function_fields(tool, "parameters", path), f"{path}.")


def _call(call: Any, path: str) -> pb.ToolCall:
    if isinstance(call, pb.ToolCall):
        return call
    return build_message(pb.ToolCall, _function_fields(call, "arguments", path), f"{path}.")


def _function_fields(value: Any, json_key: str, path: str) -> Fields:
    """OpenAI nests the fields of a tool or a call under `function`, and has JSON where the proto has its text."""
    fields = _given(value, path)
    if fields.pop("type", "function") != "function":
        raise InvalidRequest('should be "function"', f"{path}.type")
    fields.pop("index", None)  # of a call that was streamed
    fields |= _given(fields.pop("function", {}), f"{path}.function")
    if json_key in fields:
        fields[f"{json_key}_json"] = _json_text(fields.pop(json_key), f"{path}.{json_key}")
    return fields


def _given(value: Any, path: str) -> Fields:
    if not isinstance(value, Mapping):
        raise InvalidRequest("should be a dict", path)
    return {name: item for name, item in value.items() if item is not None}


def _list(value: Any, path: str, wanted: str = "a list") -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidRequest(f"should be {wanted}", path)
    return list(value)


def _json_text(value: Any, path: str) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot be written as JSON: {error}", path) from None


def _unknown(name: str, known: Collection[str], path: str) -> InvalidRequest:
    meant = difflib.get_close_matches(str(name), known, n=1)
    return InvalidRequest("is not a field" + (f"; did you mean {meant[0]!r}?" if meant else ""), f"{path}{name}")

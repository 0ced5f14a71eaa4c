"""A request of OpenAI's Responses API. No response is stored, so each request holds the whole history."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PrivateAttr

from deployments.api.common.translation import DialectRequest, Translation, malformed, with_paths
from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.fields import Fields, drop_nulls
from specdec_core.frontend.strict_json import Json

LOGPROBS = "message.output_text.logprobs"  # as `include` names them
NOTHING_STORED = "needs stored responses, and this service stores none; send the whole history as input"

# A custom tool takes free text. The model knows only functions, so it sees one with this parameter.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_COMMANDS = ("configuration_update", "compaction_trigger")  # items that ask for something, and so cannot be left out
_ROLES = ("user", "assistant", "system", "developer")
_ITEM_NEEDS = {
    "message": f"a content, and one of the roles {', '.join(_ROLES)}",
    "reasoning": "a content or a summary",
    "function_call": "a call_id, a name and its arguments as text",
    "function_call_output": "a call_id and an output",
    "custom_tool_call": "a call_id, a name and an input",
    "custom_tool_call_output": "a call_id and an output",
    "additional_tools": "a list of tools",
}
_PART_NEEDS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), "a text")
_TOOL_NEEDS = {"function": "a name", "custom": "a name", "namespace": "a name and tools, and no namespace around it"}


@dataclass(frozen=True, slots=True)
class OfferedTool:
    name: str
    namespace: str | None
    is_custom: bool


class Reasoning(Fields):
    effort: str | None = None


class CacheOptions(Fields):
    prewarm: bool | None = None


class TextOptions(Fields):
    format: Json | None = None
    verbosity: str = "medium"


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(DialectRequest):
    """Also takes the fields of a chat request, such as `temperature`, `seed` and `speculation`."""

    FIELD_NAMES: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }
    IGNORED: ClassVar[frozenset[str]] = frozenset((*_STATEFUL, "store", "stream_options", "max_tool_calls"))

    input: Annotated[
        list[Json],
        Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Json]),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = Field([], fail_fast=True)
    metadata: Json = Field({})
    prompt_cache_options: CacheOptions = CacheOptions()

    _offered: dict[str, OfferedTool] = PrivateAttr(default_factory=dict)

    @property
    def offered(self) -> Mapping[str, OfferedTool]:
        """After `translate`, the tools by the names that the model knows them by."""
        return self._offered

    def _gather(self, translation: Translation) -> Json:
        others = self.model_extra or {}
        for name in _STATEFUL:
            if others.get(name):
                raise InvalidRequest(NOTHING_STORED, name)
        self._add_tools(self.tools, "tools", translation)
        if self.instructions:
            translation.add_text("system", [self.instructions])
        for item, path in with_paths(self.input, "input"):
            translation.is_newest = item is self.input[-1]
            self._add_item({"type": "message"} | drop_nulls(item), path, translation)
        if self.text.verbosity != "medium":
            translation.warnings.append("text.verbosity: not applied; ask for a length in the instructions")
        return {
            "max_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "prewarm": self.prompt_cache_options.prewarm,
            "tool_choice": _tool_choice(self.tool_choice, "tool_choice"),
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format,
            "logprobs": LOGPROBS in self.include or bool(others.get("top_logprobs")),
        }

    def _add_item(self, item: Json, path: str, translation: Translation) -> None:
        match item:
            case {"type": "message", "role": role, "content": content} if role in _ROLES:
                translation.add_text(role, _texts(content, f"{path}.content", translation))
            case {"type": "reasoning"}:
                name = "content" if item.get("content") else "summary"
                translation.add_reasoning("\n\n".join(_texts(item.get(name, []), f"{path}.{name}", translation)))
            case {"type": "function_call", "call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
                translation.add_call(call_id, _full_name(item), arguments)
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(), "input": str(text)}:
                translation.add_call(call_id, _full_name(item), json.dumps({"input": text}, ensure_ascii=False))
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": str(call_id),
                "output": output,
            }:
                translation.add_result(call_id, _texts(output, f"{path}.output", translation, is_result=True))
            case {"type": "additional_tools", "tools": tools}:
                self._add_tools(tools, f"{path}.tools", translation)
            case {"type": "item_reference"}:
                raise InvalidRequest(NOTHING_STORED, path)
            case {"type": str(kind)} if kind not in _ITEM_NEEDS and kind not in _COMMANDS:  # such as a hosted call
                note = translation.unreadable(kind, path, is_result=kind.endswith("_output"))
                translation.add_text("user", [note])
            case _:
                raise malformed(item, path, _ITEM_NEEDS)

    def _add_tools(self, tools: Any, path: str, translation: Translation, namespace: Json | None = None) -> None:
        preface = namespace and namespace.get("description")
        for tool, tool_path in with_paths(tools, path):
            match tool:
                case {"type": "function" | "custom" as kind, "name": str(name)}:
                    offered = OfferedTool(name, namespace["name"] if namespace else None, kind == "custom")
                    full_name = _full_name({"name": name, "namespace": offered.namespace})
                    self._offered[full_name] = offered
                    parameters = _CUSTOM_PARAMETERS if offered.is_custom else tool.get("parameters")
                    translation.add_tool(full_name, _description(tool, preface), parameters, tool.get("strict"))
                    if isinstance(tool.get("format"), dict) and "definition" in tool["format"]:
                        translation.warnings.append(f"{tool_path}.format: shown to the model, and not enforced")
                    preface = None  # once is enough
                case {"type": "namespace", "name": str(), "tools": members} if namespace is None:
                    self._add_tools(members, f"{tool_path}.tools", translation, tool)
                case {"type": str(kind)} if kind not in _TOOL_NEEDS:
                    translation.skip_tool(kind, tool_path)
                case _:
                    raise malformed(tool, tool_path, _TOOL_NEEDS)


def _full_name(named: Mapping[str, Any]) -> str:
    return f"{named['namespace']}.{named['name']}" if named.get("namespace") else named["name"]


def _description(tool: Json, preface: Any) -> str | None:
    paragraphs = [preface, tool.get("description")]
    match tool.get("format"):
        case {"syntax": syntax, "definition": definition}:
            paragraphs.append(f"The input must match this {syntax} grammar:\n{definition}")
    return "\n\n".join(str(paragraph) for paragraph in paragraphs if paragraph) or None


def _texts(content: Any, path: str, translation: Translation, *, is_result: bool = False) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for part, part_path in with_paths(content, path):
        match part:
            case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind not in _PART_NEEDS:
                texts.append(translation.unreadable(kind, part_path, is_result=is_result))
            case _:
                raise malformed(part, part_path, _PART_NEEDS)
    return texts


def _tool_choice(choice: Any, path: str) -> Any:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function" | "custom", "name": str()}:
            return {"function": {"name": _full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": tools}:
            allowed = [_tool_choice(tool, tool_path) for tool, tool_path in with_paths(tools, f"{path}.tools")]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
    raise InvalidRequest('should be "auto", "none" or "required", or name a function or a custom tool', path)

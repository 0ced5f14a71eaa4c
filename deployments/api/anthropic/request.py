"""A request of Anthropic's Messages API."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from deployments.api.common.translation import DialectRequest, Translation, malformed, with_paths
from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.fields import Fields
from specdec_core.frontend.strict_json import Json

# Coding agents start the system prompt with this line. It changes with every request, so no prefix would be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header[^\n]*\n*")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_TEXT_NEEDS = {
    "text": "a text",
    "document": "a source",
    "search_result": "a title, a source and a content",
    "tool_reference": "a tool_name",
}
_TURN_NEEDS = {  # by type: whose block it is, and what it should have
    "thinking": "a thinking, in an assistant's message",
    "redacted_thinking": "to be in an assistant's message",
    "tool_use": "an id, a name and an object as its input, in an assistant's message",
    "tool_result": "a tool_use_id, in a user's message",
}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[
    list[Json], Field(fail_fast=True), BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json])
]


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str = "medium"
    format: OutputFormat | None = None


class MessagesRequest(DialectRequest):
    """Also takes the fields of a chat request, such as `max_tokens`, `temperature`, `seed` and `speculation`."""

    FIELD_NAMES: ClassVar[Mapping[str, str]] = {
        "messages": "messages",  # the translation has other indices
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }
    IGNORED: ClassVar[frozenset[str]] = frozenset(
        ("cache_control", "diagnostics", "inference_geo", "speed", "fallbacks", "context_management")
    )
    # Callers that do not ask for thinking take the first block for text.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"reasoning_effort": "none"}

    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field([])
    tools: list[Json] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    mcp_servers: list[Json] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The earlier name of `output_config.format`.")

    def _gather(self, translation: Translation) -> Json:
        system = [_BILLING_LINE.sub("", text) for text in _texts(self.system, "system", translation)]
        if any(system):
            translation.add_text("system", system)
        for turn, path in with_paths(self.messages, "messages"):
            translation.is_newest = turn is self.messages[-1]
            _add_turn(turn, f"{path}.content", translation)
        for tool, path in with_paths(self.tools, "tools"):
            _add_tool(tool, path, translation)
        for _, path in with_paths(self.mcp_servers, "mcp_servers"):
            translation.skip_tool("mcp", path)
        others = self.model_extra or {}
        if others.get("context_management"):
            translation.warnings.append("context_management: not applied, so the model read the whole history")
        last = translation.messages[-1]
        is_prefill = last["role"] == "assistant" and not last["tool_calls"]
        if is_prefill and not (last["content"] or last["thoughts"]):
            translation.messages.pop()
            is_prefill = False
        return {
            "continue_final_message": is_prefill or None,
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": False if self.tool_choice.disable_parallel_tool_use else None,
            "prewarm": True if others.get("max_tokens") == 0 else None,
            "stop": self.stop_sequences,
            "reasoning_effort": self._reasoning_effort(),
            "response_format": self._response_format(),
        }

    def _tool_choice(self) -> str | Json:
        if self.tool_choice.type != "tool":
            return _CHOICES[self.tool_choice.type]
        if not self.tool_choice.name:
            raise InvalidRequest("has the type 'tool', and so needs a name", "tool_choice")
        return {"function": {"name": self.tool_choice.name}}

    def _reasoning_effort(self) -> str | None:
        if self.thinking is None:
            return None
        return "none" if self.thinking.type == "disabled" else self.output_config.effort

    def _response_format(self) -> Json | None:
        wanted = self.output_config.format or self.output_format
        return {"schema": wanted.schema_} if wanted else None


def _add_turn(turn: InputMessage, path: str, translation: Translation) -> None:
    texts, has_results = [], False
    for block, block_path in with_paths(turn.content, path):
        match turn.role, block:
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                translation.add_reasoning(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # only the service that wrote it can read it
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                translation.add_call(call_id, name, json.dumps(arguments, ensure_ascii=False))
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = _texts(block.get("content") or [], f"{block_path}.content", translation, is_result=True)
                translation.add_result(call_id, ["The call failed.", *result] if block.get("is_error") else result)
                has_results = True
            case _:
                texts.append(_text(block, block_path, translation, is_result=False))
    if texts or not has_results:
        translation.add_text(turn.role, texts)


def _texts(content: Any, path: str, translation: Translation, *, is_result: bool = False) -> list[str]:
    blocks = with_paths(_as_blocks(content), path)
    return [_text(block, block_path, translation, is_result=is_result) for block, block_path in blocks]


def _text(block: Any, path: str, translation: Translation, *, is_result: bool) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"You can call the tool {name}."
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            heads, path = [block.get("title"), block.get("context")], f"{path}.source"
        case {"type": "search_result", "title": title, "source": source, "content": content}:
            heads, path = [title, source], f"{path}.content"
        case {"type": "image" as kind} | {"type": "document" as kind, "source": dict()}:
            return translation.unreadable(kind, path, is_result=is_result)
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": str(kind)} if kind not in _TEXT_NEEDS | _TURN_NEEDS:  # such as a hosted tool's call or result
            return translation.unreadable(kind, path, is_result=is_result)
        case _:
            raise malformed(block, path, _TEXT_NEEDS | _TURN_NEEDS)
    return "\n".join([*(str(head) for head in heads if head), *_texts(content, path, translation, is_result=is_result)])


def _add_tool(tool: Json, path: str, translation: Translation) -> None:
    match tool:
        case {"type": str(kind)} if kind != "custom" and "input_schema" not in tool:
            translation.skip_tool(kind, path)
        case {"name": str(name), "input_schema": dict(parameters)}:
            description = tool.get("description")
            if examples := tool.get("input_examples"):
                description = f"{description or ''}\nExamples: {json.dumps(examples, ensure_ascii=False)}".lstrip()
            translation.add_tool(name, description, parameters, tool.get("strict"))
        case _:
            raise InvalidRequest("needs a name, and an object as its input_schema", path)

"""Which of a request's tools the reply may call, and whether it must."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from specdec_core.errors import InvalidRequest
from specdec_core.text.grammar import Tool


class ToolOptions(Protocol):
    """The fields of a request that offer tools, as plain values in OpenAI's shape."""

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]: ...
    @property
    def tool_choice(self) -> str | Mapping[str, Any]: ...
    @property
    def parallel_tool_calls(self) -> bool: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolRules:
    """What `tools`, `tool_choice` and `parallel_tool_calls` demand together."""

    allowed: Sequence[Tool]
    must_call: bool
    allows_many: bool
    needs_grammar: bool  # otherwise the model is free, and a call that it gets wrong stays text


def read_tool_rules(options: ToolOptions) -> ToolRules:
    tools = {tool.name: tool for tool in (_tool(each["function"]) for each in options.tools)}
    if len(tools) < len(options.tools):
        raise InvalidRequest("two of them have the same name", "tools")
    mode, names = _read_choice(options.tool_choice)
    if not tools.keys() >= set(names or ()):
        raise InvalidRequest("asks for a tool that is not in tools", "tool_choice")
    allowed = [] if mode == "none" else [tool for tool in tools.values() if names is None or tool.name in names]
    must_call = mode in ("required", "function")
    if must_call and not allowed:
        raise InvalidRequest("asks for a tool that is not in tools", "tool_choice")
    allows_many = options.parallel_tool_calls and mode != "function"
    is_limited = must_call or not allows_many or len(allowed) < len(tools) or any(tool.is_strict for tool in allowed)
    return ToolRules(
        allowed=allowed, must_call=must_call, allows_many=allows_many, needs_grammar=bool(allowed) and is_limited
    )


def _tool(function: Mapping[str, Any]) -> Tool:
    parameters = function.get("parameters") or {"additionalProperties": False}
    return Tool(function["name"], parameters, bool(function.get("strict")))


def _read_choice(choice: str | Mapping[str, Any]) -> tuple[str, list[str] | None]:
    """The mode, and the names that it is limited to."""
    if isinstance(choice, str):
        return (choice, None) if choice in ("auto", "none", "required") else ("function", [choice])
    if allowed := choice.get("allowed_tools"):
        return allowed.get("mode", "auto"), [tool["function"]["name"] for tool in allowed["tools"]]
    return choice["type"], [choice["function"]["name"]] if choice.get("function") else None

"""Which of a request's tools the reply may call, and whether it must."""

from collections.abc import Sequence
from dataclasses import dataclass

from specdec_core.errors import InvalidRequest
from specdec_core.frontend.conversation import Function, ToolChoiceFields
from specdec_core.frontend.request import Request
from specdec_core.text.grammar import Tool


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolRules:
    """What `tools`, `tool_choice` and `parallel_tool_calls` demand together."""

    allowed: Sequence[Tool]
    must_call: bool
    allows_many: bool
    needs_grammar: bool  # otherwise the model is free, and a call that it gets wrong stays text


def read_tool_rules(request: Request) -> ToolRules:
    tools = {each["function"]["name"]: _tool(each["function"]) for each in request.tools}
    if len(tools) < len(request.tools):
        raise InvalidRequest("two of them have the same name", "tools")
    mode, names = _read_choice(request.tool_choice, list(tools))
    allowed = [tool for name, tool in tools.items() if name in names]
    must_call = mode in ("required", "function")
    if any(name not in tools for name in names) or (must_call and not allowed):
        raise InvalidRequest("asks for a tool that is not in tools", "tool_choice")
    allows_many = request.parallel_tool_calls and mode != "function"
    is_limited = must_call or not allows_many or len(allowed) < len(tools) or any(tool.is_strict for tool in allowed)
    return ToolRules(
        allowed=allowed, must_call=must_call, allows_many=allows_many, needs_grammar=bool(allowed) and is_limited
    )


def _tool(function: Function) -> Tool:
    parameters = function.get("parameters") or {"additionalProperties": False}
    return Tool(function["name"], parameters, bool(function.get("strict")))


def _read_choice(choice: ToolChoiceFields, offered: list[str]) -> tuple[str, list[str]]:
    """The mode, and the names of the tools that may be called."""
    if allowed := choice.get("allowed_tools"):
        return allowed.get("mode", "auto"), [tool["function"]["name"] for tool in allowed["tools"]]
    if "function" in choice:
        return "function", [choice["function"]["name"]]
    return choice["type"], [] if choice["type"] == "none" else offered

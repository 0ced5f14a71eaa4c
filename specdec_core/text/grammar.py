"""JSON schemas and tools to an llguidance grammar for the whole reply."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from specdec_core.errors import InvalidRequest
from specdec_core.text.tags import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN

Schema = Mapping[str, Any]

# With white space unbounded, a model that wants to say something else writes it until its tokens run out.
JSON_STYLE = {"whitespace_pattern": r"[ \t\r\n]{1,20}"}
MAX_ERROR_CHARS = 300  # llguidance may quote the whole schema


def build_grammar(
    *,
    answer: Schema | Literal["text"] | None,
    tools: Mapping[str, Schema],
    tag_ids: Mapping[str, int],
    allows_many_calls: bool = True,
    starts_in_reasoning: bool = False,
    may_open_reasoning: bool = False,
) -> str:
    """Allow an answer, or calls of `tools` (by name, the schema of the arguments).

    The answer matches a schema, or is any text, which calls may then follow. With None there must be a call.
    `tag_ids` has the tags that are tokens of their own, which llguidance does not match as text.
    """

    def tag(text: str) -> str:
        return f"<[{tag_ids[text]}]>" if text in tag_ids else json.dumps(text)

    def up_to(name: str, text: str) -> dict[str, str]:
        # Any text stops at a tag that is a token. At one that is text, only a lazy match does.
        return {name if text in tag_ids else f"{name}[lazy]": f"/(?s:.*)/ {tag(text)}"}

    rules, bodies = {}, []
    if answer == "text":
        bodies.append("/(?s:.*)/")
    elif answer is not None:
        rules["answer"] = _json_rule(answer, "response_format")
        bodies.append("answer")
    if tools:
        for i, (name, parameters) in enumerate(tools.items()):
            rules[f"tool_{i}"] = json.dumps(f'{{"name": "{name}", "arguments": ') + f' arguments_{i} "}}"'
            rules[f"arguments_{i}"] = _json_rule({**parameters, "type": "object"}, f"tools.{name}.parameters")
        any_tool = " | ".join(f"tool_{i}" for i in range(len(tools)))
        rules["call"] = rf'"\n"? ({any_tool}) "\n"? {tag(CALL_CLOSE)}'
        rules.update(up_to("opening", CALL_OPEN) if answer == "text" else {"opening": tag(CALL_OPEN)})
        bodies.append(rf'opening call ("\n" {tag(CALL_OPEN)} call)*' if allows_many_calls else "opening call")

    reasoning = ""
    if starts_in_reasoning or may_open_reasoning:
        rules.update(up_to("thought", THINK_CLOSE))
        rules["reasoning"] = r'thought "\n"? "\n"?'
        reasoning = "reasoning " if starts_in_reasoning else f"({tag(THINK_OPEN)} reasoning)? "
    rules["start"] = f"{reasoning}({' | '.join(bodies)})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _json_rule(schema: Schema, field: str) -> str:
    """Each schema is checked alone, so that the error can say which is wrong."""
    from llguidance import LLMatcher

    rule = "%json " + json.dumps({**schema, "x-guidance": JSON_STYLE})
    if error := LLMatcher.validate_grammar(f"start: {rule}"):
        reason = error.splitlines()[0].rpartition("failed to compile JSON schema: ")[2][:MAX_ERROR_CHARS]
        raise InvalidRequest(f"this JSON schema cannot be enforced: {reason}", field)
    return rule

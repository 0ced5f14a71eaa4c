"""Whatever is wrong in a dialect's request, the answer is a refusal and never a failure."""

import copy

import pytest
from pydantic import ValidationError

from deployments.api.anthropic.request import MessagesRequest
from deployments.api.responses.request import ResponsesRequest
from specdec_core.errors import InvalidRequest

TEXT = {"type": "text", "text": "a"}
CUSTOM = {"type": "custom", "name": "g", "format": {"syntax": "regex", "definition": "a"}}
DOCUMENT = {"type": "document", "title": "a", "source": {"type": "content", "content": [TEXT]}}
RESPONSES = {
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "a"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
        {
            "type": "additional_tools",
            "tools": [CUSTOM],
        },
    ],
    "tools": [{"type": "namespace", "name": "n", "description": "a", "tools": [{"type": "function", "name": "f"}]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "g"}]},
    "text": {"format": {"type": "json_schema", "schema": {}}},
    "reasoning": {"effort": "low"},
    "top_logprobs": 1,
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {
            "role": "user",
            "content": [DOCUMENT],
        },
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}]},
    ],
    "tools": [{"name": "f", "description": "a", "input_schema": {}, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
}


def spoilt(value):
    """Copies in which one part, at any depth, has been replaced."""
    yield from (None, 5, "", "x", [], [5], {}, {"type": []})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in spoilt(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


@pytest.mark.parametrize(("dialect", "body"), [(ResponsesRequest, RESPONSES), (MessagesRequest, MESSAGES)])
def test_any_wrong_part_is_refused_or_harmless(dialect, body):
    assert len(dialect.model_validate(body).translate({}).messages) >= 3
    num_refused = 0
    for each in spoilt(body):
        try:
            dialect.model_validate(each).translate({})
        except (InvalidRequest, ValidationError):
            num_refused += 1
    assert num_refused > 300

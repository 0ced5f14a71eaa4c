"""Messages to a prompt, through the model's own chat template."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec_core.errors import InvalidRequest
from specdec_core.text.tags import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN

Message = dict[str, Any]  # as transformers takes it: content is a string, and a call's arguments are an object

TOOL_INSTRUCTIONS = f"""You can call these functions, each described in JSON:
<tools>
%s
</tools>

To call one, write its name and its arguments as JSON between these tags:
{CALL_OPEN}
{{"name": "the_function", "arguments": {{"the_parameter": "its value"}}}}
{CALL_CLOSE}"""


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    text: str
    continues: bool  # the reply goes on from the last message, and is not a turn of its own
    starts_in_reasoning: bool  # the template has opened the reasoning for the model
    may_open_reasoning: bool  # or leaves that to it


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is a transformers tokenizer."""
        self._tokenizer = tokenizer
        # These would steer transformers rather than the template, and one of them replaces the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}
        self._knows_reasoning = THINK_CLOSE in str(tokenizer.chat_template)
        self._knows_tools = self._shows_tools_and_calls()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template; send a prompt instead", "messages")
        if reserved := self._reserved.intersection(variables or ()):
            raise InvalidRequest(f"{min(reserved)!r} is not a variable of the template", "chat_template_kwargs")
        if not self._knows_tools:
            messages, tools = _spell_out_tools(messages, tools), ()
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **(variables or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way on what it is given
            raise InvalidRequest(f"the model's chat template refuses them: {error}", "messages") from None
        end = text.rstrip()
        may_open = self._knows_reasoning and not end.endswith((THINK_OPEN, THINK_CLOSE))
        return ChatPrompt(text, continue_final_message, end.endswith(THINK_OPEN), may_open)

    def _shows_tools_and_calls(self) -> bool:
        """Whether the template writes tools, and calls in the form that `ReplyParser` reads."""
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": "offered_probe", "description": "", "parameters": parameters}}
        call = {"type": "function", "id": "call00001", "function": {"name": "called_probe", "arguments": {}}}
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            text = self._tokenizer.apply_chat_template(messages, tools=[tool], tokenize=False)
        except Exception:
            return False
        return "offered_probe" in text and '"called_probe"' in text and CALL_OPEN in text


def _spell_out_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Rewrite tools, calls and their results as plain turns."""
    turns: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            turns.append(_spell_out_calls(message))
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if previous.get("role") == "tool":  # one turn for all, since some templates insist that roles alternate
            turns[-1]["content"] += f"\n{result}"
        else:
            turns.append({"role": "user", "content": result})
    if tools:
        instructions = TOOL_INSTRUCTIONS % "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
    return turns


def _spell_out_calls(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    lines = [message["content"], *(f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, lines))}

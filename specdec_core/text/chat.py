"""Turns to a prompt, through the model's own chat template."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from specdec_core.errors import InvalidRequest
from specdec_core.text.history import Abilities, Turn, fit
from specdec_core.text.probes import find_abilities
from specdec_core.text.tools.formats import REASONING_FORMATS, THINK, CallFormat, ReasoningFormat

Tools = Sequence[Mapping[str, Any]]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS = get_args(ReasoningEffort)  # from least to most
_EXCHANGE = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatPrompt:
    text: str
    prefill: str = ""  # the end of `text`, where that is the caller's own start of the reply
    call_format: CallFormat
    reasoning_format: ReasoningFormat | None = None  # None: the reply is not expected to reason
    is_reasoning_open: bool = False  # by the template, before any prefill

    @property
    def begun(self) -> str:
        """As much of the reply as the prompt holds."""
        return (
            self.reasoning_format.opening if self.reasoning_format and self.is_reasoning_open else ""
        ) + self.prefill


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is a transformers tokenizer."""
        self._tokenizer = tokenizer
        # These would steer transformers rather than the template, and one of them replaces the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}
        self._source = str(tokenizer.chat_template)
        self._reasoning = next((each for each in REASONING_FORMATS if each.closing in self._source), None)
        self._abilities = functools.cache(self._find_abilities)
        self.sample = self._try(_EXCHANGE)  # it holds the tokens that mark turns

    def render(
        self,
        turns: Sequence[Turn],
        tools: Tools = (),
        *,
        reasoning_effort: ReasoningEffort | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        chat_template_kwargs = chat_template_kwargs or {}
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template; send a prompt instead", "messages")
        if reserved := self._reserved.intersection(chat_template_kwargs):
            raise InvalidRequest(f"{min(reserved)!r} is not a variable of the template", "chat_template_kwargs")
        variables = self._effort_variables(reasoning_effort) | dict(chat_template_kwargs)
        last = turns[-1]
        if continue_final_message:
            if last["role"] == "assistant" and len(turns) > 1 and (thinking := self._begun_reasoning(last)):
                return _continuing(
                    self._render(turns[:-1], tools, variables, add_generation_prompt=True), last, thinking
                )
            prompt = self._render(turns, tools, variables, continue_final_message=True)
            contents = (last["content"], last["content"].rstrip(), last["content"].strip())  # templates often trim it
            if prefill := next((each for each in contents if prompt.text.endswith(each)), ""):
                return ChatPrompt(text=prompt.text, prefill=prefill, call_format=prompt.call_format)
            return prompt
        prompt = self._render(turns, tools, variables, add_generation_prompt=add_generation_prompt)
        if variables.get("enable_thinking") is False and prompt.reasoning_format and prompt.is_reasoning_open:
            # The template has no switch, but reasoning that ends at once does the same.
            return ChatPrompt(text=prompt.text + prompt.reasoning_format.end, call_format=prompt.call_format)
        return prompt

    def _render(self, turns: Sequence[Turn], tools: Tools, variables: dict[str, Any], **ending: bool) -> ChatPrompt:
        """What the template refuses is put more plainly: first in strict order, and then with no tools of its own."""
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        can = self._abilities(bool(tools), has_calls, variables.get("enable_thinking") is False)
        without_tools = self._abilities(False, False, False)
        plainest = Abilities(system=without_tools.system, reasoning_format=can.reasoning_format)
        errors = []
        for abilities in dict.fromkeys([can, replace(can, any_order=False), plainest]):
            try:
                text = self._apply(
                    fit(turns, tools, abilities), tools if abilities.tools else (), **ending, **variables
                )
            except Exception as error:  # a template is a program, and can fail in any way on what it is given
                errors.append(error)
                continue
            thinking, end = self._reasoning or THINK, text.rstrip()
            is_open = end.endswith(thinking.opening) and any(ending.values())
            may_reason = is_open or (self._reasoning and not end.endswith(thinking.closing))
            return ChatPrompt(
                text=text,
                call_format=abilities.call_format,
                reasoning_format=thinking if may_reason else None,
                is_reasoning_open=is_open,
            )
        raise InvalidRequest(f"the model's chat template refuses them: {errors[0]}", "messages")

    def _begun_reasoning(self, turn: Turn) -> ReasoningFormat | None:
        """Templates would drop the reasoning of a turn to continue, or close it."""
        tagged = (each for each in REASONING_FORMATS if turn["content"].lstrip().startswith(each.opening))
        return next(tagged, (self._reasoning or THINK) if "reasoning_content" in turn else None)

    def _effort_variables(self, effort: ReasoningEffort | None) -> dict[str, Any]:
        """Most templates only switch reasoning on or off. One with levels gets the nearest that it takes."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": effort != "none"}
        if "reasoning_effort" in self._source:
            levels = EFFORTS if effort == "none" else EFFORTS[1:]
            for level in sorted(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort))):
                if self._try(_EXCHANGE, **variables, reasoning_effort=level):
                    return variables | {"reasoning_effort": level}
        return variables

    def _find_abilities(self, offers_tools: bool, has_calls: bool, is_thinking_off: bool) -> Abilities:
        render = functools.partial(self._try, enable_thinking=False) if is_thinking_off else self._try
        return find_abilities(render, self._reasoning, offers_tools=offers_tools, has_calls=has_calls)

    def _try(self, turns: Sequence[Turn], tools: Tools = (), **variables: Any) -> str:
        try:
            return self._apply(turns, tools, add_generation_prompt=True, **variables)
        except Exception:
            return ""

    def _apply(self, turns: Sequence[Turn], tools: Tools, **variables: Any) -> str:
        return self._tokenizer.apply_chat_template(list(turns), tools=list(tools) or None, tokenize=False, **variables)


def _continuing(prompt: ChatPrompt, turn: Turn, thinking: ReasoningFormat) -> ChatPrompt:
    """The prompt for a new reply, and then the reply so far, with its own tags in place of the template's."""
    prefill = turn["content"].lstrip()
    if not prefill.startswith(thinking.opening):
        prefill = thinking.start(turn["reasoning_content"]) + (thinking.end + prefill if prefill else "")
    before, tag, after = prompt.text.rpartition(thinking.opening)
    text = before if tag and after.strip() in ("", thinking.closing) else prompt.text
    return ChatPrompt(text=text + prefill, prefill=prefill, call_format=prompt.call_format, reasoning_format=thinking)

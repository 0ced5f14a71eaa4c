"""A model's chat template: the prompt for some turns, and what to expect of the reply."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, get_args

from specdec_core.errors import InvalidRequest
from specdec_core.text.chat.history import TemplateSupport, adapt, place_text_before_calls
from specdec_core.text.chat.messages import ChatTurn, ReasoningEffort
from specdec_core.text.chat.probes import probe_template
from specdec_core.text.cpu_limit import TooCostly, cpu_limit
from specdec_core.text.tools import harmony
from specdec_core.text.tools.formats import REASONING_FORMATS, THINK, CallFormat, ReasoningFormat

if TYPE_CHECKING:
    from specdec_core.models.tokenizer import ModelTokenizer

Tools = Sequence[Mapping[str, Any]]

EFFORTS = get_args(ReasoningEffort)  # from least to most
MAX_RENDER_SECONDS = 5.0  # of processor time
UNKNOWN_FORMAT = (
    "the model's chat template writes tool calls in a format that specdec cannot parse. The model is asked to use "
    "Hermes' format instead, and a call in its own stays text"
)
# These are set from other fields of the request, or are arguments of transformers' and not variables.
_RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
)
_EXCHANGE = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatPrompt:
    text: str
    reply_prefix: str = ""  # the end of `text`, where that is the caller's own start of the reply
    call_format: CallFormat
    reasoning_format: ReasoningFormat | None = None  # None: the reply is not expected to reason
    is_reasoning_open: bool = False  # by the template, before `reply_prefix`
    warnings: tuple[str, ...] = ()

    @property
    def reply_start(self) -> str:
        """As much of the reply as the prompt holds."""
        if self.reasoning_format is harmony.REASONING:
            return harmony.START + self.reply_prefix
        if self.reasoning_format and self.is_reasoning_open:
            return self.reasoning_format.opening + self.reply_prefix
        return self.reply_prefix


class ChatTemplate:
    """Renders turns as a prompt. Nothing is compiled or probed until it is needed."""

    def __init__(self, tokenizer: "ModelTokenizer") -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        self._reserved = _RESERVED
        if tokenizer.own_code:  # its other parameters steer transformers, and not the template
            self._reserved |= {"self", *inspect.signature(tokenizer.own_code.apply_chat_template).parameters}
        self._reasoning = next((each for each in REASONING_FORMATS if each.closing in self.source), None)
        if harmony.is_in(self.source):
            self._reasoning = harmony.REASONING
        self._support = functools.cache(self._probe)

    def sample(self) -> str:
        """A short conversation, which holds the tokens that mark turns."""
        return self._try(_EXCHANGE)

    def notes(self) -> tuple[str, ...]:
        """What an operator should know about the template."""
        return (UNKNOWN_FORMAT,) if self._support(True, False, False).has_unknown_call_format else ()

    def render(
        self,
        turns: Sequence[ChatTurn],
        tools: Tools = (),
        *,
        reasoning_effort: ReasoningEffort | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        if not self.source:
            advice = "send a prompt instead, or start the service with --chat-template"
            raise InvalidRequest(f"this model has no chat template; {advice}", "messages")
        if reserved := self._reserved.intersection(chat_template_kwargs or ()):
            raise InvalidRequest(f"{min(reserved)!r} is not a variable of the template", "chat_template_kwargs")
        variables = self._effort_variables(reasoning_effort) | dict(chat_template_kwargs or {})
        with cpu_limit(MAX_RENDER_SECONDS, "rendering them with the model's chat template", "messages"):
            if continue_final_message:
                return self._continue(turns, tools, variables)
            prompt = self._render(turns, tools, variables, add_generation_prompt=add_generation_prompt)
        if variables.get("enable_thinking") is not False or not (reasoning := prompt.reasoning_format):
            return prompt
        # If the template has no switch for reasoning, reasoning that ends at once does the same.
        if prompt.is_reasoning_open:
            return replace(prompt, text=prompt.text + reasoning.end, reasoning_format=None, is_reasoning_open=False)
        if reasoning is harmony.REASONING:
            return replace(prompt, text=prompt.text + reasoning.opening + reasoning.closing)
        return prompt

    def _continue(self, turns: Sequence[ChatTurn], tools: Tools, variables: dict[str, Any]) -> ChatPrompt:
        last = turns[-1]
        if last["role"] == "assistant" and len(turns) > 1 and (reasoning := self._reasoning_format_of(last)):
            # Templates would drop this reasoning or close it, so the turn is written after a new reply's prompt.
            return _with_reply_start(
                self._render(turns[:-1], tools, variables, add_generation_prompt=True), last, reasoning
            )
        prompt = self._render(turns, tools, variables, continue_final_message=True)
        contents = (last["content"], last["content"].rstrip(), last["content"].strip())  # templates often trim it
        reply_prefix = next((each for each in contents if prompt.text.endswith(each)), "")
        if reply_prefix or prompt.reasoning_format is harmony.REASONING:
            return replace(prompt, reply_prefix=reply_prefix, reasoning_format=None, is_reasoning_open=False)
        return prompt

    def _render(self, turns: Sequence[ChatTurn], tools: Tools, variables: dict[str, Any], **ending: bool) -> ChatPrompt:
        """If the template refuses the turns, tries them in strict alternation, and then with tools as plain text."""
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        probed = self._support(bool(tools), has_calls, variables.get("enable_thinking") is False)
        errors: list[Exception] = []
        for support in self._with_fallbacks(probed):
            try:
                text = self._apply(adapt(turns, tools, support), tools if support.tools else (), variables | ending)
            except TooCostly:
                raise
            except Exception as error:  # a template is a program, and can fail in any way on what it is given
                errors.append(error)
                continue
            reasoning, end = self._reasoning or THINK, text.rstrip()
            is_open = end.endswith(reasoning.opening) and any(ending.values())
            is_closed = end.endswith(reasoning.closing) and reasoning is not harmony.REASONING
            return ChatPrompt(
                text=place_text_before_calls(text, support),
                call_format=support.call_format,
                reasoning_format=reasoning if is_open or (self._reasoning and not is_closed) else None,
                is_reasoning_open=is_open,
                warnings=(f"tools: {UNKNOWN_FORMAT}",) if tools and probed.has_unknown_call_format else (),
            )
        raise InvalidRequest(f"the model's chat template refuses them: {errors[0]}", "messages")

    def _with_fallbacks(self, probed: TemplateSupport) -> Iterator[TemplateSupport]:
        yield probed
        yield replace(probed, any_order=False)
        yield TemplateSupport(
            system=self._support(False, False, False).system, reasoning_format=probed.reasoning_format
        )

    def _reasoning_format_of(self, turn: ChatTurn) -> ReasoningFormat | None:
        """That of the reasoning in a turn, whether in its content or in a field."""
        for each in REASONING_FORMATS:
            if turn["content"].lstrip().startswith(each.opening):
                return each
        return (self._reasoning or THINK) if "reasoning_content" in turn else None

    def _effort_variables(self, effort: ReasoningEffort | None) -> dict[str, Any]:
        """Most templates only switch reasoning on or off. One with levels gets the nearest that it takes."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": effort != "none"}
        if "reasoning_effort" in self.source:
            levels = EFFORTS if effort == "none" else EFFORTS[1:]
            if self._reasoning is harmony.REASONING:
                levels = harmony.EFFORTS
            for level in sorted(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort))):
                if self._try(_EXCHANGE, **variables, reasoning_effort=level):
                    return variables | {"reasoning_effort": level}
        return variables

    def _probe(self, offers_tools: bool, has_calls: bool, is_thinking_off: bool) -> TemplateSupport:
        render = functools.partial(self._try, enable_thinking=False) if is_thinking_off else self._try
        added = {token.content for token in self._tokenizer.backend_tokenizer.get_added_tokens_decoder().values()}
        return probe_template(render, self._reasoning, added, offers_tools=offers_tools, has_calls=has_calls)

    def _try(self, turns: Sequence[ChatTurn], tools: Tools = (), **variables: Any) -> str:
        """The prompt, or nothing if the template fails."""
        try:
            return self._apply(turns, tools, variables | {"add_generation_prompt": True})
        except Exception:
            return ""

    def _apply(self, turns: Sequence[ChatTurn], tools: Tools, variables: Mapping[str, Any]) -> str:
        tokenizer = self._tokenizer
        if tokenizer.own_code:
            return tokenizer.own_code.apply_chat_template(
                list(turns), tools=list(tools) or None, tokenize=False, **variables
            )
        from specdec_core.text.chat import jinja  # here, so that the client does not import Jinja

        return jinja.render(
            tokenizer.chat_template or "", turns, list(tools) or None, {**tokenizer.special_tokens_map, **variables}
        )


def _with_reply_start(prompt: ChatPrompt, turn: ChatTurn, reasoning: ReasoningFormat) -> ChatPrompt:
    """The prompt for a new reply, and then the reply so far, with its own tags in place of the template's."""
    prefix = turn["content"].lstrip()
    if not prefix.startswith(reasoning.opening):
        prefix = reasoning.start(turn["reasoning_content"]) + (reasoning.end + prefix if prefix else "")
    before, tag, after = prompt.text.rpartition(reasoning.opening)
    text = before if tag and after.strip() in ("", reasoning.closing) else prompt.text
    return replace(prompt, text=text + prefix, reply_prefix=prefix, reasoning_format=reasoning, is_reasoning_open=False)

"""How each model family marks its reasoning and its tool calls. A new format is one more entry here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec_core.text.tools.gemma4 import Gemma4Notation
from specdec_core.text.tools.notation import JSON, Notation
from specdec_core.text.tools.parameter_tags import ParameterTags
from specdec_core.text.tools.pythonic import PythonicNotation


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    padding: str = ""  # inside each tag
    gap: str = ""  # before the answer
    answer_opening: str = ""  # what an answer starts with, whether or not reasoning came first

    def start(self, reasoning: str) -> str:
        return f"{self.opening}{self.padding}{reasoning}"

    @property
    def end(self) -> str:
        """What stands between the reasoning and the answer."""
        return f"{self.padding}{self.closing}{self.gap}{self.answer_opening}"


@dataclass(frozen=True, kw_only=True, slots=True)
class CallFormat:
    call: str  # one call, with $name and $arguments
    notation: Notation = JSON  # of the arguments
    opening: str = ""  # with none, a call is known by its own start
    closing: str = ""
    between: str = ""  # two calls
    brackets: tuple[str, str] | None = None  # with these, all calls share one opening and closing, and stand in them
    inner_tags: tuple[str, ...] = ()  # those in `call` that may be tokens of their own
    may_omit_opening: bool = False  # the model is known to leave it out
    is_single: bool = False  # the model was trained on one call in a turn
    id_chars: int | None = None  # the template takes only call ids of this many letters and digits

    @property
    def before_name(self) -> str:
        return self.call.partition("$name")[0]

    @property
    def after_name(self) -> str:
        return self.call.partition("$name")[2].partition("$arguments")[0]

    @property
    def after_arguments(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def is_json_object(self) -> bool:
        """Whether the whole call, with its name, is one."""
        return self.call.lstrip().startswith("{")

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.inner_tags, *self.notation.tags)))

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The calls as the model would write them. Each function has a `name` and an object of `arguments`."""
        calls = [
            self.before_name
            + each["name"]
            + self.after_name
            + self.notation.write(each["arguments"])
            + self.after_arguments
            for each in functions
        ]
        if self.brackets:
            return self.opening + self.brackets[0] + self.between.join(calls) + self.brackets[1] + self.closing
        return self.between.join(self.opening + call + self.closing for call in calls)


THINK = ReasoningFormat("<think>", "</think>", padding="\n", gap="\n\n")  # Qwen, SmolLM3, LFM2, DeepSeek
REASONING_FORMATS = (
    THINK,
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<|channel>thought", "<channel|>", padding="\n"),  # Gemma 4
)

_OBJECT = '{"name": "$name", "arguments": $arguments}'


def _json_list(opening: str, closing: str = "", id_chars: int | None = None) -> CallFormat:
    return CallFormat(
        opening=opening, call=_OBJECT, closing=closing, between=", ", brackets=("[", "]"), id_chars=id_chars
    )


def _deepseek(text: str) -> str:
    """DeepSeek spells its tags with a wide bar, and with SentencePiece's mark for a space."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# Also Qwen2.5's, Qwen3's, Qwen3-Next's, SmolLM3's and Granite 4's. A model with no format is taught this one.
HERMES = CallFormat(opening="<tool_call>", call=f"\n{_OBJECT}\n", closing="</tool_call>", between="\n")
QWEN3_5 = CallFormat(  # also Qwen3-Coder's
    opening="<tool_call>",
    call="\n<function=$name>\n$arguments</function>\n",
    notation=ParameterTags(
        before_key="<parameter=",
        after_key=">",
        padding="\n",
        after_value="</parameter>\n",
        followers=("</function>", "</tool_call>"),
    ),
    closing="</tool_call>",
    between="\n",
    may_omit_opening=True,
)
MINICPM5 = CallFormat(
    call='<function name="$name">$arguments</function>',
    notation=ParameterTags(
        before_key='<param name="',
        after_key='">',
        after_value="</param>",
        followers=("</function>",),
        has_cdata=True,
        tags=("<param", "</param>"),
    ),
    between="\n",
    inner_tags=("<function", "</function>"),
)
GLM4 = CallFormat(
    opening="<tool_call>",
    call="$name\n$arguments",
    notation=ParameterTags(
        before_key="<arg_key>",
        after_key="</arg_key>\n<arg_value>",
        after_value="</arg_value>\n",
        followers=("</tool_call>",),
        tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    closing="</tool_call>",
    between="\n",
)
GEMMA4 = CallFormat(
    opening="<|tool_call>", call="call:$name$arguments", notation=Gemma4Notation(), closing="<tool_call|>"
)
LFM2 = CallFormat(
    opening="<|tool_call_start|>",
    call="$name$arguments",
    notation=PythonicNotation(),
    closing="<|tool_call_end|>",
    between=", ",
    brackets=("[", "]"),
)
OLMO3 = CallFormat(
    opening="<function_calls>",
    call="$name$arguments",
    notation=PythonicNotation(),
    closing="</function_calls>",
    between="\n",
    brackets=("", ""),
)
MISTRAL = CallFormat(
    opening="[TOOL_CALLS]", call="$name[ARGS]$arguments", inner_tags=("[ARGS]", "[CALL_ID]"), id_chars=9
)
MISTRAL_NEMO = _json_list("[TOOL_CALLS]", id_chars=9)
PHI4_MINI = _json_list("<|tool_call|>", "<|/tool_call|>")
GRANITE = _json_list("<|tool_call|>")
NEMOTRON = _json_list("<TOOLCALL>", "</TOOLCALL>")
APRIEL = _json_list("<tool_calls>", "</tool_calls>")
LLAMA3 = CallFormat(call='{"name": "$name", "parameters": $arguments}', between="; ", is_single=True)
FUNCTIONARY = CallFormat(call="<function=$name>$arguments</function>")
DEEPSEEK_R1 = CallFormat(
    opening=_deepseek("<|tool_calls_begin|>"),
    call=_deepseek("<|tool_call_begin|>function<|tool_sep|>$name\n```json\n$arguments\n```<|tool_call_end|>"),
    closing=_deepseek("<|tool_calls_end|>"),
    between="\n",
    brackets=("", ""),
    inner_tags=tuple(map(_deepseek, ("<|tool_call_begin|>", "<|tool_sep|>", "<|tool_call_end|>"))),
)
CALL_FORMATS = (
    *(HERMES, QWEN3_5, MINICPM5, GLM4, GEMMA4, LFM2, OLMO3, MISTRAL, MISTRAL_NEMO),
    *(PHI4_MINI, GRANITE, NEMOTRON, APRIEL, LLAMA3, FUNCTIONARY, DEEPSEEK_R1),
)

# The tags that a reply's parser has to see, even if the tokenizer marks them as special.
TAGS = frozenset(
    {tag for each in REASONING_FORMATS for tag in (each.opening.removesuffix("thought"), each.closing)}
    | {tag for each in CALL_FORMATS for tag in each.tags}
)

"""How each family sets its reasoning and its tool calls apart from its answer. A new format is one more entry."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec_core.text.tools import bare_keys


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    padding: str = ""  # inside each tag
    gap: str = ""  # before the answer

    @property
    def tags(self) -> tuple[str, str]:
        """Without any word after the opening one."""
        return self.opening.rstrip(string.ascii_lowercase), self.closing

    def start(self, thought: str) -> str:
        return f"{self.opening}{self.padding}{thought}"

    @property
    def end(self) -> str:
        return f"{self.padding}{self.closing}{self.gap}"


@dataclass(frozen=True, kw_only=True, slots=True)
class CallFormat:
    call: str  # with $name, and then the arguments: as $json, in $bare_keys, or as $parameters with a tag around each
    opening: str = ""  # with none, a call is known by its first keys
    closing: str = ""  # with none, calls end the reply
    inner_tags: tuple[str, ...] = ()
    between: str = ""  # two calls
    is_list: bool = False  # one opening, and then all the calls as a JSON list
    is_single: bool = False  # the model was trained on one call in a turn
    id_chars: int | None = None  # the template takes only ids of this many letters and digits

    @property
    def has_parameter_tags(self) -> bool:
        return "$parameters" in self.call

    @property
    def has_bare_keys(self) -> bool:
        return "$bare_keys" in self.call

    def around_arguments(self, name: str) -> tuple[str, str]:
        """The text of a call before its arguments, and after them."""
        head, tail = re.split(r"\$json|\$bare_keys|\$parameters", self.call)
        return head.replace("$name", name), tail

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """As the model would. Each function has a `name` and an object of `arguments`."""
        write_arguments = (
            _as_parameter_tags if self.has_parameter_tags else bare_keys.write if self.has_bare_keys else _as_json
        )
        calls = [write_arguments(each["arguments"]).join(self.around_arguments(each["name"])) for each in functions]
        if self.is_list:
            return f"{self.opening}[{self.between.join(calls)}]{self.closing}"
        return self.between.join(f"{self.opening}{call}{self.closing}" for call in calls)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_parameter_tags(arguments: Mapping[str, Any]) -> str:
    texts = {name: value if isinstance(value, str) else _as_json(value) for name, value in arguments.items()}
    return "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())


THINK = ReasoningFormat("<think>", "</think>", padding="\n", gap="\n\n")  # Qwen, SmolLM3, DeepSeek
REASONING_FORMATS = (
    THINK,
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<|channel>thought", "<channel|>", padding="\n"),  # Gemma 4
)

_JSON_CALL = '{"name": "$name", "arguments": $json}'
# Also Qwen2.5's, Qwen3's, SmolLM3's and Granite 4's. A model with no format of its own is taught this one.
HERMES = CallFormat(opening="<tool_call>", call=f"\n{_JSON_CALL}\n", closing="</tool_call>", between="\n")
QWEN3_5 = CallFormat(
    opening="<tool_call>", call="\n<function=$name>\n$parameters</function>\n", closing="</tool_call>", between="\n"
)
MISTRAL = CallFormat(opening="[TOOL_CALLS]", call="$name[ARGS]$json", inner_tags=("[ARGS]", "[CALL_ID]"), id_chars=9)
MISTRAL_NEMO = CallFormat(opening="[TOOL_CALLS]", call=_JSON_CALL, between=", ", is_list=True, id_chars=9)
GRANITE = CallFormat(opening="<|tool_call|>", call=_JSON_CALL, between=", ", is_list=True)
LLAMA3 = CallFormat(call='{"name": "$name", "parameters": $json}', between="; ", is_single=True)
GEMMA4 = CallFormat(
    opening="<|tool_call>", call="call:$name$bare_keys", closing="<tool_call|>", inner_tags=(bare_keys.QUOTE,)
)
CALL_FORMATS = (HERMES, QWEN3_5, MISTRAL, MISTRAL_NEMO, GRANITE, LLAMA3, GEMMA4)

TAGS = frozenset(
    {tag for each in REASONING_FORMATS for tag in each.tags}
    | {tag for each in CALL_FORMATS for tag in (each.opening, each.closing, *each.inner_tags) if tag}
)

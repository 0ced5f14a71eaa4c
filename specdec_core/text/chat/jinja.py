"""Rendering a chat template as transformers does, without importing it, and within limits on time and size."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.parser import Parser
from jinja2.runtime import Context

from specdec_core.errors import ConfigError
from specdec_core.text.cpu_limit import TooCostly, check_cpu_time

MAX_PROMPT_CHARS = 32 << 20
STEPS_PER_TIME_CHECK = 64  # reading the clock costs more than a step

_CONTINUE_HERE = "CONTINUE_THE_MESSAGE_HERE "  # the space shows whether the template trims


def render(
    source: str | Mapping[str, str],
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any],
) -> str:
    """`source` is one template, or several by name. `variables` may ask to `continue_final_message`."""
    if not isinstance(source, str):
        source = source["tool_use" if tools and "tool_use" in source else "default"]
    # gpt-oss's template has a name of its own for the reasoning.
    turns = [
        {**each, "thinking": each["reasoning_content"]} if "reasoning_content" in each else dict(each)
        for each in messages
    ]
    if continues := variables.get("continue_final_message"):
        content = turns[-1]["content"]
        if isinstance(content, str):
            turns[-1]["content"] = content + _CONTINUE_HERE
        else:
            turns[-1]["content"] = [*content[:-1], content[-1] | {"text": content[-1]["text"] + _CONTINUE_HERE}]
    pieces, num_chars = [], 0
    defaults = {"messages": turns, "tools": tools, "documents": None, "add_generation_prompt": False}
    for piece in _compile(source).generate({**defaults, **variables}):
        pieces.append(piece)
        num_chars += len(piece)
        _check_size(num_chars)
    if not continues:
        return "".join(pieces)
    text, mark, rest = "".join(pieces).rpartition(_CONTINUE_HERE.rstrip())
    if not mark:
        raise jinja2.TemplateError("it does not show the final message, so that cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()


def check_template(source: str) -> None:
    """Raise `ConfigError` if an operator's own template cannot be one."""
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"chat_template, line {error.lineno}: {error.message}") from None
    if "messages" not in source:
        raise ConfigError("chat_template never reads `messages`, so it is not a Jinja chat template")


@functools.lru_cache(maxsize=32)  # templates come from the operator, never from a caller
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        dict=_DictFunction(),
        namespace=lambda *args, **kwargs: _Namespace(dict(*args, **kwargs)),
    )
    return environment.from_string(source)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Some templates take quadratic time in the number of messages, so each look-up and call counts as a step."""

    intercepted_binops = frozenset({"*"})
    _num_steps = 0

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return left * right

    def _step(self) -> None:
        self._num_steps += 1
        if not self._num_steps % STEPS_PER_TIME_CHECK:
            check_cpu_time()


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _DictFunction:
    """In place of the class, whose other methods would get around the sandbox. A model's template is foreign code."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(jinja2.utils.Namespace):
    """Takes no attribute that Python itself might call."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        jinja2.utils.Namespace.__init__(self)
        for name, value in attributes.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise sandbox.SecurityError(f"a namespace cannot have the attribute {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


def _check_size(num_chars: int) -> None:
    if num_chars > MAX_PROMPT_CHARS:
        raise TooCostly(
            f"the chat template makes more than the limit of {MAX_PROMPT_CHARS} characters of them", "messages"
        )


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, this escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

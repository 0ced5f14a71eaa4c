"""Building the llguidance grammar of a reply: its reasoning, its answer and its tool calls."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from specdec_core.errors import InvalidRequest
from specdec_core.text import isolated_check, lark
from specdec_core.text.cpu_limit import cpu_limit
from specdec_core.text.lark import ANY_TEXT
from specdec_core.text.tools import harmony, schemas
from specdec_core.text.tools.alternatives import Schema, SchemaError
from specdec_core.text.tools.calls import BARE_JSON_STARTS
from specdec_core.text.tools.formats import HERMES, CallFormat, ReasoningFormat
from specdec_core.text.tools.value_rules import SPACES, ValueRules, any_of

WHITESPACE = SPACES.replace("{0,", "{1,")  # between the values of an answer
MAX_NAMED_KEYWORDS = 20  # in one warning
MAX_CHECK_SECONDS = 5.0  # of processor time, for the answer's schema, and again for all the tools'


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Schema
    is_strict: bool = False


class AnswerOptions(Protocol):
    """The fields of a request that constrain the answer. At most one of the first four is set."""

    json_schema: dict[str, Any] | None
    regex: str | None
    choices: list[str] | None
    grammar: str | None
    strict: bool
    whitespace_pattern: str | None


class GrammarBuilder:
    """Allows each kind of reply that is added to it. Each schema is checked alone, so that an error can name it."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        """`tag_ids` has the tags that are single tokens."""
        self.warnings: list[str] = []
        self._rules = lark.Rules(tag_ids)
        self._answer: str | None = None
        self._answer_schema: tuple[Schema, bool] | None = None  # and whether it is strict
        self._calls: str | None = None

    def add_answer(self, options: AnswerOptions) -> None:
        if options.json_schema is not None:
            with cpu_limit(MAX_CHECK_SECONDS, "checking the schema", "response_format"), _blaming("response_format"):
                schema, unenforced = schemas.fit(options.json_schema)
                self._report("response_format", unenforced, options.strict)
            if options.whitespace_pattern:
                _check(lark.json_rule({}, options.whitespace_pattern), "structured_outputs.whitespace_pattern")
            rule = lark.json_rule(schema, options.whitespace_pattern or WHITESPACE)
            self._answer_schema = schema, options.strict
        elif options.choices is not None:
            rule = _check(" | ".join(map(json.dumps, options.choices)), "structured_outputs.choice")
        elif options.regex is not None:
            from llguidance import regex_to_lark

            rule = _check(f"/{regex_to_lark(options.regex, 'dw')}/", "structured_outputs.regex")
        else:
            field = "structured_outputs.grammar"
            with _blaming(field):
                rule, is_error, messages, _ = isolated_check.check(options.grammar or "", is_whole_grammar=True)
            if is_error:
                raise InvalidRequest(f"cannot be enforced: {lark.short_error(messages[0])}", field)
        self._answer = self._rules.add("answer", rule)

    def add_calls(
        self, tools: Sequence[Tool], call_format: CallFormat = HERMES, *, allows_many: bool, allows_text: bool = False
    ) -> None:
        """With `allows_text`, also any text, which calls may then follow. Add an answer before this."""
        with cpu_limit(MAX_CHECK_SECONDS, "checking their schemas", "tools"):
            arguments = {tool.name: self._arguments(tool, call_format) for tool in tools}
            if call_format.is_json_object and not call_format.opening:
                self._add_bare_json_call(arguments, call_format, allows_text)
            else:
                self._add_tagged_calls(arguments, call_format, allows_many and not call_format.is_single, allows_text)

    def build(self, reasoning: ReasoningFormat | None = None, *, is_reasoning_open: bool = False) -> str:
        """With `reasoning`, free reasoning may come first, and has to if the prompt has opened it."""
        rules, first, answer = self._rules, "", self._answer
        if reasoning:
            first = rf'{rules.up_to(reasoning.closing)} "\n"? "\n"?'
            if not is_reasoning_open:
                first = f"({rules.literal(reasoning.opening)} {first})?"
            answer = answer and f"{rules.literal(reasoning.answer_opening)} {answer}"
        return rules.source(f"{first} {any_of([answer, self._calls])}")

    def _arguments(self, tool: Tool, call_format: CallFormat) -> str:
        field = f"tools.{tool.name}.parameters"
        with _blaming(field):
            schema, unenforced = schemas.fit_parameters(tool.parameters, is_strict=tool.is_strict)
            values = call_format.notation.rules(self._rules, schema)
            if not (rule := values.arguments()):
                raise SchemaError("no arguments that this model's format can hold satisfy it")
            self._report(field, [*unenforced, *values.unenforced], tool.is_strict)
        return rule

    def _add_tagged_calls(
        self, arguments: Mapping[str, str], call_format: CallFormat, allows_many: bool, allows_text: bool
    ) -> None:
        rules, markup = self._rules, self._rules.markup
        after_name, after_arguments = markup(call_format.after_name), markup(call_format.after_arguments)
        tools = (f"{json.dumps(name)} {after_name} {rule} {after_arguments}" for name, rule in arguments.items())
        from_name = rules.add("tool", " | ".join(tools))
        call = f"{markup(call_format.before_name)} {from_name}"
        opening, closing, between = map(markup, (call_format.opening, call_format.closing, call_format.between))
        if call_format.brackets:
            more = f"({between} {call})*" if allows_many else ""
            left, right = map(markup, call_format.brackets)
            after_opening = f'" "? {left} {call} {more} {right} {closing}'
        else:
            more = f"({between} {opening} {call} {closing})*" if allows_many else ""
            after_opening = f"{call} {closing} {more}"
        self._calls = f"{opening} {after_opening}"
        if not allows_text:
            return
        self._answer = ANY_TEXT
        if call_format is harmony.CALLS:  # a call is a message of its own
            return
        # Wherever the parser would see a call, even in a tag that is spelt out in ordinary tokens, it is enforced.
        options = []
        if call_format.opening:
            options.append(f"{self._text_up_to(call_format.opening)} {after_opening}")
        if call_format.may_omit_opening or not call_format.opening:
            optional_closing = closing and f"({closing})?"
            options.append(f"{self._text_up_to(call_format.before_name.strip())} {from_name} {optional_closing} {more}")
        self._calls = any_of(options)

    def _text_up_to(self, tag: str) -> str | None:
        return any_of([self._rules.up_to(tag), self._rules.up_to_spelling(tag)])

    def _add_bare_json_call(self, arguments: Mapping[str, str], call_format: CallFormat, allows_text: bool) -> None:
        """One call that has no tags, as Llama 3 writes it."""
        key = call_format.after_name.split('"')[2]
        if self._answer_schema:  # both start with a brace and the lexer never goes back, so they must share terminals
            with _blaming("response_format"):
                values = ValueRules(self._rules, self._answer_schema[0])
                self._answer = values.value([values.document.root], "")
                self._report("response_format", values.unenforced, self._answer_schema[1])
            syntax = values.object_syntax()
            before = f"{syntax.opening} {syntax.key(json.dumps('name'))}"
            after = f"{values.comma} {syntax.key(json.dumps(key))}"
            calls = [f'{before} {json.dumps(json.dumps(name))} {after} {rule} "}}"' for name, rule in arguments.items()]
            self._calls = any_of(calls)
            return
        self._calls = any_of(
            [f'/{_bare_start([name], SPACES)}, ?"{key}": ?/ {rule} "}}"' for name, rule in arguments.items()]
        )
        if allows_text:
            any_call = _bare_start(list(arguments), r"[ \t\r\n]*")
            self._answer = self._rules.add("TEXT", f"{ANY_TEXT} & ~/(?s:.*){any_call}(?s:.*)/")

    def _report(self, field: str, unenforced: Sequence[str], is_strict: bool) -> None:
        if not unenforced:
            return
        named = "; ".join(unenforced[:MAX_NAMED_KEYWORDS])
        if len(unenforced) > MAX_NAMED_KEYWORDS:
            named += "; and more"
        if is_strict:
            raise SchemaError(f"{named}. Without strict, all the rest is enforced")
        self.warnings.append(f"{field}: not enforced: {named}")


def _bare_start(names: Sequence[str], spaces: str) -> str:
    """A regular expression for the start of a JSON call without tags, up to the end of its name."""
    from llguidance import regex_to_lark

    starts = "|".join(spaces.join(map(re.escape, start.split())) for start in BARE_JSON_STARTS)
    return regex_to_lark(f'({starts})({"|".join(map(re.escape, names))})"')


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise InvalidRequest(f"this JSON schema cannot be enforced: {error}", field) from None
    except isolated_check.TooLarge as error:
        raise InvalidRequest(f"cannot be enforced: {error}", field) from None
    except RecursionError:
        raise InvalidRequest("this JSON schema cannot be enforced: it is nested too deeply", field) from None


def _check(rule: str, field: str) -> str:
    with _blaming(field):
        if error := lark.rule_error(rule):
            raise InvalidRequest(f"cannot be enforced: {error}", field)
    return rule

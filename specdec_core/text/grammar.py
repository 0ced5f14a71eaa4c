"""What a reply must look like, as one llguidance grammar: its reasoning, its answer and its calls."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from specdec_core.errors import InvalidRequest
from specdec_core.text.tools import schemas
from specdec_core.text.tools.bare_keys import QUOTE, BareKeyRules
from specdec_core.text.tools.calls import bare_call_pattern
from specdec_core.text.tools.formats import HERMES, TAGS, CallFormat, ReasoningFormat
from specdec_core.text.tools.parameter_tags import ParameterRules
from specdec_core.text.tools.schemas import Schema, SchemaError, json_rule

ANY_TEXT = "/(?s:.*)/"
MAX_NAMED_KEYWORDS = 20  # in one warning

_ANY_TAG = re.compile(f"({'|'.join(map(re.escape, sorted(TAGS)))})")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Schema
    is_strict: bool = False


class AnswerOptions(Protocol):
    """The fields of a request that constrain the answer. At most one of the first four is set."""

    @property
    def json_schema(self) -> Schema | None: ...
    @property
    def regex(self) -> str | None: ...
    @property
    def choices(self) -> Sequence[str] | None: ...
    @property
    def grammar(self) -> str | None: ...
    @property
    def strict(self) -> bool: ...
    @property
    def whitespace_pattern(self) -> str | None: ...


class GrammarBuilder:
    """Allows each kind of reply that is added to it. Each schema is checked alone, so that an error can name it."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        """`tag_ids` has the tags that are tokens of their own, which llguidance does not match as text."""
        self.warnings: list[str] = []
        self._tag_ids = tag_ids
        self._rules: dict[str, str] = {}
        self._replies: list[str] = []

    def add_answer(self, options: AnswerOptions) -> None:
        """The one that the options describe."""
        if options.json_schema is not None:
            with _blaming("response_format"):
                schema, unenforced = schemas.fit(options.json_schema)
                self._report("response_format", unenforced, options.strict)
            rule = json_rule(schema, options.whitespace_pattern or schemas.WHITESPACE)
            if options.whitespace_pattern:
                _check(json_rule({}, options.whitespace_pattern), "structured_outputs.whitespace_pattern")
        elif options.choices is not None:
            rule = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in options.choices)
            _check(rule, "structured_outputs.choice")
        elif options.regex is not None:
            from llguidance import regex_to_lark

            rule = _check(f"/{regex_to_lark(options.regex, 'dw')}/", "structured_outputs.regex")
        else:
            rule = _check(f"%lark {{\n{_as_lark(options.grammar or '')}\n}}", "structured_outputs.grammar")
        self._replies.append(self._rule("answer", rule))

    def add_calls(
        self, tools: Sequence[Tool], call_format: CallFormat = HERMES, *, allows_many: bool, allows_text: bool = False
    ) -> None:
        """With `allows_text`, also any text, which calls may then follow. Add an answer before this."""
        call = self._rule("call", " | ".join(self._call(tool, call_format) for tool in tools))
        between = self._literal(call_format.between)
        opening, closing = self._literal(call_format.opening), self._literal(call_format.closing)
        allows_many = allows_many and not call_format.is_single
        if call_format.is_list:
            calls = f'" "? "[" {call} {f"({between} {call})*" * allows_many} "]" {closing}'
        else:
            one = self._rule("closed_call", f'"\\n"? {call} "\\n"? {closing}' if closing else call)
            calls = f"{one} {f'({between} {opening} {one})*' * allows_many}"
        if allows_text and call_format.opening:
            self._replies.append(ANY_TEXT)
            opening = self._up_to("opening", call_format.opening)
        elif allows_text:
            start = bare_call_pattern(tool.name for tool in tools)
            self._rules["NO_CALL"] = f"{ANY_TEXT} & ~/(?s:.*){start}(?s:.*)/"
            self._replies.append("NO_CALL")
        self._replies.append(f"{opening} {calls}")

    def build(self, reasoning: ReasoningFormat | None = None, *, is_reasoning_open: bool = False) -> str:
        """With `reasoning`, free thought may come first, or must if the prompt has opened it."""
        first = ""
        if reasoning:
            first = rf'{self._up_to("thought", reasoning.closing)} "\n"? "\n"?'
            first = first if is_reasoning_open else f"({self._literal(reasoning.opening)} {first})?"
        rules = self._rules | {"start": f"{first} ({' | '.join(self._replies)})"}
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _call(self, tool: Tool, call_format: CallFormat) -> str:
        field = f"tools.{tool.name}.parameters"
        with _blaming(field):
            schema, unenforced = _fit_parameters(tool)
            tags = ParameterRules(schema, self._rule) if call_format.has_parameter_tags else None
            if call_format.has_bare_keys:
                tags = BareKeyRules(schema, self._rule, self._literal(QUOTE))
            if tags:
                arguments, unenforced = tags.rule(), (*unenforced, *tags.unenforced)
            self._report(field, unenforced, tool.is_strict)
        head, tail = call_format.around_arguments(tool.name)
        if not call_format.opening and self._replies:
            return self._rule("tool", json_rule(_as_one_schema(tool.name, head, schema)))
        if not tags:
            arguments = self._rule("arguments", json_rule(schema))
        if call_format.opening:
            start = self._literal(head.lstrip("\n"))
        else:  # every spelling that the parser takes for a call
            rest = head.partition(f'"name": "{tool.name}"')[2].replace(" ", " ?")
            start = f"/{bare_call_pattern([tool.name])}{rest}/"
        return f"{start} {arguments} {self._literal(tail.rstrip())}"

    def _report(self, field: str, unenforced: Sequence[str], is_strict: bool) -> None:
        if not unenforced:
            return
        named = "; ".join(unenforced[:MAX_NAMED_KEYWORDS]) + "; and more" * (len(unenforced) > MAX_NAMED_KEYWORDS)
        if is_strict:
            raise SchemaError(f"{named}. Without strict, all the rest is enforced")
        self.warnings.append(f"{field}: not enforced: {named}")

    def _rule(self, name: str, body: str, attributes: str = "") -> str:
        name = f"{name}_{len(self._rules)}"
        self._rules[name + attributes] = body
        return name

    def _literal(self, text: str) -> str:
        pieces = filter(None, _ANY_TAG.split(text))
        return " ".join(f"<[{self._tag_ids[each]}]>" if each in self._tag_ids else json.dumps(each) for each in pieces)

    def _up_to(self, name: str, tag: str) -> str:
        # Any text stops at a tag that is a token. At one that is text, only a lazy match does.
        return self._rule(name, f"{ANY_TEXT} {self._literal(tag)}", "" if tag in self._tag_ids else "[lazy]")


def _fit_parameters(tool: Tool) -> schemas.Fitted:
    """One faulty parameter, as tools gathered from many servers often have, is left open unless the tool is strict."""
    parameters = {**tool.parameters, "type": "object"}
    try:
        return schemas.fit(parameters)
    except SchemaError as error:
        properties = parameters.get("properties", {})
        if tool.is_strict or not isinstance(properties, Mapping):
            raise
        reason = str(error)
    with contextlib.suppress(SchemaError):
        if len(properties) <= schemas.MAX_OPTIONAL_PROPERTIES:
            faulty = [name for name, schema in properties.items() if not _fits(schema, parameters)]
            schema, unenforced = schemas.fit(parameters | {"properties": {**properties, **dict.fromkeys(faulty, True)}})
            return schemas.Fitted(schema, (*unenforced, *(f"/properties/{name} ({reason})" for name in faulty)))
    return schemas.Fitted({"type": "object"}, (f"all of it ({reason})",))


def _fits(schema: Any, root: Schema) -> bool:
    try:
        schemas.fit(schemas.standing_alone(schema, root))
    except SchemaError:
        return False
    return True


def _as_one_schema(name: str, head: str, parameters: Schema) -> Schema:
    """A call without tags, beside a JSON answer. The lexer never goes back, so both must start in the same way."""
    key = head.split('"')[-2]
    properties = {"name": {"const": name}, key: schemas.moved(parameters, f"/properties/{key}")}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise InvalidRequest(f"this JSON schema cannot be enforced: {error}", field) from None


def _check(rule: str, field: str) -> str:
    if error := schemas.grammar_error(rule):
        raise InvalidRequest(f"cannot be enforced: {error}", field)
    return rule


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises bare exceptions
        reason = str(error)[: schemas.MAX_ERROR_CHARS]
        raise InvalidRequest(f"is neither GBNF nor Lark: {reason}", "structured_outputs.grammar") from None

"""Translates a dialect's request into a chat request, and gives its errors the dialect's own field names."""

import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import ConfigDict

from deployments.api.common.model import ServedModel
from deployments.api.common.request import HttpRequest
from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.conversation import leave_out
from specdec_core.frontend.deltas import Delta
from specdec_core.frontend.fields import Fields, drop_nulls
from specdec_core.frontend.strict_json import Json


@dataclass(slots=True)
class Translation:
    """The messages and tools of a chat request, as they are gathered."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # what was left out, for the reply
    hosted_tools: dict[str, str] = field(default_factory=dict)  # their types, by path
    is_newest: bool = False  # whether the request's last message is being read

    def add_text(self, role: str, texts: Sequence[str]) -> None:
        parts = [{"type": "text", "text": text} for text in texts if text]
        if role == "assistant":
            self._assistants_turn()["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        thoughts = self._assistants_turn()["thoughts"]
        if text:
            thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._assistants_turn()["tool_calls"].append({"id": call_id, "name": name, "arguments": arguments})

    def add_result(self, call_id: str, texts: Sequence[str]) -> None:
        self.add_text("tool", texts)
        self.messages[-1]["tool_call_id"] = call_id

    def add_tool(self, name: str, description: Any, parameters: Any, strict: Any = None) -> None:
        if len(self.tools) == limits.MAX_TOOLS or len(name) > limits.MAX_NAME_CHARS:  # a namespace repeats its name
            raise InvalidRequest(f"should be at most {limits.MAX_TOOLS}, with short names", "tools")
        self.tools.append({"name": name, "description": description, "parameters": parameters, "strict": strict})

    def skip_tool(self, kind: str, path: str) -> None:
        """Leave out a hosted tool. Coding agents offer web search with every request, and work without it."""
        self.hosted_tools[path] = kind[:100]
        self.warnings.append(f"{path}: the model was not told of this tool, since {kind[:100]!r} is not built in here")

    def unreadable(self, kind: str, path: str, *, is_result: bool = False) -> str:
        """The text to put for an image or a file. One that a user has just sent, and can take back, is refused."""
        if self.is_newest and not is_result:
            raise InvalidRequest(f"is of the type {kind[:100]!r}, but the model reads only text", path)
        return leave_out(kind, path, self.warnings)

    def _assistants_turn(self) -> Json:
        """The assistant's turn that is being gathered. A dialect sends one turn as several items."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "thoughts": [], "tool_calls": []})
        return self.messages[-1]


class DialectRequest(Fields):
    """A field that the dialect lacks, such as `seed` or `speculation`, means what it does in a chat request."""

    model_config = ConfigDict(extra="allow")

    FIELD_NAMES: ClassVar[Mapping[str, str]]  # by the chat request's name for the field
    IGNORED: ClassVar[frozenset[str]]  # the dialect's fields that have no bearing on the output
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # where they differ from a chat request's

    stream: bool = False

    def translate(self, defaults: Mapping[str, Any]) -> HttpRequest:
        """The chat request, with `defaults` for the fields that were left out."""
        translation = Translation()
        others = {name: value for name, value in (self.model_extra or {}).items() if name not in self.IGNORED}
        if others.get("n", 1) != 1:
            raise InvalidRequest("should be 1, since this API's reply holds one answer", "n")
        own = drop_nulls(self._gather(translation))
        if translation.hosted_tools and not translation.tools and own["tool_choice"] != "none":
            # Such a request is made for the tool's sake, and a model without it invents the results.
            path, kind = next(iter(translation.hosted_tools.items()))
            raise InvalidRequest(f"is the tool {kind!r}, which this service cannot run, and there is no other", path)
        messages = [each | {"reasoning": "\n\n".join(each.get("thoughts", ()))} for each in translation.messages]
        body = others | own | {"messages": messages, "tools": translation.tools, "stream": self.stream}
        with self.dialect_errors():
            chat = HttpRequest.parse(body).resolved({**defaults, **self.DEFAULTS})
        return chat.model_copy(update={"warnings": translation.warnings + chat.warnings})

    def count_tokens(self, model: ServedModel) -> int:
        chat = self.translate({})
        with self.dialect_errors():
            return len(model.tokenize(chat))

    @abstractmethod
    def _gather(self, translation: Translation) -> Json:
        """Fill in the messages and tools, and return the chat request's other fields."""

    @contextmanager
    def dialect_errors(self) -> Iterator[None]:
        """Make an error in this block name the dialect's field, and not the chat request's."""
        try:
            yield
        except InvalidRequest as error:
            name = re.split(r"[.\[]", error.field or "")[0]
            error.field = self.FIELD_NAMES.get(name, error.field and error.field.replace("].function.", "]."))
            raise

    async def with_dialect_errors(
        self, deltas: AsyncGenerator[Delta | None, None]
    ) -> AsyncGenerator[Delta | None, None]:
        async with aclosing(deltas):
            with self.dialect_errors():
                async for delta in deltas:
                    yield delta


def with_paths(items: Any, path: str) -> Iterator[tuple[Any, str]]:
    """Each item of a list, with its path."""
    if not isinstance(items, list):
        raise InvalidRequest("should be a list", path)
    return ((item, f"{path}[{i}]") for i, item in enumerate(items))


def malformed(value: Any, path: str, needs: Mapping[str, str]) -> InvalidRequest:
    """Why a value matched no known shape. `needs` says, by type, what one should have."""
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str):
        return InvalidRequest("should be a JSON object with a type", path)
    if kind in needs:
        return InvalidRequest(f"has the type {kind!r}, and so needs {needs[kind]}", path)
    return InvalidRequest(f"has the type {kind[:100]!r}; this service reads only {', '.join(needs)}", path)

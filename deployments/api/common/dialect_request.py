"""What the dialects share on the way in: each builds a chat request, and its errors get the dialect's names back."""

import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import ConfigDict, ValidationError

from deployments.api.common.events import Delta
from deployments.api.openai.request import ChatRequest, Part, explain
from specdec_core.errors import InvalidRequest

Json = dict[str, Any]


@dataclass(slots=True)
class Translation:
    """The messages and tools of a chat request, as they are gathered."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # what was left out, for the reply

    def say(self, role: str, texts: Sequence[str]) -> None:
        parts = [{"type": "text", "text": text} for text in texts if text]
        if role == "assistant":
            self._assistants_turn()["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts})

    def think(self, text: str) -> None:
        turn = self._assistants_turn()
        turn["reasoning"] = "\n\n".join(filter(None, [turn.get("reasoning"), text])) or None

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistants_turn()["tool_calls"].append(call)

    def answer_call(self, call_id: str, texts: Sequence[str]) -> None:
        self.say("tool", texts)
        self.messages[-1]["tool_call_id"] = call_id

    def offer(self, name: str, description: Any, parameters: Any, strict: Any = None) -> None:
        function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
        self.tools.append({"type": "function", "function": function})

    def skip_tool(self, kind: str, path: str) -> None:
        """Coding agents offer web search and the like with every request, and work without it."""
        self.warnings.append(f"{path}: the model was not told of this tool, since {kind[:100]!r} is not built in here")

    def unreadable(self, kind: str, path: str, *, is_result: bool) -> str:
        """A refusal for a tool's result would end the agent's run, since the result stays in its history."""
        if not is_result:
            raise InvalidRequest(f"is of the type {kind[:100]!r}, but the model reads only text", path)
        self.warnings.append(f"{path}: left out, since the model reads only text")
        return f"[Left out: content of the type {kind[:100]}, which you cannot read.]"

    def _assistants_turn(self) -> Json:
        """A dialect sends one turn as several items."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]


class DialectRequest(Part):
    """A field that the dialect lacks, such as `seed` or `speculation`, means what it does in a chat request."""

    model_config = ConfigDict(extra="allow")

    OWN_NAMES: ClassVar[Mapping[str, str]]  # by the chat request's name for the field
    IGNORED: ClassVar[frozenset[str]]  # the dialect's fields that have no bearing on the output

    stream: bool = False

    def translate(self) -> tuple[ChatRequest, list[str]]:
        """The chat request, and a warning for each thing that is not in it."""
        translation = Translation()
        others = {name: value for name, value in (self.model_extra or {}).items() if name not in self.IGNORED}
        if others.get("n", 1) != 1:
            raise InvalidRequest("should be 1, since this API's reply holds one answer", "n")
        own = {name: value for name, value in self._gather(translation).items() if value is not None}
        body = others | own | {"messages": translation.messages, "tools": translation.tools, "stream": self.stream}
        with self.own_names():
            try:
                return ChatRequest.model_validate(body), translation.warnings
            except ValidationError as error:
                raise explain(error.errors()[0]) from None

    @abstractmethod
    def _gather(self, translation: Translation) -> Json:
        """Fill in the messages and tools, and return the chat request's other fields."""

    @contextmanager
    def own_names(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            name = re.split(r"[.\[]", error.field or "")[0]
            error.field = self.OWN_NAMES.get(name, error.field and error.field.replace("].function.", "]."))
            raise

    async def in_own_names(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[Delta, None]:
        async with aclosing(deltas):
            with self.own_names():
                async for delta in deltas:
                    yield delta


def numbered(items: Any, path: str) -> Iterator[tuple[Any, str]]:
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


def named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}

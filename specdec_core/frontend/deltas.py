"""The stream that every API translates: what one choice gained in one round.

Some of these are made for every token, and so are not frozen, which would triple what that costs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from specdec_core.request import RoundRecord
from specdec_core.settings import DrafterName
from specdec_core.text.tools.calls import ToolCall, ToolCallDelta


@dataclass(slots=True)
class Token:
    id: int
    text: str  # what it added to the raw output: nothing for a special token or the start of a character
    origin: DrafterName | Literal["target"]


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    text: str
    utf8: bytes  # exact where `text` is not: for part of a character
    value: float | None  # None for the first token of a prompt

    def as_dict(self) -> dict[str, Any]:
        return {"token": self.text, "logprob": self.value, "bytes": list(self.utf8)}


@dataclass(frozen=True, slots=True)
class Position:
    """The log-probabilities at one position."""

    token: Logprob
    top: list[Logprob]
    text_offset: int

    def as_dict(self) -> dict[str, Any]:
        """In the shape of OpenAI's chat and Responses APIs."""
        return self.token.as_dict() | {"top_logprobs": [logprob.as_dict() for logprob in self.top]}


@dataclass(slots=True, unsafe_hash=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's, with their tags
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    def after(self, delta: "Delta", cached_tokens: int) -> "Usage":
        """The usage once this delta is counted too."""
        accepted, rejected = self.accepted_prediction_tokens, self.rejected_prediction_tokens
        for record in delta.rounds:
            if record.is_prediction:
                accepted += record.num_accepted
                rejected += record.num_drafted - record.num_accepted
        return Usage(
            self.prompt_tokens,
            self.completion_tokens + len(delta.tokens),
            cached_tokens,
            self.reasoning_tokens + delta.num_reasoning_tokens,
            accepted,
            rejected,
        )


NO_USAGE = Usage()


class Progress(NamedTuple):
    """How far a prefill has come, in tokens of the prompt. Cached tokens count as processed."""

    processed: int
    total: int


@dataclass(slots=True)
class Delta:
    """What one choice gained. Its reasoning comes before its text, and its calls after."""

    index: int  # of the choice
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each when it is complete
    call_deltas: list[ToolCallDelta] = field(default_factory=list)  # the same calls, while they are written
    tokens: list[Token] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    logprobs: list[Position] = field(default_factory=list)  # with `echo`, the prompt's come first
    rounds: list[RoundRecord] = field(default_factory=list)
    progress: Progress | None = None  # with `return_progress`, on deltas before the first token
    # On the choice's last delta:
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None  # the one that matched
    warnings: Sequence[str] = ()  # what was asked for and not done
    # Of the whole request:
    usage: Usage = NO_USAGE  # so far
    metrics: Mapping[str, Any] | None = None  # on its last delta only

    def add_call_deltas(self, pieces: Iterable[ToolCallDelta]) -> None:
        """Add these, so that there is at most one for each call."""
        for piece in pieces:
            if piece.name is None and self.call_deltas:
                last = self.call_deltas.pop()
                piece = replace(last, arguments=last.arguments + piece.arguments)
            self.call_deltas.append(piece)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
        self.add_call_deltas(later.call_deltas)
        self.tokens += later.tokens
        self.num_reasoning_tokens += later.num_reasoning_tokens
        self.logprobs += later.logprobs
        self.rounds += later.rounds
        self.finish_reason, self.stop_string, self.warnings = later.finish_reason, later.stop_string, later.warnings
        self.progress, self.usage, self.metrics = later.progress, later.usage, later.metrics


def merge(deltas: Iterable[Delta]) -> list[Delta]:
    """Join a stream into one whole delta for each choice, in their order."""
    wholes: dict[int, Delta] = {}
    for delta in deltas:
        if delta.index not in wholes:
            wholes[delta.index] = Delta(delta.index)
        wholes[delta.index].extend(delta)
    return [wholes[index] for index in sorted(wholes)]


def round_fields(record: RoundRecord) -> dict[str, Any]:
    """A round as replies show it."""
    return {
        "drafter": record.drafter,
        "num_drafted": record.num_drafted,
        "num_accepted": record.num_accepted,
        "draft_ms": 1e3 * record.draft_s,
        "link_ms": 1e3 * record.link_s,
        "verify_ms": 1e3 * record.verify_s,
        "is_probe": record.is_probe,
    }

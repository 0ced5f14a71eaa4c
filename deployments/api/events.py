"""The stream that both APIs translate: what one choice gained in one round."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from specdec_core.control.stats import SpeculationSummary
from specdec_core.request import RoundRecord
from specdec_core.settings import DrafterName
from specdec_core.text.reply import ToolCall


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
class Position:
    """The log-probabilities at one position."""

    token: Logprob
    top: list[Logprob]
    text_offset: int


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class RequestMetrics(TypedDict):
    time_to_first_token_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float
    prefill_tokens_per_second: float | None  # None where there was nothing to time
    decode_tokens_per_second: float | None
    speculative_decoding: SpeculationSummary


@dataclass(kw_only=True, slots=True)
class Delta:
    index: int  # of the choice
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    logprobs: list[Position] = field(default_factory=list)  # with `echo`, the prompt's come first
    rounds: list[RoundRecord] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    # Of the whole request:
    usage: Usage = field(default_factory=Usage)  # so far
    metrics: RequestMetrics | None = None  # on its last delta only

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.rounds += later.rounds
        self.finish_reason, self.usage, self.metrics = later.finish_reason, later.usage, later.metrics

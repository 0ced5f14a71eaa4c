"""The stream that every API translates, and the figures on a request's last delta."""

from typing import TypedDict

from specdec_core.control.stats import SpeculationSummary
from specdec_core.text.calls import ToolCall
from specdec_core.text.deltas import Delta, Logprob, Position, Token, Usage, merge

__all__ = ["Delta", "Logprob", "Position", "RequestMetrics", "Token", "ToolCall", "Usage", "merge"]


class RequestMetrics(TypedDict):
    time_to_first_token_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float
    prefill_tokens_per_second: float | None  # None where there was nothing to time
    decode_tokens_per_second: float | None
    speculative_decoding: SpeculationSummary

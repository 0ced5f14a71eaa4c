"""The stream that every API translates, and the figures on a request's last delta."""

from specdec_core.meter import RequestMetrics
from specdec_core.text.calls import ToolCall
from specdec_core.text.deltas import Delta, Logprob, Position, Token, Usage, merge

__all__ = ["Delta", "Logprob", "Position", "RequestMetrics", "Token", "ToolCall", "Usage", "merge"]

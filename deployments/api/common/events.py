"""The stream that every API translates, and the figures on a request's last delta."""

from specdec_core.frontend.deltas import Delta, Logprob, Position, Token, Usage, merge
from specdec_core.frontend.meter import RequestMetrics
from specdec_core.text.tools.calls import ToolCall

__all__ = ["Delta", "Logprob", "Position", "RequestMetrics", "Token", "ToolCall", "Usage", "merge"]

"""The interface between the APIs and whatever runs the model."""

from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from specdec_core.frontend.deltas import Usage
from specdec_core.request import SequenceRequest, SequenceUpdate

# How a request ended, as its log line and the `outcome` label of the metrics say it.
RequestOutcome = Literal[
    "ok", "cancelled", "deadline", "invalid", "unauthorized", "not_found", "overloaded", "unavailable", "error"
]


@dataclass(frozen=True, kw_only=True, slots=True)
class FinishedRequest:
    """How one request ended. Counts are over all its choices, and 0 for one that was refused."""

    outcome: RequestOutcome
    usage: Usage
    total_s: float
    time_to_first_token_s: float | None  # None: no token came
    time_per_token_s: float | None  # after the first; None: there was no second


class Backend(Protocol):
    """Expected failures are raised as the errors of `specdec_core.errors`."""

    def admit(self) -> AbstractContextManager[None]:
        """Hold a place while a request is tokenised. With none left, entering raises `Overloaded`."""

    def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        """Yield updates up to one with a finish reason. Closing or cancelling it aborts the sequence."""

    async def is_ready(self) -> bool: ...

    def explain_wait(self) -> str:
        """Why it is not ready. Callers with no key see this."""

    async def speculation_status(self) -> dict[str, Any]: ...

    async def update_speculation(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Change these fields of `SpeculationSettings`, and return the status once the targets use them."""

    async def render_metrics(self) -> bytes:
        """In Prometheus' text format."""

    def record(self, finished: FinishedRequest) -> None: ...

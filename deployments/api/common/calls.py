"""Records each call on either API: one log line, one count, and a trace if traces are on.

All of it is made when the call ends, so a streamed token costs nothing here.
"""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from deployments.api.common.backend import FinishedRequest, RequestOutcome
from specdec_core.frontend.meter import Meter

MAX_FIELD_CHARS = 200  # a caller chooses the id, the path and the name of a bad field
TIMEOUT_ROUNDING = 0.02  # gRPC rounds a timeout up to three figures
TRANSIT_S = 0.05  # the client's clock began to run before the call got here

# Under Serve's logger, so that lines go to the replica's log file and follow Serve's `logging_config`.
logger = logging.getLogger("ray.serve.specdec.requests")

_current: ContextVar["Call | None"] = ContextVar("call", default=None)


@dataclass(kw_only=True, slots=True)
class Call:
    """One call on either API. It holds no text of the request or of its answer."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    api: str = ""  # "http" or "grpc"
    route: str = ""  # such as "POST /v1/completions" or "Generate"
    caller: str = ""  # a digest of the caller's key, or "" if it needed none
    is_operator: bool = False
    num_bytes: int = 0  # of its body or message
    is_poll: bool = False  # of a route that monitors read every few seconds
    is_health_check: bool = False  # neither logged nor counted
    arrival_s: float = field(default_factory=time.monotonic)
    deadline_s: float | None = None  # on the same clock
    status: int | str | None = None  # HTTP's code or gRPC's name for it, once one is sent
    outcome: RequestOutcome | None = None
    details: dict[str, str] = field(default_factory=dict)
    meter: Meter | None = None  # once a request to generate has passed validation
    counted: FinishedRequest | None = None

    def set_timeout(self, timeout_s: float) -> None:
        """Set the deadline to the soonest that a client with this timeout may give up."""
        self.deadline_s = self.arrival_s + timeout_s * (1 - TIMEOUT_ROUNDING) - TRANSIT_S

    def final_outcome(self) -> RequestOutcome:
        """How the call ended. Serve cancels one whose deadline has passed just as it does one whose client has left."""
        is_late = self.deadline_s is not None and time.monotonic() >= self.deadline_s
        return self.outcome or ("deadline" if is_late else "cancelled")


def current_call() -> Call:
    """The call that this task serves. Outside any call, a blank one that nobody reads."""
    return _current.get() or Call()


def new_reply_id(prefix: str) -> str:
    """An id for the body of a reply. The call's log line holds it too, as a client often keeps no other."""
    current_call().details["reply_id"] = reply_id = f"{prefix}{uuid.uuid4().hex}"
    return reply_id


class CallLog:
    def __init__(self, record: Callable[[FinishedRequest], None], otlp_endpoint: str | None = None) -> None:
        self._record = record
        self._traces = None
        if otlp_endpoint:
            # Imported here, so that a service without traces does not load OpenTelemetry.
            from deployments.api.common.traces import Traces

            self._traces = Traces(otlp_endpoint)

    @contextmanager
    def recording(self, call: Call, headers: Mapping[str, str]) -> Iterator[None]:
        """Make this the current call, and record it when the block ends."""
        _current.set(call)  # never reset: each call has a task of its own, and another task may close a generator
        try:
            yield
        except Exception:
            call.outcome = "error"
            raise
        finally:
            if not call.is_health_check:
                self._finish(call, headers)

    def count(self, call: Call) -> None:
        """Count the call in the metrics, once: both the generation and the call around it end here, in either order."""
        if call.counted is None:
            meter = call.meter or Meter([], call.arrival_s)
            call.counted = FinishedRequest(
                outcome=call.final_outcome(),
                usage=meter.usage,
                total_s=time.monotonic() - call.arrival_s,
                time_to_first_token_s=meter.time_to_first_token_s,
                time_per_token_s=meter.time_per_token_s,
            )
            self._record(call.counted)

    async def close(self) -> None:
        """Send the traces that still wait."""
        if self._traces:
            await asyncio.to_thread(self._traces.close)

    def _finish(self, call: Call, headers: Mapping[str, str]) -> None:
        call.outcome = call.final_outcome()
        if call.meter or call.outcome != "ok":
            self.count(call)
        fields = _fields(call)
        if call.is_poll and call.outcome == "ok":
            return logger.debug(json.dumps(fields))
        if self._traces:
            fields["trace_id"] = self._traces.add(call.route, fields, headers)
        logger.info(json.dumps(fields))  # ASCII on one line, whatever a caller put in a field


def _fields(call: Call) -> dict[str, Any]:
    fields = {"id": call.id, "api": call.api, "route": call.route, "status": call.status, "outcome": call.outcome}
    figures = {"total_ms": 1e3 * (time.monotonic() - call.arrival_s)} | (call.meter.summary() if call.meter else {})
    return {
        name: value[:MAX_FIELD_CHARS] if isinstance(value, str) else round(value, 1)
        for name, value in (fields | call.details | figures).items()
        if value is not None
    }

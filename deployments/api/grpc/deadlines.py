"""Passes a gRPC call's deadline on as metadata, which is all of a call's context that reaches a gateway.

Serve's proxy loads this module, so it imports little.
"""

import time
from typing import Any

DEADLINE_KEY = "specdec-deadline"  # in seconds since the epoch


class ContextWithDeadline:
    """gRPC's context, with the deadline in its metadata."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._peer: str = context.peer()
        self._metadata = list(context.invocation_metadata())
        if (timeout_s := context.time_remaining()) is not None:
            self._metadata += [(DEADLINE_KEY, str(time.time() + timeout_s))]

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return self._metadata

    def peer(self) -> str:
        """Serve asks again after a cancel. gRPC has freed the call by then, and its own answer is a segfault."""
        return self._peer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

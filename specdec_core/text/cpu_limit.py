"""A limit on the processor time of work whose size a caller decides, such as rendering a template."""

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator

from specdec_core.errors import InvalidRequest

_deadline = contextvars.ContextVar("deadline", default=math.inf)  # on the thread's own clock, which load does not move


class TooCostly(InvalidRequest):
    """A request would take too much time or memory to prepare."""


class _DeadlinePassed(BaseException):
    """Not an `Exception`, so that code that tolerates a failing template or schema lets it through."""


@contextlib.contextmanager
def cpu_limit(seconds: float, work: str, field: str) -> Iterator[None]:
    """Raise `TooCostly` if `check_cpu_time` is called in the block after that much processor time."""
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    except _DeadlinePassed:
        raise TooCostly(f"{work} takes more than the limit of {seconds:g} s of processor time", field) from None
    finally:
        _deadline.reset(token)


def check_cpu_time(needed_seconds: float = 0.0) -> None:
    """Stop the work if its time is up, or if less is left than a step that cannot be interrupted may need."""
    if time.thread_time() + needed_seconds > _deadline.get():
        raise _DeadlinePassed


def charge_cpu_time(seconds: float) -> None:
    """Count the time of a child process."""
    _deadline.set(_deadline.get() - seconds)

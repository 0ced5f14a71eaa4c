"""The thread that owns a model, so that a forward never blocks the event loop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from specdec_core.errors import Unavailable

logger = logging.getLogger(__name__)
T = TypeVar("T")


class ModelThread:
    """Alternates between submitted calls and `step`, and sleeps once `step` returns False until the next call."""

    def __init__(self, name: str, step: Callable[[], bool], on_exit: Callable[[], None] = lambda: None) -> None:
        self._step = step
        self._on_exit = on_exit
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # so that no call enters the inbox after it was emptied for the last time
        self._is_open = True
        self._busy_since: float | None = None
        self._loaded: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._is_open and self._thread.is_alive()

    @property
    def stalled_s(self) -> float:
        """How long the current step has run: 0 when idle."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    async def start(self, load: Callable[[], None]) -> None:
        """Run `load` on the thread, as the first call. If it raises, the thread ends."""
        self._inbox.put((load, self._loaded))
        self._thread.start()
        await asyncio.wrap_future(self._loaded)

    def submit(self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        """Run `function` between two steps. Any thread may ask."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._lock:
            if self._is_open:
                self._inbox.put((function, future))
            else:
                future.set_exception(Unavailable("the replica has stopped"))
        return future

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(function))

    def wake(self) -> None:
        self.submit(lambda: None)

    async def stop(self) -> None:
        """Wait for the current step, but not for a load, which may be a download of many minutes."""
        self.submit(self._close)
        if self._loaded.done() and self._thread.is_alive():
            await asyncio.to_thread(self._thread.join)

    def _close(self) -> None:
        with self._lock:
            self._is_open = False

    def _run(self) -> None:
        try:
            if _settle(*self._inbox.get()):
                self._serve()
        except Exception:
            logger.exception("The thread %s has died", self._thread.name)
        finally:
            self._close()
            while not self._inbox.empty():
                with contextlib.suppress(concurrent.futures.InvalidStateError):
                    self._inbox.get()[1].set_exception(Unavailable("the replica has stopped"))
            self._on_exit()

    def _serve(self) -> None:
        while self._is_open:
            self._busy_since = time.monotonic()
            if not self._step():
                self._busy_since = None
                _settle(*self._inbox.get())
            for _ in range(self._inbox.qsize()):  # not until empty, or a flood of calls would starve the steps
                _settle(*self._inbox.get())


def _settle(function: Callable[[], T], future: concurrent.futures.Future[T]) -> bool:
    if not future.set_running_or_notify_cancel():
        return False
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
        return False
    return True

"""What the commands write to stderr. Stdout is kept for results."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from deployments.local.run import RunningService
    from deployments.settings.config import ServiceConfig

# Messages quote paths and model names, which must not be read as markup or broken across lines.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

TICK_S = 1.0
LINE_PERIOD_S = 15.0  # where there is no terminal to redraw


class TerminalProgress:
    """What is being waited for and for how long: a spinner on a terminal, and lines elsewhere.

    Downloads draw their own bars above it.
    """

    def __init__(self) -> None:
        self._status = console.status("")
        self._step = ""
        self._since_s = self._shown_s = time.monotonic()
        self._has_ended = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "TerminalProgress":
        self._status.start()
        self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._clock.join()
        self._status.stop()

    def step(self, message: str) -> None:
        if message == self._step:
            return
        if message.split()[:1] != self._step.split()[:1]:  # "Loading B" after "Loading A, B" is the same wait
            self._since_s = time.monotonic()
        self._step, self._shown_s = message, time.monotonic()
        self._status.update(Text(message))
        if not console.is_terminal:
            console.print(message)

    def note(self, message: str) -> None:
        console.print(message)

    def _tick(self) -> None:
        while not self._has_ended.wait(TICK_S):
            now_s = time.monotonic()
            line = f"{self._step} ({now_s - self._since_s:.0f} s)"
            self._status.update(Text(line))
            if not console.is_terminal and now_s - self._shown_s >= LINE_PERIOD_S:
                self._shown_s = now_s
                console.print(line)


@contextmanager
def started_service(config: "ServiceConfig", ray_address: str | None = None) -> Iterator["RunningService"]:
    """`run_service`, with its progress shown."""
    from deployments.local.run import run_service

    with ExitStack() as stack:
        with TerminalProgress() as progress:
            service = stack.enter_context(run_service(config, ray_address=ray_address, progress=progress))
        yield service

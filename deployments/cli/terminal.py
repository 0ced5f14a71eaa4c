"""What the commands write to stderr. Stdout is kept for results."""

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


class TerminalProgress:
    """A spinner on a terminal, and a line for each step elsewhere. Downloads draw their own bars above it."""

    def __init__(self) -> None:
        self._status = console.status("")
        self._step = ""

    def __enter__(self) -> "TerminalProgress":
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def step(self, message: str) -> None:
        if message != self._step and not console.is_terminal:
            console.print(message)
        self._step = message
        self._status.update(Text(message))

    def note(self, message: str) -> None:
        console.print(message)


@contextmanager
def started_service(config: "ServiceConfig", ray_address: str | None = None) -> Iterator["RunningService"]:
    """`run_service`, with its progress shown."""
    from deployments.local.run import run_service

    with ExitStack() as stack:
        with TerminalProgress() as progress:
            service = stack.enter_context(run_service(config, ray_address=ray_address, progress=progress))
        yield service

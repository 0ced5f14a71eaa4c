"""What the commands write to stderr. Stdout is kept for results."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from specdec_core.errors import Unavailable

if TYPE_CHECKING:
    from deployments.local.service import RunningService
    from deployments.settings.config import ServiceConfig

# Messages quote paths and model names, which must not be read as markup or broken across lines.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

TICK_S = 1.0
LINE_PERIOD_S = 15.0  # where there is no terminal to redraw

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, by which a model or a server could send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class TerminalProgress:
    """What is being waited for and for how long: a spinner on a terminal, and lines elsewhere.

    Downloads draw their own bars above it.
    """

    def __init__(self) -> None:
        self._status = console.status("")
        self.notes: set[str] = set()  # shown so far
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

    def update(self, message: str) -> None:
        """Reword the current step. Where there is no terminal, it is shown with the next periodic line."""
        self._step = message
        self._status.update(Text(message))

    def note(self, message: str) -> None:
        self.notes.add(message)
        console.print(message)

    def _tick(self) -> None:
        while not self._has_ended.wait(TICK_S):
            now_s = time.monotonic()
            line = f"{self._step} ({now_s - self._since_s:.0f} s)"
            self._status.update(Text(line))
            if not console.is_terminal and now_s - self._shown_s >= LINE_PERIOD_S:
                self._shown_s = now_s
                console.print(line)


class ReplicaNotes:
    """Prints what the replicas noted at load, and each change in the state of a target's link to its draft."""

    def __init__(self) -> None:
        self.shown: set[str] = set()
        self._link_faults: dict[str, str | None] = {}  # by replica

    def show_new(self, replicas: list[dict[str, Any]]) -> None:
        for replica in replicas:
            for note in replica["notes"]:
                if note not in self.shown:
                    self.shown.add(note)
                    console.print(printable(note), style="yellow")
            if link := replica.get("link"):
                self._show_link(replica["id"], link)

    def _show_link(self, replica_id: str, link: dict[str, Any]) -> None:
        fault, earlier = link_fault(link), self._link_faults.get(replica_id)
        if fault and fault != earlier:
            console.print(f"Warning: {printable(fault)}", style="yellow")
        elif earlier and link["state"] == "up":
            console.print(f"The link to the draft at {link['address']} is up.", style="green")
        if fault or link["state"] == "up":
            self._link_faults[replica_id] = fault


def link_fault(link: dict[str, Any]) -> str | None:
    """Why a target has no draft on this link. None if it has, or if its first try has not ended."""
    if link["state"] != "refused" and not (link["state"] == "connecting" and link["detail"]):
        return None
    draft = f"the draft at {link['address']}" if link["address"] else "the draft"
    problem = "refuses this target" if link["state"] == "refused" else "cannot be reached"
    cause = f" ({link['detail']})" if link["detail"] else ""
    return f"{draft} {problem}{cause}. Answers come without it until it is back."


@contextmanager
def started_service(
    config: "ServiceConfig", ray_address: str | None = None, notes: ReplicaNotes | None = None
) -> Iterator["RunningService"]:
    """`run_service`, with its progress and its replicas' notes shown."""
    from deployments.local.run import run_service

    notes = notes or ReplicaNotes()
    with ExitStack() as stack:
        with TerminalProgress() as progress:
            service = stack.enter_context(run_service(config, ray_address=ray_address, progress=progress))
        notes.shown |= progress.notes
        notes.show_new(service.replicas())
        try:
            yield service
        except Unavailable:
            service.replicas()  # which raises the cause, if the service has failed
            raise

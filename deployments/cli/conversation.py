"""The turns of `specdec chat`, and the line editor that they are typed in."""

import secrets
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from deployments.cli.answer import AnswerPrinter
from deployments.cli.connection import Connection, NotHttp
from deployments.cli.terminal import console, printable
from specdec_core.errors import SpecdecError

HELP = """\
Enter sends. Alt-Enter starts a new line. Up recalls earlier turns, and Ctrl-R searches them.
Ctrl-C stops an answer.
  /system TEXT  set the system prompt, or with no text remove it
  /clear        forget the conversation
  /bye          leave, as Ctrl-D does"""


class Conversation:
    def __init__(self, connection: Connection, system: str | None, options: dict[str, Any]) -> None:
        self._connection = connection
        self._system = system
        # The key lets earlier turns serve as guesses, and the oldest turns go when the context is full.
        self._options = options | {"prompt_cache_key": secrets.token_hex(16), "truncation": "auto"}
        self._turns: list[dict[str, str]] = []

    def answer_each(self, lines: Iterable[str]) -> None:
        for line in filter(str.strip, lines):
            self._answer(line.strip())

    def talk(self, state_dir: str) -> None:
        """Read turns from the terminal until the user leaves. A turn that fails is reported, and can be sent again."""
        with suppress(NotHttp):
            console.print(f"Chatting with {printable(self._connection.model_name())}.", style="bold")
        console.print("/help lists the commands. Ctrl-D leaves.", style="dim")
        bindings = KeyBindings()
        bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session = PromptSession[str](">>> ", history=_history(state_dir), key_bindings=bindings)
        while True:
            try:
                self._handle(session.prompt().strip())
            except EOFError:
                return
            except KeyboardInterrupt:
                pass
            except SpecdecError as error:
                console.print(f"Error: {printable(str(error))}", style="red")

    def _handle(self, line: str) -> None:
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/bye" | "/exit" | "/quit"]:
                raise EOFError
            case ["/help" | "/?"]:
                console.print(HELP)
            case ["/clear"]:
                self._turns.clear()
                console.print("The conversation is forgotten.", style="dim")
            case ["/system", *text]:
                self._system = "".join(text)
                console.print(f"The system prompt is {'set' if text else 'removed'}.", style="dim")
            case [word] if word.startswith("/") and word[1:].isalpha():
                console.print(f"There is no command {word}. /help lists them.", style="yellow")
            case _:
                self._answer(line)

    def _answer(self, text: str) -> None:
        """Send one turn and show the answer. One that is stopped stays in the conversation as far as it came."""
        system = [{"role": "system", "content": self._system}] if self._system else []
        question, answer = {"role": "user", "content": text}, AnswerPrinter()
        try:
            with closing(self._connection.stream([*system, *self._turns, question], self._options)) as chunks:
                answer.show(chunks)
        except KeyboardInterrupt:
            console.print("Stopped.", style="dim")
            raise
        finally:
            if answer.text or answer.metrics:
                self._turns += [question, {"role": "assistant", "content": answer.text}]
        console.print(answer.figures(self._plain_tokens_per_s()), style="dim")

    def _plain_tokens_per_s(self) -> float | None:
        """The controller's estimate, where the service shows it to this caller."""
        try:
            pairs = self._connection.status()["pairs"]
        except SpecdecError:
            return None
        costs_ms = [pair["cost_by_width"][0]["verify_ms"] for pair in pairs]
        return 1e3 * len(costs_ms) / sum(costs_ms) if sum(costs_ms) else None


def _history(state_dir: str) -> History:
    path = Path(state_dir, "chat_history").expanduser()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        console.print(f"What you type will not be kept in {path}: {error.strerror}", style="yellow")
        return InMemoryHistory()
    return FileHistory(path)

"""The `specdec` command. Each subcommand imports what is slow inside its function, so that `--help` is quick."""

import importlib
import os
import signal
import sys
from importlib.metadata import version
from types import FrameType
from typing import Annotated

import typer

from deployments.cli.terminal import console, printable
from specdec_core.errors import SpecdecError

COMMANDS = ["generate", "chat", "batch", "serve", "draft", "status", "check", "profile", "cluster-env"]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in COMMANDS:
    app.command(name)(importlib.import_module(f"{__name__}.{name.replace('-', '_')}").command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"specdec {version('specdec')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Serve a language model faster with speculative decoding, and get the same output."""


def _unwind(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _unwind)  # so that it cleans up as Ctrl-C does
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app()
    except SpecdecError as error:
        console.print(f"Error: {printable(str(error))}", style="red")
        sys.exit(1)
    except SystemExit as leaving:
        if leaving.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            # All is cleaned up, but a model's thread may still be loading, and would abort Python's own shutdown.
            sys.stdout.flush()
            os._exit(int(leaving.code))
        raise

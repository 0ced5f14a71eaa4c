"""specdec batch"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from deployments.cli import flags
from deployments.cli.terminal import LINE_PERIOD_S, console, printable

if TYPE_CHECKING:
    from deployments.batch.requests import Line
    from deployments.batch.results import OutputFile


def command(
    file: Annotated[
        Path, Argument(metavar="IN.jsonl", help="One request on each line, in OpenAI's batch format, or prompts.")
    ],
    out: Annotated[Path, Option(metavar="OUT.jsonl", help="The answers. Those that it already holds are kept.")],
    server: flags.Server = None,
    target: flags.Target = None,
    draft: flags.Draft = None,
    quantization: flags.TargetQuantization = None,
    tensor_parallel: flags.TensorParallel = None,
    context_length: flags.ContextLength = None,
    threads: flags.Threads = None,
    kv_dtype: flags.TargetKvDtype = None,
    chat_template: flags.ChatTemplate = None,
    config: flags.ConfigFile = None,
    runtime: flags.OwnRuntime = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that the requests use for the model. Repeatable.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=512, help="Requests under way at once.")] = 64,
) -> None:
    """Answer a file of requests. A run that was stopped goes on where it was."""
    settings = flags.private_config_from(locals())
    import asyncio

    from deployments.batch.requests import BadLine, BatchRequest
    from deployments.batch.results import OutputFile
    from deployments.batch.send import send_all
    from deployments.batch.target import BatchTarget
    from deployments.cli.connection import Connection, connect

    lines = _read_input(file)
    if settings:
        answering = BatchTarget.from_config(settings)
    else:
        with Connection(str(server)) as connection:
            answering = BatchTarget.from_service(connection.models(), connection.status()["replicas"])
    with OutputFile(out, lines, answering) as results:
        num_kept = len(results)
        for line in lines:
            if isinstance(line, BadLine):
                results.add_bad_line(line)
        if pending := [line for line in lines if isinstance(line, BatchRequest) and line not in results]:
            with connect(server, settings) as connection, _progress(results, len(lines)) as show:
                options = connection.http_options
                asyncio.run(send_all(pending, results, http_options=options, concurrency=concurrency, on_result=show))
        results.put_in_order()
    _summarise(results, num_kept, file, out)
    if len(results.failures) == len(lines):
        raise Exit(1)


def _read_input(file: Path) -> "Sequence[Line]":
    """Requests in OpenAI's batch format, or else prompts in any form that `check` and `profile` take."""
    from deployments.batch.requests import chat_requests, is_batch_format, read_requests
    from deployments.profile.prompts import read_prompts

    if is_batch_format(file):
        return read_requests(file)
    return chat_requests(prompt.messages for prompt in read_prompts(file))


@contextmanager
def _progress(results: "OutputFile", total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line now and then elsewhere."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}, time left"), TimeRemainingColumn())
    bar = Progress(
        *columns, console=console, transient=True, speed_estimate_period=600, disable=not console.is_terminal
    )
    task = bar.add_task("", total=total, completed=len(results))
    shown_s = -LINE_PERIOD_S

    def show() -> None:
        nonlocal shown_s
        failed = f"{len(results.failures)} failed"
        bar.update(task, completed=len(results), description=failed)
        if not console.is_terminal and time.monotonic() - shown_s >= LINE_PERIOD_S:
            shown_s = time.monotonic()
            console.print(f"{len(results)}/{total} done, {failed}")

    with bar:
        show()
        yield show


def _summarise(results: "OutputFile", num_kept: int, file: Path, out: Path) -> None:
    kept = f" ({num_kept} by an earlier run)" if num_kept else ""
    console.print(f"{out}: {len(results) - len(results.failures)} answered{kept}, {len(results.failures)} failed")
    if results.failures:
        number, problem = min(results.failures.items())
        console.print(f"The first that failed is {file}:{number}: {printable(problem)}", style="yellow")

"""specdec batch"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from deployments.cli.flags import Draft, Target, TargetQuantization
from deployments.cli.terminal import LINE_PERIOD_S, console, started_service
from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from deployments.batch.results import Results


def command(
    file: Annotated[Path, Argument(metavar="IN.jsonl", help="One request on each line, in OpenAI's batch format.")],
    out: Annotated[Path, Option(metavar="OUT.jsonl", help="The answers. Those that it already holds are kept.")],
    url: Annotated[
        str | None, Option(help="The HTTP address of a running service. Without it, one is started.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="The config of the service that is started.")] = None,
    target: Target = None,
    draft: Draft = None,
    quantization: TargetQuantization = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that the requests use for the model. Repeatable.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=512, help="Requests under way at once.")] = 64,
) -> None:
    """Answer a file of requests. A run that was stopped goes on where it was."""
    import asyncio

    from deployments.batch.requests import BadLine, Request, read_requests
    from deployments.batch.results import Results
    from deployments.batch.send import ask_target, send_all
    from deployments.batch.target import BatchTarget
    from deployments.settings.api import api_keys_from_environment
    from deployments.settings.config import load_config

    if url and (config or target or draft or quantization or served_model_name):
        raise ConfigError("--url has its own models; leave out --config and the flags that describe a model")
    flags: dict[str, object] = {"target.model": target, "target.quantization": quantization, "draft.model": draft}
    flags |= {"served_model_name": served_model_name or None, "host": "127.0.0.1", "http_port": 0, "grpc_port": 0}
    settings = None if url else load_config(config, flags)
    lines = read_requests(file)
    key = settings.client_key if settings else next(iter(api_keys_from_environment()), None)
    answering = BatchTarget.from_config(settings) if settings else asyncio.run(ask_target(str(url), key))
    with Results(out, lines, answering) as results, ExitStack() as stack:
        num_kept = len(results)
        for line in lines:
            if isinstance(line, BadLine):
                results.add_bad_line(line)
        if pending := [line for line in lines if isinstance(line, Request) and line not in results]:
            address = stack.enter_context(started_service(settings)).http_url if settings else str(url)
            with _progress(results, len(lines)) as show:
                sent = send_all(pending, results, url=address, api_key=key, concurrency=concurrency, on_result=show)
                asyncio.run(sent)
        results.put_in_order()
    _summarise(results, num_kept, file, out)


@contextmanager
def _progress(results: "Results", total: int) -> Iterator[Callable[[], None]]:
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


def _summarise(results: "Results", num_kept: int, file: Path, out: Path) -> None:
    kept = f" ({num_kept} by an earlier run)" if num_kept else ""
    console.print(f"{out}: {len(results) - len(results.failures)} answered{kept}, {len(results.failures)} failed")
    if results.failures:
        number, problem = min(results.failures.items())
        printable = "".join(
            char if char.isprintable() else ascii(char)[1:-1] for char in problem
        )  # it may quote a line
        console.print(f"The first that failed is {file}:{number}: {printable}", style="yellow")

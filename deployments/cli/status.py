"""specdec status"""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from rich import box
from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from typer import Option

from deployments.cli.terminal import link_fault, printable

NUM_SHOWN = 8  # positions and depths; more do not fit a terminal, and --json has them


def command(
    server: Annotated[
        str,
        Option("--server", "--url", metavar="URL", help="As `serve` prints it. The key is read from SPECDEC_API_KEY."),
    ] = "http://127.0.0.1:8000",
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """Show what a running service has measured, and why it chose its depth."""
    from deployments.cli.connection import Connection

    with Connection(server) as connection:
        status = connection.status()
    if as_json:
        print(json.dumps(status, indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for part in render(status):
        console.print(part)


def render(status: dict[str, Any]) -> Iterator[RenderableType]:
    from specdec_core.models.files import format_bytes

    yield f"Policy: {status['settings']['policy']}"
    if status["replicas"]:
        columns = ("role", "id", "model", "dtype", "quantization", "num_sequences", "num_queued")
        rows = [[str(replica.get(column, "-")) for column in columns] for replica in status["replicas"]]
        yield _table(["Replica", "Id", "Model", "Dtype", "Quantisation", "Sequences", "Queued"], rows)
    for replica in status["replicas"]:
        yield from (
            Text(f"Note from {replica['id']}: {printable(note)}", style="yellow") for note in replica.get("notes", ())
        )
        if "link" in replica and (fault := link_fault(replica["link"])):
            yield Text(f"Warning from {replica['id']}: {printable(fault)}", style="yellow")
        if experts := replica.get("experts"):
            rate = experts["num_hits"] / max(1, experts["num_hits"] + experts["num_misses"])
            held, budget, read = (format_bytes(experts[key]) for key in ("bytes_held", "budget_bytes", "bytes_read"))
            yield f"Experts of {replica['id']}: {rate:.0%} found in memory, {held} of {budget} held, {read} read"
    if not status["pairs"]:
        is_hidden = not status.get("is_operator", True)
        yield "No measurements are shown to this key." if is_hidden else "No target has reported yet."
    for pair in status["pairs"]:
        yield from _render_pair(pair, is_automatic=status["settings"]["policy"] == "auto")


def _render_pair(pair: dict[str, Any], *, is_automatic: bool) -> Iterator[RenderableType]:
    link = (
        "no draft link" if pair["link_ms"] is None else f"link to {pair['link'] or 'a draft'} {pair['link_ms']:.1f} ms"
    )
    yield f"Target {pair['target_id']}: batch of {pair['num_sequences']}, {link}, policy {pair['policy_version']}"
    yield Text(pair["reason"], style="bold")
    yield _describe_recent(pair["recent"])
    if is_automatic:
        yield f"Deepest draft, by batch size from 1: {' '.join(map(str, pair['policy']['depth_by_batch_size']))}"
    yield from _render_policy(pair["policy"], pair["hit_rate"])
    yield "\nVerify ms, by width"
    costs = [Text(f"{cost['width']:>3}: {cost['verify_ms']:<6.1f}") for cost in pair["cost_by_width"]]
    yield Padding(Columns(costs), (0, 0, 1, 0))
    for name, drafter in pair["drafters"].items():
        times = f"{drafter['step_ms']:.1f} ms a step, {drafter['catch_up_ms']:.2f} ms a token to catch up, "
        probes = f"probe interval {drafter['probe_interval_s']:.0f} s"
        yield f"Drafter {name}: {times if drafter['step_ms'] else ''}{probes}"
        acceptance = ["", *(f"{rate:.0%}" for rate in drafter["acceptance_by_position"][:NUM_SHOWN])]
        speeds = [f"{speed:.1f}" for speed in drafter["tokens_per_s_by_depth"][: NUM_SHOWN + 1]]
        rows = [
            ["Accepted, by match" if name == "ngram" else "Accepted, by position", *acceptance],
            ["Tokens/s, by depth", *speeds],
        ]
        yield _table(["", *map(str, range(NUM_SHOWN + 1))], rows)


def _describe_recent(recent: dict[str, Any]) -> str:
    if not recent["num_rounds"]:
        return "No rounds have run under these settings."
    if not recent["num_drafted"]:
        return f"The last {recent['num_rounds']} rounds drafted nothing."
    return (
        "The last {num_rounds} rounds drafted {mean_depth:.1f} tokens on average, and nothing in {num_plain_rounds} "
        "of them. {num_accepted} of {num_drafted} guesses were accepted."
    ).format(**recent)


def _render_policy(policy: dict[str, Any], hit_rate: float | None) -> Iterator[RenderableType]:
    if ahead := policy["ahead"]:
        yield f"The draft runs up to {ahead['num_tokens']} tokens ahead, on {ahead['num_branches']} branches."
    if hit_rate is not None:
        yield f"Guesses that ran ahead were ready in {hit_rate:.0%} of rounds."
    if policy["share"] < 1:
        yield f"This target has {policy['share']:.0%} of a draft that others use too."


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(*headers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row))
    return table

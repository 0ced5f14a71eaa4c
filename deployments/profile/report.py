"""Writes report.md, its charts, and the summary in results.json."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from deployments.profile.charts import draw_charts
from deployments.profile.results import Results, Series
from deployments.profile.summary import Cell, Summary, summarise
from deployments.profile.verdict import as_config, recommend, verdict

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&$~]")
_METHOD = """\
Settings take turns on each prompt, through the HTTP API, with a new cache salt for every request. Decode speed is all
tokens after the first chunk over all time after it. Throughput is all tokens of all streams over the whole time,
prefill included. Ratios are of decode speed with one stream and of throughput with several; their 95% intervals come
from the paired prompts, or the paired batches. Probes and waiting for drafts are shares of the time in rounds. Memory
is the peak of the targets and drafts together since the service started."""


def write_report(results: Results, folder: Path) -> list[Summary]:
    summaries = summarise(results)
    results.save(folder / "results.json", [summary.model_dump(mode="json") for summary in summaries])
    charts = draw_charts(results, summaries, folder)
    blocks = ["# specdec profile", *_verdict(summaries), *(f"![{title}]({name})" for name, title in charts.items())]
    for series, summary in zip(results.series, summaries, strict=True):
        blocks += _scenario(series, summary)
    blocks += _conditions(results)
    (folder / "report.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return summaries


def _verdict(summaries: Sequence[Summary]) -> list[str]:
    headline, *details = map(_escape, verdict(summaries))
    blocks = [f"**{headline}**", *_bullets(details)]
    if chosen := recommend(summaries[0]):
        blocks += ["Settings to use:", f"```yaml\n{as_config(chosen.setting)}\n```"]
    return blocks


def _scenario(series: Series, summary: Summary) -> list[str]:
    blocks = [f"## With {summary.scenario.label}"]
    if summary.error:
        blocks.append(f"**Failed:** {_escape(summary.error)}")
    if not series.turns:
        return blocks
    cells = list(summary.cells.values())
    blocks.append(markdown_table(_speed_row(cell) for cell in cells))
    blocks.append(markdown_table(_drafting_row(cell) for cell in cells if cell.drafting))
    if auto := summary.cells.get("auto"):
        blocks.append(markdown_table(_rival_row(auto, name, summary.best_fixed) for name in auto.over))
    if len(summary.by_category) > 1:
        blocks.append(markdown_table(_category_row(name, cells) for name, cells in summary.by_category.items()))
    notes = [f"**{_escape(c.setting.name)} failed:** {_escape(e)}" for c in cells for e in dict.fromkeys(c.errors)]
    notes += [f"The controller's last word: {_escape(pair['reason'])}" for pair in series.status.get("pairs", ())]
    return [block for block in blocks if block] + _bullets(notes)


def _speed_row(cell: Cell) -> dict[str, object]:
    is_plain = cell.setting.policy == "plain"
    return {
        "Setting": cell.setting.name,
        "Decode, tokens/s": format_number(cell.decode_speed, ".2f"),
        "Throughput, tokens/s": format_number(cell.throughput, ".2f"),
        "Over plain": "failed" if cell.errors and not cell.num_answers else cell.speedup(),
        "First token, s": format_number(cell.first_token_s, ".2f"),
        "Whole request, s": format_number(cell.request_s, ".2f"),
        "Tokens": cell.num_tokens,
        "Equal to plain": None if is_plain else f"{cell.num_equal} of {cell.num_compared}",
    }


def _drafting_row(cell: Cell) -> dict[str, object]:
    drafting = cell.drafting
    assert drafting is not None
    return {
        "Setting": cell.setting.name,
        "Drafter": None if cell.setting.policy == "plain" else cell.setting.drafter or "any",
        "Rounds": drafting.num_rounds,
        "Drafted": drafting.num_drafted,
        "Accepted": drafting.num_accepted,
        "Acceptance": f"{drafting.num_accepted / drafting.num_drafted:.0%}" if drafting.num_drafted else None,
        "Mean depth": f"{drafting.mean_depth:.2f}",
        "Largest": drafting.max_depth,
        "Probes": f"{drafting.probe_share:.1%}",
        "Waiting for drafts": f"{drafting.wait_share:.1%}",
        "Host memory": _gib(cell.peak_host_bytes),
        "GPU memory": _gib(cell.peak_gpu_bytes),
    }


def _rival_row(auto: Cell, name: str, best_fixed: str | None) -> dict[str, object]:
    comparison = auto.over[name]
    return {
        "auto over": f"{name} (best fixed depth)" if name == best_fixed else name,
        "Decode speed": comparison.decode,
        "Throughput": comparison.throughput,
        "Time to first token": comparison.first_token,
    }


def _category_row(category: str, cells: dict[str, Cell]) -> dict[str, object]:
    def speed(cell: Cell) -> str | None:
        ratio = cell.speedup()
        return f"{cell.speed:.1f} ({ratio.value:.2f})" if ratio else format_number(cell.speed, ".1f")

    return {"Tokens/s (over plain)": category} | {name: speed(cell) for name, cell in cells.items()}


def _conditions(results: Results) -> list[str]:
    matrix, machine = results.matrix, results.machine
    replicas = [replica for series in results.series for replica in series.status.get("replicas", ())]
    fields = ("role", "model", "revision", "device", "dtype", "quantization", "kv_dtype", "kernel", "num_threads")
    rows = {tuple(replica.get(name) for name in fields): replica for replica in replicas}
    libraries = ", ".join(f"{name} {version}" for name, version in machine["libraries"].items())
    facts = [
        f"Started {results.started_at}.",
        f"{matrix.num_prompts} prompts, as {'chat turns' if matrix.chat else 'text'}, up to {matrix.max_tokens} new "
        f"tokens, temperature {matrix.temperature:g}, seed {matrix.seed}.",
        f"{machine['platform']}, {machine['num_cpus']} CPUs, {_gib(machine['memory_bytes'])}.",
        f"Python {machine['python']}, {libraries}.",
        *(f"Peer {name}: {url}" for name, url in matrix.peers.items()),
    ]
    table = markdown_table(dict(zip(fields, row, strict=True)) | _kv_size(replica) for row, replica in rows.items())
    return ["## Conditions", *_bullets([_escape(fact) for fact in facts]), *filter(None, [table]), _METHOD]


def _kv_size(replica: dict) -> dict[str, object]:
    kv = replica.get("kv")
    return {"KV bytes a token": kv["page_bytes"] // kv["page_size"] if kv else None}


def markdown_table(rows: Iterable[dict[str, object]]) -> str:
    def line(values: Iterable[object]) -> str:
        return "| " + " | ".join("-" if value is None else _escape(str(value)) for value in values) + " |"

    if not (rows := list(rows)):
        return ""
    return "\n".join([line(rows[0]), "|---" + "|--:" * (len(rows[0]) - 1) + "|", *(line(r.values()) for r in rows)])


def _bullets(lines: Sequence[str]) -> list[str]:
    return ["\n".join(f"- {line}" for line in lines)] if lines else []


def _escape(text: str) -> str:
    """Escape Markdown, since categories, peers' names and servers' errors are plain text."""
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def format_number(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def _gib(num_bytes: int | None) -> str | None:
    return None if num_bytes is None else f"{num_bytes / 2**30:.2f} GiB"

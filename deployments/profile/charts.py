"""The report's charts. One that the run has no data for is left out."""

import itertools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from deployments.profile.matrix import Factor, Scenario
from deployments.profile.results import Results
from deployments.profile.summary import Summary

Colours = dict[str, str]  # by setting, the same in every chart

_STYLE = {
    "font.size": 10,
    "text.parse_math": False,  # a "$" in a category is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ad",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlepad": 12,
    "grid.color": "#e6e8ec",
    "legend.frameon": False,
    "lines.markersize": 5,
}
_FIXED_COLOURS = {"plain": "#8a919e", "auto": "#2456d6", "auto+ahead": "#0b7a4b", "auto+turns": "#b3261e"}
_PALETTE = (
    "#e8a13a",
    "#d1603d",
    "#a8466f",
    "#8f6bc9",
    "#4fb0d9",
    "#2f9c7c",
    "#9ab648",
    "#7a5a3c",
    "#e48fb8",
    "#263238",
)
_MAX_CATEGORIES = 12  # more would be unreadable; the report's table has them all
_MAX_LABELLED_BARS = 60
_FACTORS: dict[Factor, tuple[str, str, Callable[[Scenario], float]]] = {
    "delay": ("link delay", "added round trip, ms", lambda scenario: scenario.link_delay_ms),
    "streams": ("the number of streams", "streams", lambda scenario: scenario.num_streams),
    "context": ("context length", "tokens of context", lambda scenario: scenario.context_tokens),
}


def draw_charts(results: Results, summaries: Sequence[Summary], folder: Path) -> dict[str, str]:
    """Save each chart that has data, and return their titles by file name."""
    names = dict.fromkeys(name for summary in summaries for name in summary.cells if name not in _FIXED_COLOURS)
    colours = dict(zip(names, itertools.cycle(_PALETTE))) | _FIXED_COLOURS
    charts: dict[str, Callable[[Axes], None]] = {
        "speed.png": lambda axes: _speed(axes, summaries[0], colours),
        "link-delay.png": lambda axes: _speedup(axes, summaries, "delay", colours),
        "streams.png": lambda axes: _speedup(axes, summaries, "streams", colours),
        "context.png": lambda axes: _speedup(axes, summaries, "context", colours),
        "cost-by-width.png": lambda axes: _cost_by_width(axes, results),
        "depth-over-time.png": lambda axes: _depth_over_time(axes, summaries, colours),
    }
    titles = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a category in a script that the font lacks
        for name, draw in charts.items():
            (folder / name).unlink(missing_ok=True)
            figure = Figure(figsize=(9, 4), layout="constrained")
            draw(axes := figure.add_subplot())
            if axes.has_data():
                if len(axes.get_legend_handles_labels()[1]) > 1:
                    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
                axes.set_ylim(bottom=0)
                figure.savefig(folder / name, dpi=140)
                titles[name] = axes.get_title("left")
    return titles


def _speed(axes: Axes, summary: Summary, colours: Colours) -> None:
    categories = list(summary.by_category.items())[:_MAX_CATEGORIES]
    groups = [("all prompts", summary.cells), *(categories if len(categories) > 1 else [])]
    names = [name for name, cell in summary.cells.items() if cell.speed]
    for index, name in enumerate(names):
        width = 0.84 / len(names)
        places = [group + (index + 0.5) * width - 0.42 for group in range(len(groups))]
        speeds = [cells[name].speed or 0 for _, cells in groups]
        bars = axes.bar(places, speeds, width * 0.9, color=colours[name], label=name)
        ratios = [cells[name].speedup() for _, cells in groups]
        for place, height, ratio in zip(places, speeds, ratios, strict=True):
            if ratio and ratio.low and ratio.high:  # the speed-up's interval, with plain decoding taken as exact
                axes.vlines(place, height * ratio.low / ratio.value, height * ratio.high / ratio.value, "#263238", lw=1)
        if (num_bars := len(groups) * len(names)) <= _MAX_LABELLED_BARS:
            style = {"color": "white", "fontsize": 7, "rotation": 0 if num_bars <= 20 else 90}
            axes.bar_label(bars, fmt="%.1f", label_type="center", **style)  # type: ignore[arg-type]
    axes.margins(x=0.02, y=0.12)
    axes.set_xticks(range(len(groups)), [textwrap.fill(name.replace("_", " ")[:36], 13) for name, _ in groups])
    axes.tick_params(axis="x", length=0, labelsize=9 if len(groups) < 8 else 6.5)
    measure = "Decode speed" if summary.scenario.num_streams == 1 else "Throughput"
    axes.set(ylabel="tokens a second", title=f"{measure} with {summary.scenario.label}, with 95% intervals")


def _speedup(axes: Axes, summaries: Sequence[Summary], factor: Factor, colours: Colours) -> None:
    subject, unit, value = _FACTORS[factor]
    chosen = sorted((s for s in summaries if s.scenario.factor in (factor, "base")), key=lambda s: value(s.scenario))
    names = dict.fromkeys(n for s in chosen if s.scenario.factor == factor for n, c in s.cells.items() if c.speedup())
    if not names:
        return
    axes.axhline(1, color=colours["plain"], linestyle="--", label="plain")
    top = 1.0
    for index, name in enumerate(names):
        shift = 0.025 * (index - (len(names) - 1) / 2)  # so that no interval hides another
        points = [(x + shift, r) for x, s in enumerate(chosen) if name in s.cells and (r := s.cells[name].speedup())]
        xs, ys = [x for x, _ in points], [ratio.value for _, ratio in points]
        label = name.replace("+ahead", ", ahead on").replace("+turns", ", ahead off")
        axes.plot(xs, ys, "o-", color=colours[name], label=label, linewidth=2.5 if name == "auto" else 1.5)
        lows, highs = [r.low or r.value for _, r in points], [r.high or r.value for _, r in points]
        axes.vlines(xs, lows, highs, color=colours[name], alpha=0.45)
        top = max(top, *ys)
    axes.set_ylim(top=1.3 * top)  # a wide interval must not flatten the lines
    axes.set_xticks(range(len(chosen)), [_tick(summary, factor, value(summary.scenario)) for summary in chosen])
    axes.set(xlabel=unit, ylabel="times plain decoding", title=f"Speed-up against {subject}, with 95% intervals")


def _tick(summary: Summary, factor: Factor, value: float) -> str:
    """Label a tick. A delay is also given in plain forwards, since it matters only against their time."""
    plain = summary.cells.get("plain")
    if factor == "delay" and value and plain and plain.decode_speed:
        return f"{value:g}\n{value / 1000 * plain.decode_speed:.1f} forwards"
    return f"{value:g}" if value or factor != "context" else "as given"


def _cost_by_width(axes: Axes, results: Results) -> None:
    for pair in results.series[0].status.get("pairs", ()):
        if costs := pair["cost_by_width"]:
            widths, times = [cost["width"] for cost in costs], [cost["verify_ms"] for cost in costs]
            axes.plot(
                widths, times, "o-", label=pair["target_id"], color=None if axes.lines else _FIXED_COLOURS["auto"]
            )
            axes.set_ylim(top=max(axes.get_ylim()[1], 1.1 * max(times)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="width: tokens in one forward", ylabel="ms", title="Cost of a target forward by width")


def _depth_over_time(axes: Axes, summaries: Sequence[Summary], colours: Colours) -> None:
    """Every setting that chooses its depth in the first scenario, then automatic depth in the others."""
    dashes = itertools.cycle(("--", ":", "-.", (0, (7, 2)), (0, (5, 1, 1, 1, 1, 1)), (0, (1, 4))))
    for summary in summaries:
        for name, cell in summary.cells.items():
            is_first = summary is summaries[0]
            if cell.drafting and (name == "auto" or (is_first and cell.setting.policy in ("auto", "ladder"))):
                depths = cell.drafting.depth_over_time
                places = [100 * (index + 0.5) / len(depths) for index in range(len(depths))]
                style = {"marker": "o", "linewidth": 2} if is_first else {"linestyle": next(dashes), "alpha": 0.7}
                label = name if is_first else f"auto, {summary.scenario.label}"
                axes.plot(places, depths, color=colours[name], label=label, clip_on=False, **style)  # type: ignore[arg-type]
    axes.set(xlim=(0, 100), xlabel="share of a request's rounds, %", ylabel="mean depth", title="Depth over time")

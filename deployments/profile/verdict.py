"""What the figures mean: whether speculation pays, which settings to use, and the `--min-speedup` gate."""

from collections.abc import Sequence

from deployments.profile.matrix import Setting
from deployments.profile.ratios import Ratio
from deployments.profile.summary import Cell, Summary, fastest

WIDE_INTERVAL = 1.25  # its top over its bottom


def recommend(summary: Summary) -> Cell | None:
    """Automatic depth, which also follows changes, unless another setting is faster beyond the noise."""
    own = [cell for cell in summary.cells.values() if cell.setting.policy != "peer" and cell.speed]
    auto = summary.cells.get("auto")
    if auto is None or auto.speedup() is None:
        best = fastest(own)
        return summary.cells["plain"] if best and _is_loss(best.speedup()) else best
    better = [cell for cell in own if _is_gain(cell.speedup("auto"))]
    return max(better, key=lambda cell: cell.speed or 0, default=auto)


def verdict(summaries: Sequence[Summary]) -> list[str]:
    """Plain sentences, the answer first."""
    first = summaries[0]
    sentences = [_headline(first)]
    sentences += [
        f"With {each.scenario.label}, auto runs at {ratio} times plain decoding."
        for each in summaries[1:]
        if "auto" in each.cells and (ratio := each.cells["auto"].speedup())
    ]
    if chosen := recommend(first) or first.cells.get("plain"):
        sentences += [
            f"Against {name}, {chosen.setting.name} runs at {ratio} times its speed."
            for name, cell in first.cells.items()
            if cell.setting.policy == "peer" and (ratio := chosen.speedup(name))
        ]
    return sentences + _cautions(summaries)


def as_config(setting: Setting) -> str:
    """The setting as a section of the config file."""
    lines = {
        "plain": ["policy: fixed", "fixed_depth: 0"],
        "fixed": ["policy: fixed", f"fixed_depth: {setting.depth}"],
    }.get(setting.policy, [f"policy: {setting.policy}"])
    if setting.drafter:
        lines.append(f"drafters: [{setting.drafter}]")
    if setting.ahead:
        lines.append(f'ahead: "{setting.ahead}"')
    return "\n  ".join(["speculation:", *lines])


def missed_gate(summaries: Sequence[Summary], min_speedup: float) -> str | None:
    """Why the gate is missed, if it is.

    A goal above 1 is for the ratio itself, in the first scenario. A floor of 1 or less is for every scenario, and
    since it is finer than the noise it is missed only when the whole interval lies under it.
    """
    is_floor = min_speedup <= 1
    for summary in summaries if is_floor else summaries[:1]:
        cell = summary.cells.get("auto") or fastest([c for c in summary.cells.values() if c.setting.policy != "peer"])
        where = f"with {summary.scenario.label}"
        if cell is None or (ratio := cell.speedup()) is None or cell.errors or summary.error:
            return f"speculation could not be measured in full {where}"
        if ((ratio.high or ratio.value) if is_floor else ratio.value) < min_speedup:
            return f"{cell.setting.name} runs at {ratio} times plain decoding {where}, under {min_speedup:g}"
    return None


def _headline(summary: Summary) -> str:
    chosen, where = recommend(summary), f"with {summary.scenario.label}"
    plain = summary.cells.get("plain")
    if plain and plain.speed and all(cell.setting.policy in ("plain", "peer") for cell in summary.cells.values()):
        return f"Plain decoding runs at {plain.speed:.1f} tokens a second {where}."
    if chosen is None or plain is None:
        errors = [error for cell in summary.cells.values() for error in cell.errors]
        reason = summary.error or next(iter(errors), "no setting was compared with plain decoding")
        return f"No verdict {where}: {reason}"
    ratio = chosen.speedup()
    if ratio is None:
        return f"Speculation does not pay {where}: plain decoding is faster, at {plain.speed:.1f} tokens a second."
    answer = "pays" if _is_gain(ratio) else "does not pay" if ratio.value <= 1 else "shows no gain beyond the noise"
    return (
        f"Speculation {answer} {where}: {chosen.setting.name} runs at {ratio} times plain decoding, "
        f"{chosen.speed:.1f} tokens a second against {plain.speed:.1f}."
    )


def _cautions(summaries: Sequence[Summary]) -> list[str]:
    cells = [cell for summary in summaries for cell in summary.cells.values()]
    own = [cell for cell in cells if cell.setting.policy not in ("plain", "peer")]
    compared, equal = sum(cell.num_compared for cell in own), sum(cell.num_equal for cell in own)
    cautions = [f"{equal} of {compared} speculative answers equalled plain decoding."] if compared else []
    ratios = [ratio for cell in own if (ratio := cell.speedup())]
    if any(not (ratio.low and ratio.high) or ratio.high > WIDE_INTERVAL * ratio.low for ratio in ratios):
        cautions.append(
            "Some intervals are wide. For a firmer answer, stop other work on the machine and raise --num-prompts, "
            "or --num-batches for several streams: four times as many halve an interval."
        )
    if cached := dict.fromkeys(cell.setting.name for cell in cells if cell.num_cached_tokens):
        cautions.append(f"A prompt cache shortened the time to first token of: {', '.join(cached)}.")
    idle = [c.setting.name for c in own if c.setting.policy == "fixed" and c.drafting and not c.drafting.num_drafted]
    if idle:
        cautions.append(f"In some scenario these settings drafted nothing: {', '.join(dict.fromkeys(idle))}.")
    if num_failures := sum(len(cell.errors) for cell in cells) + sum(bool(each.error) for each in summaries):
        cautions.append(f"Failures: {num_failures}. Their reasons are in the report.")
    return cautions


def _is_gain(ratio: Ratio | None) -> bool:
    return ratio is not None and ratio.low is not None and ratio.low > 1


def _is_loss(ratio: Ratio | None) -> bool:
    return ratio is not None and ratio.value < 1

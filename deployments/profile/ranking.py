"""Rank the drafters that `specdec check` measured, and say which to serve with."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.profile.ratios import Ratio

MAX_INTERVAL_SPAN = 2.5  # of an interval's upper end over its lower; a wider one says nothing


@dataclass(frozen=True, kw_only=True)
class RankedDrafter:
    title: str
    draft: str  # what `--draft` takes to get it
    speedup: Ratio
    num_bytes: int  # of memory, beside the target's own
    noise: str | None = None  # what showed that the machine was unsteady while it was timed


def rank(entries: Sequence[RankedDrafter]) -> list[RankedDrafter]:
    return sorted(entries, key=lambda entry: entry.speedup.value, reverse=True)


def verdict(entries: Sequence[RankedDrafter], flags: Sequence[str]) -> str:
    """Say which drafter is best, and give the command to serve with it, which `flags` begin."""
    if not entries:
        return "The target works, but these prompts gave nothing to draft.\n" + _command(flags, "none")
    best = rank(entries)[0]
    low, high, draft = best.speedup.low, best.speedup.high, best.draft
    if best.noise:
        text = (
            f"This machine is too noisy to tell the speed: {best.noise}. Run the check again when nothing else does. "
            f"{best.title} works, and seemed the fastest."
        )
    elif low is None or high is None:
        text = f"{best.title} ran one prompt at {best.speedup.value:.1f} times plain; more would give an interval."
    elif high > MAX_INTERVAL_SPAN * low:
        text = f"{best.title} seemed the fastest, but the timings are too noisy for a figure. Give more --prompts."
    elif high < 1:
        text, draft = "No drafter showed a gain on these prompts and this hardware.", "none"
    else:
        advice = "" if low > 1 else " That may be no gain: more --prompts would narrow it."
        text = (
            f"{best.title} is the fastest. Expect {low:.1f} to {high:.1f} times plain decoding (95% interval), "
            f"for one greedy stream.{advice}"
        )
    return f"{text}\n{_command(flags, draft)}"


def _command(flags: Sequence[str], draft: str) -> str:
    return shlex.join(["specdec", "serve", *flags, "--draft", draft])

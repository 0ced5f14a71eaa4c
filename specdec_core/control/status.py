"""A pair's entry in GET /v1/speculation: its estimates, its policy, and the reason for its depth."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from specdec_core.control.costs import KNOTS, LinkTime
from specdec_core.control.estimates import Estimates, Source, drafter_of
from specdec_core.control.ladder import DEPTH_BY_ACCEPTANCE, WARM_UP_DEPTH
from specdec_core.control.messages import PairKey, Policy, Report, RoundTally, TargetState
from specdec_core.control.policy import allows, clamp, rule_now, speedups

NUM_SHOWN = 16  # depths, widths and batch sizes
MIN_BLAME = 0.05  # of plain decoding's speed; whatever costs less than this is not the reason for depth 0
NAMES = {
    "model": "the draft model",
    "ahead": "the draft model running ahead",
    "mtp": "the MTP head",
    "head": "the head",
}


def describe(target_id: str, key: PairKey, report: Report, policy: Policy) -> dict[str, Any]:
    estimates, state = report.estimates, report.state
    settings, size, context_length = state.settings, state.num_sequences, state.context_length
    known: set[Source] = {"ngram", "model", *map(drafter_of, state.sources)}
    drafters = sorted(name for name in known if allows(settings, name) and (name != "model" or state.link))
    is_preferred = settings.ahead == "auto" and settings.policy == "auto" and policy.prefers_ahead(size)
    is_ahead = "model" in drafters and (settings.ahead == "on" or is_preferred)
    sources: dict[Source, Source] = {name: "ahead" if name == "model" and is_ahead else name for name in drafters}
    # N-gram lookup has a draft only now and then, so it speaks for the pair only where there is nothing else.
    drafter = max(drafters, key=lambda name: (name != "ngram", policy.rule(sources[name], size).speedup), default=None)
    depth, reason = _decide(estimates, state, policy, sources[drafter] if drafter else None)
    is_silent = drafter == "model" and state.is_draft_silent
    depths = [
        policy.rule(sources[drafter], each).depth if drafter and settings.policy == "auto" and not is_silent else depth
        for each in range(1, max(size, NUM_SHOWN) + 1)
    ]
    widths = KNOTS[: KNOTS.searchsorted(max(NUM_SHOWN, size * (depth + 2))) + 1]
    costs_ms = 1e3 * estimates.verify.seconds(widths, widths * context_length)
    plain_speed = size / estimates.verify.at(size, size * context_length)
    return {
        "target_id": target_id,
        "link": state.link,
        "key": asdict(key),
        "policy_version": policy.version,
        "policy": {
            "depth": depths[size - 1],
            "depth_by_batch_size": depths,
            "ahead": asdict(policy.lookahead(size)) if is_ahead else None,
            "share": policy.share,
        },
        "num_sequences": size,
        "drafter": drafter if depth else None,
        "depth": depth,
        "reason": reason,
        "recent": _recent(state),
        "link_ms": 1e3 * estimates.link.seconds if "model" in drafters and estimates.link.recent_s else None,
        "hit_rate": estimates.ahead.hits / estimates.ahead.trials if estimates.ahead.trials >= 1 else None,
        "ahead_slowdown": estimates.ahead.slowdown if estimates.ahead.num_switches else None,
        "cost_by_width": [{"width": int(w), "verify_ms": float(ms)} for w, ms in zip(widths, costs_ms, strict=True)],
        "drafters": {
            name: {
                "step_ms": 0.0 if name == "ngram" else 1e3 * estimates.step(name).at(size),
                "catch_up_ms": 0.0 if name == "ngram" else 1e3 * estimates.step(name).per_token_s,
                "acceptance_by_position": estimates.acceptance(name).by_position.rates().tolist(),
                "tokens_per_s_by_depth": (plain_speed * _speedups_by_depth(estimates, state, source)).tolist(),
                "probe_interval_s": state.probes[name].interval_s,
            }
            for name, source in sources.items()
        },
    }


def _speedups_by_depth(estimates: Estimates, state: TargetState, source: Source) -> np.ndarray:
    if drafter_of(source) == "model" and state.is_draft_silent:  # every round is then plain
        return np.ones(NUM_SHOWN + 1)
    return speedups(estimates, source, np.array([state.num_sequences]), state.context_length)[0, : NUM_SHOWN + 1]


def _recent(state: TargetState) -> dict[str, float]:
    """What the latest rounds did. Each sequence's part in a round counts as one round."""
    total = RoundTally(*map(sum, zip((0, 0, 0, 0), *state.recent, strict=True)))
    return {
        "num_rounds": total.num_sequences,
        "num_plain_rounds": total.num_plain,
        "mean_depth": total.num_drafted / max(total.num_sequences, 1),
        "num_drafted": total.num_drafted,
        "num_accepted": total.num_accepted,
    }


def _decide(estimates: Estimates, state: TargetState, policy: Policy, source: Source | None) -> tuple[int, str]:
    """A typical sequence's depth, and a sentence on what is allowed and why."""
    settings = state.settings
    if settings.max_depth == 0:
        return 0, "Depth 0, because max_depth is 0."
    if source is None:
        return 0, "Depth 0, because no drafter that the settings allow is available."
    name, rule = NAMES.get(source, "n-gram lookup"), policy.rule(source, state.num_sequences)
    depth, limit = rule.best_depth if rule.depth else 0, rule.depth
    free = rule_now(estimates, replace(state, settings=replace(settings, min_depth=0, max_depth=None)), source)
    if source in ("model", "ahead") and state.is_draft_silent:
        return 0, f"Depth 0 with {name}, because it does not answer."
    if settings.policy == "ladder":
        highest, rung = clamp(settings, DEPTH_BY_ACCEPTANCE[0][1]), state.ladder_depth
        cause = f"the policy is the ladder, which starts each request at {clamp(settings, WARM_UP_DEPTH)}"
        return rung, f"{_limit(highest)} with {name}, because {cause} and then follows its acceptance alone."
    if settings.policy == "fixed":
        depth = limit = clamp(settings, settings.fixed_depth)
        cause = "the policy is a fixed depth"
        if source == "ngram" and depth:
            cause += ". It drafts only where the text repeats"
    elif source == "ngram":
        absence = "no draft model is linked" if allows(settings, "model") else "the settings leave the draft model out"
        cause = f"{absence}. It drafts only where the text repeats, and that deep only after a long match"
    elif not depth:
        probe = state.probes[drafter_of(source)]
        cause = f"{_obstacle(estimates, state, source, free.speedup)}: it would run at {rule.speedup:.2f} times"
        wait_s = max(probe.interval_s - probe.waited_s, 1)
        cause += f" plain decoding at best. The next try comes after {wait_s:.0f} s of decoding"
    else:
        if depth < free.best_depth:
            cause = "max_depth allows no more"
        elif depth > free.best_depth or not free.depth:
            cause = "min_depth demands it"
        else:
            cause = f"about {depth} pays best"
        cause += f": {rule.speedup:.2f} times plain decoding is expected"
    return depth, f"{_limit(limit)} with {name}, because {cause}."


def _limit(depth: int) -> str:
    if depth == 0:
        return "Depth 0"
    return "Up to 1 token a round" if depth == 1 else f"Up to {depth} tokens a round"


def _obstacle(estimates: Estimates, state: TargetState, source: Source, unbounded_speedup: float) -> str:
    """The first thing which, taken away, would make drafting pay clearly."""
    nearby = rule_now(replace(estimates, link=LinkTime()), state, source).speedup
    alone = rule_now(estimates, replace(state, num_sequences=1), source).speedup
    least = max(rule_now(estimates, state, source).speedup, 1) + MIN_BLAME
    causes = {
        f"max_depth is {state.settings.max_depth}, and only a deeper draft would pay": unbounded_speedup,
        f"a round trip of {1e3 * estimates.link.seconds:.0f} ms on the link costs more than drafting saves": nearby,
        f"with {state.num_sequences} sequences in the batch, more width costs more than it gains": alone,
    }
    otherwise = "its guesses are not right often enough to repay their steps and their width"
    return next((cause for cause, speedup in causes.items() if speedup > least), otherwise)

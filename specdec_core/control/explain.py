"""Turns a pair's estimates into its status, with the reason for its depth in one sentence."""

from dataclasses import asdict, replace

import numpy as np

from specdec_core.control.backoff import MIN_PROBE_INTERVAL_S
from specdec_core.control.costs import KNOTS, LinkTime
from specdec_core.control.estimates import NGRAM, REMOTE, Estimates
from specdec_core.control.forecast import TYPICAL_MATCH_LENGTH, Forecast, allows, clamp
from specdec_core.control.messages import PairKey, Situation
from specdec_core.control.status import DrafterStatus, PairStatus
from specdec_core.settings import DrafterName

_NAMES = {"model": "the draft model", "mtp": "the MTP head", "ngram": f"an n-gram match of {TYPICAL_MATCH_LENGTH}"}


def describe(target_id: str, key: PairKey, version: int, estimates: Estimates, situation: Situation) -> PairStatus:
    forecast = _forecast(estimates, situation)
    drafters = _drafters(situation)
    drafter, depth, reason = _decision(estimates, situation, drafters)
    widths = KNOTS[: np.searchsorted(KNOTS, max(16, situation.num_sequences * (depth + 2))) + 1]
    costs_s = estimates.verify.seconds(widths, widths * situation.context_length)
    return {
        "target_id": target_id,
        "link": situation.link,
        "key": asdict(key),
        "policy_version": version,
        "num_sequences": situation.num_sequences,
        "drafter": drafter,
        "depth": depth,
        "reason": reason,
        "link_ms": 1e3 * estimates.link.seconds if REMOTE in drafters and estimates.link.recent_s else None,
        "cost_by_width": [
            {"width": width, "verify_ms": 1e3 * cost_s}
            for width, cost_s in zip(widths.tolist(), costs_s.tolist(), strict=True)
        ],
        "drafters": {name: _drafter_status(name, estimates, situation, forecast) for name in drafters},
    }


def _forecast(estimates: Estimates, situation: Situation) -> Forecast:
    return Forecast(estimates, situation.settings, situation.num_sequences, situation.context_length)


def _drafters(situation: Situation) -> list[DrafterName]:
    known = {NGRAM, REMOTE, *situation.probe_intervals_s}
    if situation.link is None:
        known.remove(REMOTE)
    return sorted(drafter for drafter in known if allows(situation.settings, drafter))


def _drafter_status(
    drafter: DrafterName, estimates: Estimates, situation: Situation, forecast: Forecast
) -> DrafterStatus:
    step = None if drafter == NGRAM else estimates.step(drafter)
    return {
        "step_ms": 1e3 * float(step.seconds(situation.num_sequences)) if step else 0.0,
        "catch_up_ms": 1e3 * step.per_token_s if step else 0.0,
        "acceptance_by_position": estimates.acceptance(drafter).by_position.rates().tolist(),
        "tokens_per_s_by_depth": forecast.tokens_per_s_by_depth(drafter).tolist(),
        "probe_interval_s": situation.probe_intervals_s.get(drafter, MIN_PROBE_INTERVAL_S),
    }


def _decision(
    estimates: Estimates, situation: Situation, drafters: list[DrafterName]
) -> tuple[DrafterName | None, int, str]:
    settings = situation.settings
    if not drafters:
        return None, 0, "Depth 0, because no drafter that the settings allow is available."
    if settings.max_depth == 0:
        return None, 0, "Depth 0, because max_depth is 0."
    if situation.is_draft_silent and REMOTE in drafters:
        return None, 0, "Depth 0 with the draft model, because it does not answer."
    # N-gram lookup has a draft only now and then, so it speaks for the pair only where there is nothing else.
    forecast = _forecast(estimates, situation)
    drafter = max([name for name in drafters if name != NGRAM] or drafters, key=lambda name: forecast.plan(name)[1])
    if settings.policy == "fixed":
        depth, cause = clamp(settings, settings.fixed_depth), "the policy is a fixed depth"
    elif settings.policy == "ladder":
        depth, cause = situation.depth, "the policy is the ladder, which follows acceptance alone"
    else:
        depth = forecast.plan(drafter)[0]
        cause = _why_draft(drafter, forecast, situation) if depth else _why_plain(drafter, estimates, situation)
    return drafter if depth else None, depth, f"Depth {depth} with {_NAMES[drafter]}, because {cause}."


def _why_draft(drafter: DrafterName, forecast: Forecast, situation: Situation) -> str:
    (depth, tokens_per_s), speeds = forecast.plan(drafter), forecast.tokens_per_s_by_depth(drafter)
    if depth == situation.settings.min_depth and speeds.argmax() < depth:
        cause = "min_depth demands it"
    elif depth == situation.settings.max_depth and speeds.argmax() > depth:
        cause = "max_depth allows no more"
    elif tokens_per_s <= speeds[0]:
        cause = "it has been tried too little to be ruled out"
    else:
        cause = "that pays best"
    return f"{cause}: {tokens_per_s:.1f} tokens a second are expected, against {speeds[0]:.1f} from plain decoding"


def _why_plain(drafter: DrafterName, estimates: Estimates, situation: Situation) -> str:
    """Name the one thing which, taken away, would make drafting pay."""
    if drafter == REMOTE and _forecast(replace(estimates, link=LinkTime()), situation).plan(drafter)[0]:
        return f"a round trip of {1e3 * estimates.link.seconds:.0f} ms on the link costs more than drafting saves"
    if _forecast(estimates, replace(situation, num_sequences=1)).plan(drafter)[0]:
        return f"with {situation.num_sequences} sequences in the batch, more width costs more than it gains"
    forecast = _forecast(estimates, situation)
    costs, chance = forecast.costs, forecast.chances(drafter)[0]
    cost = float(costs.width_s()[1] + costs.call_s(drafter, 1, np.array(1))) / costs.plain_s
    return f"its first token is accepted {chance:.0%} of the time and adds {cost:.0%} to the time of a round"

"""Computes a pair's policy from its estimates. The coordinator runs this, and so does a target that has none."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np

from specdec_core.control.costs import LinkTime
from specdec_core.control.estimates import LOOKUPS, Estimates, Source
from specdec_core.control.messages import DepthRule, Policy, TargetState
from specdec_core.settings import SpeculationSettings

DEPTHS = np.arange(65)
MIN_SPEEDUP = 1.05  # under this, a gain is as likely to be noise in the estimates
CONFIDENT_DISCOUNT = 0.4  # off the logarithm of a confident draft's chances; at 0, the best drafts are cut short
REMEASURE_DRAFT_AFTER_S = 600.0  # of decoding without the draft, or one at zero replicas is never timed again


def compute_policy(estimates: Estimates, state: TargetState, share: float = 1.0) -> Policy:
    settings, sizes = state.settings, np.arange(1, max(32, 2 * state.num_sequences) + 1)
    rules = {source: rules_for(estimates, state, source, sizes) for source in get_args(Source)}
    # The guesses must outlast the tokens that the target commits during a round trip and the two rounds around it.
    num_rounds = estimates.link.seconds / estimates.verify.at(state.num_sequences) + 2
    ahead_tokens = math.ceil(num_rounds * (rules["ahead"][state.num_sequences - 1].best_depth + 1))
    # A slow link is no reason to let the draft go: only its heartbeats can show that it has recovered.
    nearby = rule_now(replace(estimates, link=LinkTime()), state, "model")
    is_wanted = settings.policy != "auto" or nearby.depth > 0 or estimates.since_remote_s > REMEASURE_DRAFT_AFTER_S
    return Policy(
        rules=rules,
        ahead_tokens=min(max(ahead_tokens, 8), 32),
        is_ahead_timed=estimates.ahead.num_switches > 0,
        share=share,
        is_draft_worth_waking=is_wanted and may_draft(settings) and allows(settings, "model"),
    )


def speedups(
    estimates: Estimates, source: Source, sizes: np.ndarray, context_length: int, powers: np.ndarray | float = 1.0
) -> np.ndarray:
    """[batch sizes, DEPTHS]: tokens a second over those of plain decoding.

    Every sequence drafts to the same depth. A lookup finds a long match only now and then, so there one sequence does.
    The chance of each run of guesses is raised to `powers`: under 1, that stands for a draft that is surer than most.
    """
    sizes = sizes[:, None]
    num_drafting, match_length = (1, len(DEPTHS)) if source in LOOKUPS else (sizes, 0)
    runs = np.append(1, estimates.acceptance(source).chances(DEPTHS[-1], match_length).cumprod())
    gains = ((runs**powers).cumsum(-1) - 1) * num_drafting / sizes
    widths = sizes + num_drafting * DEPTHS
    verify_s = estimates.verify.seconds(widths, widths * context_length)
    plain_s = verify_s[:, :1]
    verify_s = np.maximum(verify_s, plain_s)  # counting on a wider forward to be faster would reward useless tokens
    if source in LOOKUPS:
        return (1 + gains) * plain_s / verify_s
    draft_s = estimates.num_steps(source, DEPTHS) * estimates.step(source).seconds(sizes)
    wait_s = draft_s + (DEPTHS > 0) * (estimates.link.seconds if source in ("model", "ahead") else 0.0)
    if source != "ahead":
        return (1 + gains) * plain_s / (verify_s + wait_s)
    # After a miss the target either waits as though taking turns, or decodes that sequence plain.
    hit_rate, round_s = estimates.ahead.hit_rate, np.maximum(verify_s * estimates.ahead.slowdown, draft_s)
    waiting = (1 + gains) / (round_s + (1 - hit_rate**sizes) * wait_s)
    going_on = (1 + hit_rate * gains) / (hit_rate * round_s + (1 - hit_rate) * plain_s * estimates.ahead.slowdown)
    return np.maximum(waiting, going_on) * plain_s


def rules_for(estimates: Estimates, state: TargetState, source: Source, sizes: np.ndarray) -> list[DepthRule]:
    """For each batch size, the depth with the most expected tokens a second."""
    settings = state.settings
    allowed = DEPTHS[min(max(settings.min_depth, 1), DEPTHS[-1]) : (settings.max_depth or DEPTHS[-1]) + 1]
    # A confident draft may go deeper, since it stops once it is unsure. But a batch waits for its longest draft.
    powers = np.stack([np.ones(len(sizes)), 1 - CONFIDENT_DISCOUNT / sizes])[..., None]
    table = speedups(estimates, source, sizes, state.context_length, powers)[..., allowed]
    (best_depths, limits), best_speedups = allowed[table.argmax(-1)], table[0].max(-1)
    pays = best_speedups > (1.0 if source in LOOKUPS else MIN_SPEEDUP)
    limits = np.maximum(np.where(pays & (settings.max_depth != 0), limits, 0), settings.min_depth)
    return list(map(DepthRule, limits.tolist(), best_depths.tolist(), best_speedups.tolist()))


def rule_now(estimates: Estimates, state: TargetState, source: Source) -> DepthRule:
    return rules_for(estimates, state, source, np.array([state.num_sequences]))[0]


def may_draft(settings: SpeculationSettings) -> bool:
    return clamp(settings, settings.fixed_depth if settings.policy == "fixed" else 1) > 0


def allows(settings: SpeculationSettings, drafter: str) -> bool:
    return settings.drafters is None or drafter in settings.drafters


def clamp(settings: SpeculationSettings, depth: int) -> int:
    depth = max(depth, settings.min_depth)
    return depth if settings.max_depth is None else min(depth, settings.max_depth)

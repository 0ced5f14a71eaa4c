"""Plans one round at automatic depth: a token is drafted and verified if its expected gain exceeds its time."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

from specdec_core.control.acceptance import Acceptance
from specdec_core.control.callers import CallerEstimates
from specdec_core.control.estimates import LOOKUPS, Source, drafter_of
from specdec_core.control.fairness import MAX_SLOWDOWN
from specdec_core.control.interface import Cut, DraftTokens, Offer, Order
from specdec_core.control.messages import DepthRule, TargetState

PLAIN_RULE = DepthRule(depth=0, best_depth=1, speedup=1.0)


class Forecast(NamedTuple):
    """What is expected of a draft that is yet to be made."""

    rule: DepthRule
    acceptance: Acceptance
    gains: np.ndarray  # each token's chance of being accepted, with all before it
    value: float  # the tokens that it gains, less those that its time costs
    min_confidence: float  # under which one more step does not pay


class RoundPlanner:
    """Compares gains and costs in tokens: a second costs the `tokens_per_s` that the batch would make in it.

    It serves every round with a batch of this shape, until the estimates change.
    """

    def __init__(
        self, state: TargetState, sources: Mapping[CallerEstimates, Collection[Source]], num_prefill_tokens: int
    ) -> None:
        """`sources` are those that make offers in this round, for each caller in the batch."""
        self._state, self._size = state, state.num_sequences
        self._width = self._size + num_prefill_tokens
        self._verify = next(iter(sources)).estimates.verify
        self._added_s = np.zeros(0)
        rules = [self._best_rule(caller, each) for caller, each in sources.items()]
        self.speedup = max(fmean(rule.speedup for rule in rules), 1.0)
        self.plain_s = self._verify.at(self._size, self._size * state.context_length)
        self.tokens_per_s = self.speedup * self._size / self.plain_s
        # The time to verify one more guess is an average, since a jump in the cost of width is paid once. It leaves
        # out the first guess if that is the dearer, since its cost is paid whatever follows.
        depth = max(rule.best_depth for rule in rules)
        by_depth = (self._width_s(self._size * depth)[:: self._size] / self._size).tolist()
        self._token_s = max(
            min((by_depth[-1] - by_depth[first]) / (depth - first) for first in range(min(depth, 2))), 0
        )
        self._forecasts: dict[tuple[CallerEstimates, Source, int], Forecast] = {}
        self._ordered: dict[str, Forecast] = {}  # by sequence, in this round

    def begin_round(self) -> None:
        self._ordered.clear()

    def order(
        self, caller: CallerEstimates, sequence_id: str, offers: Mapping[Source, Offer], min_depth: int
    ) -> Order | None:
        """An order for the source that gains most for this sequence, if any gains."""
        best_value, best = -np.inf if min_depth else 0.0, None
        for source, offer in offers.items():
            key = (caller, source, offer.match_length)
            forecast = self._forecasts.get(key) or self._forecasts.setdefault(key, self._forecast(*key))
            depth = min(forecast.rule.depth, offer.max_depth)
            if depth and depth >= min_depth and forecast.value > best_value:
                best_value, self._ordered[sequence_id] = forecast.value, forecast
                best = Order(
                    drafter=drafter_of(source),
                    depth=depth,
                    usual_depth=max(forecast.rule.best_depth, min_depth),
                    min_confidence=forecast.min_confidence if min_depth <= 1 else 0.0,
                    is_optional=source == "ahead" and not min_depth,
                )
        return best

    def probe(self, caller: CallerEstimates, source: Source, offer: Offer, *, is_deeper: bool) -> tuple[Order, float]:
        """An order that the policy passes over, and what it costs if every guess is wrong."""
        depth = caller.policy.rule(source, self._size).best_depth
        depth = min(
            depth + 3 if is_deeper else depth, offer.max_depth, self._state.settings.max_depth or offer.max_depth
        )
        num_steps = caller.estimates.num_steps(source, depth)
        cost_s = float(self._width_s(depth)[-1]) + caller.estimates.call_s(source, 1, num_steps, offer.num_behind)
        return Order(drafter=drafter_of(source), depth=depth), cost_s

    def trim(self, drafts: Mapping[str, DraftTokens], min_depths: Mapping[str, int]) -> dict[str, Cut]:
        """Rank all guesses and second choices by their chance, and try every cut: width may cost more at any point."""
        depths = np.array([min(min_depths[sequence_id], len(draft.token_ids)) for sequence_id, draft in drafts.items()])
        gains = self._gains(drafts)
        least_gain = gains.sum(axis=(1, 2)).min() if len(drafts) == self._size else 0.0
        gains[:, 0][np.arange(gains.shape[2]) < depths[:, None]] = 0  # those are verified in any case
        # Gains never rise along a draft, so each cut takes a prefix of it, and a leaf follows its sibling.
        ranking = np.argsort(-gains, axis=None, kind="stable")[: np.count_nonzero(gains)]
        num_fixed = int(depths.sum())
        width_s = self._width_s(num_fixed + len(ranking))[num_fixed:]
        values = np.append(0, gains.take(ranking).cumsum()) - self.tokens_per_s * width_s
        # No cut may slow the sequence that gains least to under half its plain speed, whatever the others gain.
        values[width_s - width_s[0] > (MAX_SLOWDOWN * (1 + least_gain) - 1) * self.plain_s] = -np.inf
        is_kept = np.zeros(gains.shape, bool)
        is_kept.put(ranking[: values.argmax()], True)
        cuts = list(map(Cut, (depths + is_kept[:, 0].sum(axis=1)).tolist()))
        for row, position in np.argwhere(is_kept[:, 1]).tolist():
            cuts[row].leaves += (position,)
        return dict(zip(drafts, cuts, strict=True))

    def _gains(self, drafts: Mapping[str, DraftTokens]) -> np.ndarray:
        """[drafts, 2, positions]: the chance that each guess is accepted, and that its second choice is instead."""
        gains = np.zeros((len(drafts), 2, max(len(draft.token_ids) for draft in drafts.values())))
        confident: defaultdict[Acceptance, dict[int, DraftTokens]] = defaultdict(dict)
        for row, (sequence_id, draft) in enumerate(drafts.items()):
            if not (forecast := self._ordered.get(sequence_id)):
                continue
            if draft.confidences:
                confident[forecast.acceptance][row] = draft
            else:
                expected = forecast.gains[: len(draft.token_ids)]
                gains[row, 0, : len(expected)] = expected
        for acceptance, rows in confident.items():
            gains[list(rows)] = acceptance.gains_of(list(rows.values()), gains.shape[2])
        return gains

    def _best_rule(self, caller: CallerEstimates, sources: Collection[Source]) -> DepthRule:
        rules = [caller.policy.rule(source, self._size) for source in sources if source not in LOOKUPS]
        return max((rule for rule in rules if rule.depth), key=lambda rule: rule.speedup, default=PLAIN_RULE)

    def _width_s(self, num_tokens: int) -> np.ndarray:
        """What 0 to `num_tokens` guesses add to the forward."""
        if num_tokens >= len(self._added_s):
            added = np.arange(2 * num_tokens + 16)
            seconds = self._verify.seconds(self._width + added, added * self._state.context_length)
            self._added_s = np.maximum(seconds - seconds[0], 0)
        return self._added_s[: num_tokens + 1]

    def _forecast(self, caller: CallerEstimates, source: Source, match_length: int) -> Forecast:
        estimates, rule = caller.estimates, caller.policy.rule(source, self._size)
        acceptance = estimates.acceptance(source)
        chances = acceptance.chances(max(rule.depth, 1), match_length)
        is_free = source in LOOKUPS or source == "ahead"
        # The larger the batch, the likelier that a step is taken for another sequence anyway.
        step_s = 0.0 if is_free else estimates.step(source).at(self._size) / self._size**2
        once_s = estimates.link.seconds / self._size if source == "model" else 0.0  # whatever the depth
        if source in estimates.guesses_per_step:
            once_s, step_s = step_s * self._size, 0.0
        gains, price = chances.cumprod(), self.tokens_per_s * (self._token_s + step_s)
        value = float(np.maximum(gains - price, 0).sum()) - self.tokens_per_s * once_s
        if is_free:  # to order these costs nothing, and `trim` knows the cost of width better
            value = max(value, 1e-9)
        # Another step pays while (the run's chance) * (the next token's chance) covers that step and its width.
        min_confidence = 0.0 if source in LOOKUPS else acceptance.confidence_for(price * len(chances) / chances.sum())
        return Forecast(rule, acceptance, gains, value, min_confidence)

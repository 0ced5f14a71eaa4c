"""Plans one round at automatic depth: a token is drafted and verified if its expected gain exceeds its time."""

from collections.abc import Mapping

import numpy as np

from specdec_core.control.estimates import LOOKUPS, Estimates, Source, drafter_of
from specdec_core.control.interface import Cut, DraftTokens, Offer, Order
from specdec_core.control.messages import Policy, Rule, TargetState

# Catching up must pay within this many tokens. Most requests end long before their limit, and would never repay it.
PAYBACK_TOKENS = 128


class RoundPlanner:
    """Compares gains and costs in tokens: a second costs the `tokens_per_s` that the batch would make in it."""

    def __init__(
        self,
        estimates: Estimates,
        policy: Policy,
        state: TargetState,
        sources: set[Source],
        num_prefill_tokens: int,
    ) -> None:
        self._estimates, self._state, self._size = estimates, state, state.num_sequences
        self._width = self._size + num_prefill_tokens
        self._rules = {source: policy.rule(source, self._size) for source in sources}
        models = [rule for source, rule in self._rules.items() if rule.depth and source not in LOOKUPS]
        best = max(models, key=lambda rule: rule.speedup, default=Rule(0, 1, 1.0))
        self.speedup = max(best.speedup, 1.0)
        self.plain_s = float(estimates.verify.seconds(self._size, self._size * state.context_length))
        self.tokens_per_s = self.speedup * self._size / self.plain_s  # what a second is worth
        # Averages, since a jump in the cost of width is paid once. One at the first guess is paid whatever follows.
        by_depth = self._width_s(self._size * best.best_depth)[:: self._size] / self._size
        self._token_s = max(min(float(np.diff(by_depth[first:]).mean()) for first in range(min(best.best_depth, 2))), 0)
        self._forecasts: dict[tuple[Source, int], tuple[np.ndarray, float, float]] = {}
        self._gains: dict[str, np.ndarray] = {}  # of each order

    def order(self, name: str, offers: Mapping[Source, Offer], num_remaining: int, min_depth: int) -> Order | None:
        """An order for the source that gains most for this sequence, if any repays the link and its catching up."""
        best_value, best = -np.inf if min_depth else 0.0, None
        for source, offer in offers.items():
            if not (depth := min(self._rules[source].depth, offer.max_depth)) or depth < min_depth:
                continue
            gains, value, min_confidence = self._forecast(source, offer.match_length)
            if not offer.ready:  # catching up is paid once, and serves all the rounds that follow
                num_rounds = max(min(num_remaining, PAYBACK_TOKENS) / (1 + value), 1)
                wait_s = self._estimates.call_s(source, self._size, 0, offer.num_behind * self._size / num_rounds)
                value -= self.tokens_per_s * wait_s / self._size
            if source in (*LOOKUPS, "ahead"):
                value = max(value, 1e-9)  # to order these costs nothing, and `trim` knows the cost of width better
            if value > best_value:
                best_value, self._gains[name] = value, gains
                best = Order(
                    drafter=drafter_of(source),
                    depth=depth,
                    min_confidence=min_confidence if min_depth <= 1 else 0.0,
                    is_optional=source == "ahead" and not min_depth,
                )
        return best

    def probe(self, source: Source, offer: Offer, *, is_deeper: bool = False) -> tuple[Order, float]:
        """An order that the policy passes over, and what it costs if every guess is wrong."""
        depth, most = self._rules[source].best_depth, self._state.settings.max_depth or offer.max_depth
        depth = min(depth + 3 if is_deeper else depth, offer.max_depth, most)
        cost_s = float(self._width_s(depth)[-1]) + self._estimates.call_s(source, 1, depth, offer.num_behind)
        return Order(drafter=drafter_of(source), depth=depth), cost_s

    def trim(self, drafts: Mapping[str, DraftTokens], min_depths: Mapping[str, int]) -> dict[str, Cut]:
        """Rank all guesses and second choices by their chance, and try every cut: width may cost more at any point."""
        depths = {name: min(min_depths[name], len(draft.token_ids)) for name, draft in drafts.items()}
        ranking: list[tuple[float, bool, int, str]] = []
        for name in drafts.keys() & self._gains.keys():
            draft, gains, leaf_gains = drafts[name], self._gains[name][: len(drafts[name].token_ids)], np.zeros(0)
            if draft.confidences:
                gains, leaf_gains = self._estimates.acceptance(draft.drafter).gains_of(draft)
            ranking += [(-gain, False, at, name) for at, gain in enumerate(gains.tolist()) if at >= depths[name]]
            ranking += [(-gain, True, at, name) for at, gain in enumerate(leaf_gains.tolist()) if gain]
        ranking.sort()  # gains never rise along a draft, so each cut takes a prefix, and a leaf follows its sibling
        num_kept = sum(depths.values())
        width_s = self._width_s(num_kept + len(ranking))[num_kept:]
        values = -np.cumsum([0, *(entry[0] for entry in ranking)]) - self.tokens_per_s * width_s
        leaves: dict[str, list[int]] = {name: [] for name in drafts}
        for _, is_leaf, position, name in ranking[: values.argmax()]:
            if is_leaf:
                leaves[name].append(position)
            else:
                depths[name] = position + 1
        return {name: Cut(depths[name], tuple(sorted(leaves[name]))) for name in drafts}

    def _width_s(self, num_tokens: int) -> np.ndarray:
        """What 0 to `num_tokens` guesses add to the forward."""
        added = np.arange(num_tokens + 1)
        seconds = self._estimates.verify.seconds(self._width + added, added * self._state.context_length)
        return np.maximum(seconds - seconds[0], 0)

    def _forecast(self, source: Source, match_length: int) -> tuple[np.ndarray, float, float]:
        """Each token's chance with all before it, the draft's net gain in tokens, and the confidence to stop at."""
        if (source, match_length) not in self._forecasts:
            acceptance = self._estimates.acceptance(source)
            chances = acceptance.chances(self._rules[source].depth, match_length)
            # The larger the batch, the likelier that a step is taken for another sequence anyway.
            is_free = source in (*LOOKUPS, "ahead")
            step_s = 0.0 if is_free else float(self._estimates.step(source).seconds(self._size)) / self._size**2
            gains, price = chances.cumprod(), self.tokens_per_s * (self._token_s + step_s)
            # Another step pays while (the run's chance) * (the next token's chance) covers that step and its width.
            min_confidence = 0.0 if source in LOOKUPS else acceptance.confidence_for(price / float(chances.mean()))
            self._forecasts[source, match_length] = gains, float((gains - price).clip(0).sum()), min_confidence
        return self._forecasts[source, match_length]

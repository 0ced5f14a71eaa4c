"""Plans one round: a drafter, a depth and a confidence threshold for each sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from specdec_core.control.acceptance import RequestAcceptance, confidence_cells, first_cell, sigmoid
from specdec_core.control.allocation import Allocation, DraftOptions, RoundCosts, TokenRanking
from specdec_core.control.estimates import NGRAM, Estimates
from specdec_core.control.interface import Candidate, DraftTokens, Offer, Order
from specdec_core.settings import DrafterName

# Positions weighed, beyond twice the last accepted run. It keeps planning cheap, and a deep draft can still grow.
NUM_PLANNED_POSITIONS = 16
# Catching up must pay within this many tokens. Most requests end long before their limit, and would never repay it.
CATCH_UP_PAYBACK_TOKENS = 128
# An order has room for a draft whose chances are the usual ones to this power, or it would cut the best drafts short.
GOOD_DRAFT_EXPONENT = 0.65
# In standard deviations of the estimated cost of a width.
WIDTH_COST_MARGIN_SD = 0.5  # added when planning, or the planner picks whichever width was timed luckiest
WIDTH_COST_DISCOUNT_SD = 0.5  # taken off when ordering and trimming, or a width timed unluckily is never timed again
PROBE_COST_DISCOUNT_SD = 1.5  # the same for a probe, or it would only visit widths that are known already
# Of the logarithm of a round's cost over a plain round's. Past this, even a large gain may be an error of timing.
MAX_TRUSTED_COST_SD = 0.25
# Log-odds of acceptance added for each unit of their variance, or a drafter is given up before it has been tried.
EXPLORATION_LOG_ODDS = 2.0
_MIN_GAIN = 1e-30  # 0 means "not on offer", which would keep a forced depth from being drafted


@dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    """A sequence, with the service's and the request's settings applied."""

    candidate: Candidate
    offers: Mapping[DrafterName, Offer]  # cut to its largest depth
    min_depth: int = 0
    is_automatic: bool = True
    records: Mapping[DrafterName, RequestAcceptance] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Probe:
    sequence_id: str
    order: Order
    cost_s: float  # if every token is rejected
    expected_gain: float


class RoundPlanner:
    def __init__(self, estimates: Estimates, rows: Sequence[Row], num_prefill_tokens: int = 0) -> None:
        context_length = sum(row.candidate.context_length for row in rows) / len(rows)
        self._estimates = estimates
        self._rows = rows
        self._min_depths = np.array([row.min_depth for row in rows])
        self._num_positions = max(map(_num_positions_for, rows))
        self._costs = RoundCosts(estimates, len(rows), context_length, self._num_positions, num_prefill_tokens)
        drafters = sorted({drafter for row in rows for drafter in row.offers})
        self._alone = {drafter: self._options(drafter) for drafter in drafters}
        self.best = self._choose()

    def orders(self) -> dict[str, Order]:
        """The best allocation, deepened so that each draft can run on for as long as it is confident.

        The gains are raised to a power under 1, as for a draft that is going well, and width is shared out again.
        The confidence threshold stops a draft that is not going well, so the extra depth is seldom paid for in vain.
        """
        planned = self.best.depths
        if not planned.any():
            return {}
        options = self.best.options
        # A draft that stopped for want of confidence could end under its minimum depth.
        may_stop = (options.drafters != NGRAM) & (self._min_depths <= 1) & [row.is_automatic for row in self._rows]
        # A call lasts as long as its longest draft, so the more sequences share it, the less an early stop saves.
        power = 1 - (1 - GOOD_DRAFT_EXPONENT) * may_stop / np.count_nonzero(planned)
        good_gains = options.gains ** power[:, None] * (planned > 0)[:, None]
        deeper = TokenRanking(
            replace(options, gains=good_gains, min_depths=planned), self._costs, discount_sd=WIDTH_COST_DISCOUNT_SD
        )
        depths = deeper.at_rate(self.best.tokens_per_s).depths
        drafters = options.drafters.tolist()
        thresholds = {
            drafter: self._min_confidence(drafter, depths)
            for drafter in set(options.drafters[may_stop & (planned > 0)].tolist())
        }
        return {
            self._rows[index].candidate.sequence_id: Order(
                drafter=drafters[index],
                depth=int(depths[index]),
                min_confidence=thresholds[drafters[index]] if may_stop[index] else 0.0,
            )
            for index in np.flatnonzero(depths).tolist()
        }

    @property
    def is_gain_uncertain(self) -> bool:
        """Whether the plan could be no faster than plain decoding, for all that the timings show."""
        if not self.best.depths.any() or self._min_depths.any():
            return False
        gain = self.best.tokens_per_s * self._costs.plain_s / len(self._rows) - 1
        cost_sd = float(self._costs.width_cost_sd[self.best.depths.sum()])
        return gain < 2 * cost_sd or cost_sd > MAX_TRUSTED_COST_SD

    def probe(self, drafter: DrafterName) -> Probe:
        """The depth predicted best for a drafter that the plan left out, on the sequence where trying is cheapest."""
        index = min(
            (index for index, row in enumerate(self._rows) if row.is_automatic and drafter in row.offers),
            key=lambda index: (self.best.depths[index] > 0, self._rows[index].offers[drafter].num_behind),
        )
        is_probed = np.arange(len(self._rows)) == index
        options = replace(self._alone[drafter], gains=self._alone[drafter].gains * is_probed[:, None])
        ranking = TokenRanking(options, self._costs, discount_sd=PROBE_COST_DISCOUNT_SD)
        depth = ranking.fastest(min_tokens=1).depths[index]
        row = self._rows[index]
        forgone = self.best.options.gains[index, : self.best.depths[index]].sum()
        cost_s = self._costs.width_s()[depth] + self._costs.call_s(drafter, 1, depth) + forgone / self.best.tokens_per_s
        cost_s += row.offers[drafter].num_behind * self._catch_up_s(drafter)
        order = Order(drafter=drafter, depth=int(depth))
        return Probe(row.candidate.sequence_id, order, float(cost_s), float(options.gains[index, :depth].sum()))

    def trim(self, drafts: Mapping[str, DraftTokens], keep_whole: str | None) -> dict[str, int]:
        """Share out the width again, now that the drafting is paid for and each token's confidence is known."""
        gains = np.zeros((len(self._rows), max(len(draft.token_ids) for draft in drafts.values())))
        min_depths = self._min_depths.copy()
        indices = {row.candidate.sequence_id: index for index, row in enumerate(self._rows)}
        for sequence_id, draft in drafts.items():
            index, length = indices[sequence_id], len(draft.token_ids)
            gains[index, :length] = self._gains_of(draft, index)
            if sequence_id == keep_whole:
                min_depths[index] = length
        options = replace(self.best.options, gains=gains, min_depths=min_depths)
        ranking = TokenRanking(options, self._costs, discount_sd=WIDTH_COST_DISCOUNT_SD, is_drafted=True)
        depths = ranking.at_rate(self.best.tokens_per_s).depths
        return {sequence_id: int(depths[indices[sequence_id]]) for sequence_id in drafts}

    def _options(self, drafter: DrafterName) -> DraftOptions:
        """What one drafter could do for every sequence that it made an offer for."""
        offers = [row.offers.get(drafter, Offer(max_depth=0)) for row in self._rows]
        shifts = [row.records[drafter].by_position.shift if drafter in row.records else 0.0 for row in self._rows]
        positions = np.arange(self._num_positions)
        cells = np.add.outer([first_cell(offer.match_length) for offer in offers], positions)
        pooled = self._estimates.acceptance(drafter).by_position
        exploration = 0.0 if drafter == NGRAM else EXPLORATION_LOG_ODDS * pooled.shift_variance()
        log_odds = pooled.log_odds(cells) + np.array(shifts)[:, None] + exploration
        gains = _run_chances(log_odds) * np.greater.outer([offer.max_depth for offer in offers], positions)
        # Catching up is paid once and serves all the rounds that follow.
        payback = np.array([min(max(row.candidate.num_remaining, 1), CATCH_UP_PAYBACK_TOKENS) for row in self._rows])
        share = np.minimum((1 + gains[:, :4].sum(axis=1)) / payback, 1)
        return DraftOptions(
            drafters=np.full(len(offers), drafter),
            gains=gains,
            min_depths=self._min_depths,
            catch_up_s=share * [offer.num_behind for offer in offers] * self._catch_up_s(drafter),
        )

    def _choose(self) -> Allocation:
        """Weigh each drafter alone against a mix in which each sequence takes the one that suits it."""
        choices = [self._without_far_behind(options) for options in self._alone.values()]
        fastest = max(map(self._allocate, choices), key=lambda allocation: allocation.tokens_per_s)
        if len(choices) == 1 or len(self._rows) == 1:
            return fastest
        net_gains = [self._net_gains(options, fastest.tokens_per_s) for options in choices]
        mixed = self._allocate(_mix(choices, np.argmax(net_gains, axis=0)))
        is_complete = fastest.depths[self._min_depths > 0].all()
        return fastest if is_complete and fastest.tokens_per_s >= mixed.tokens_per_s else mixed

    def _allocate(self, options: DraftOptions) -> Allocation:
        def fastest(each: DraftOptions) -> Allocation:
            return TokenRanking(each, self._costs, discount_sd=-WIDTH_COST_MARGIN_SD).fastest()

        best = fastest(options)
        # One promising sequence gets its deep tokens to the top of the ranking, though it alone needs those steps.
        for num_steps in range(best.num_steps if len(self._rows) > 1 else 0, 0, -1):
            shallower = fastest(options.within(num_steps))
            if shallower.tokens_per_s < best.tokens_per_s:
                break
            best = shallower
        return best

    def _without_far_behind(self, options: DraftOptions) -> DraftOptions:
        """Drop sequences that could never repay their catching up, and would block the ranking for the others."""
        if len(self._rows) == 1:
            return options
        lost = options.catch_up_s * len(self._rows) / self._costs.plain_s
        stays = (options.gains.sum(axis=1) > lost) | (self._min_depths > 0)
        return replace(options, gains=options.gains * stays[:, None])

    def _net_gains(self, options: DraftOptions, tokens_per_s: float) -> np.ndarray:
        """Each sequence's net gain at its best depth, if it bears an equal share of a batch drafted that deep."""
        num_rows, depths = len(self._rows), np.arange(1, self._num_positions + 1)
        batch_s = self._costs.width_s()[num_rows * depths] + self._costs.call_s(options.drafters[0], num_rows, depths)
        net = options.gains.cumsum(axis=1) - tokens_per_s * (batch_s / num_rows + options.catch_up_s[:, None])
        return np.where(options.gains > 0, net, -np.inf).max(axis=1)

    def _min_confidence(self, drafter: DrafterName, depths: np.ndarray) -> float:
        """Another step pays while (the run's chance) * (the next token's chance) covers that step and its width."""
        is_own = (self.best.options.drafters == drafter) & (depths > 0)
        num_own, width = int(is_own.sum()), self.best.depths.sum()
        step_s = self._estimates.step(drafter).seconds(num_own) / num_own**2
        # A median, since a jump in the cost of width is paid once and not for each token.
        token_s = np.median(np.diff(self._costs.width_s()[: width + 1]).clip(0))
        acceptance = self._estimates.acceptance(drafter)
        next_chance = acceptance.by_position.rates()[1:4].mean()
        return acceptance.confidence_for(float(self.best.tokens_per_s * (step_s + token_s) / next_chance))

    def _gains_of(self, draft: DraftTokens, index: int) -> np.ndarray:
        if not draft.confidences:
            return self._alone[draft.drafter].gains[index, : len(draft.token_ids)]
        record = self._rows[index].records.get(draft.drafter)
        log_odds = self._estimates.acceptance(draft.drafter).by_confidence.log_odds(confidence_cells(draft.confidences))
        return _run_chances(log_odds + (record.by_confidence.shift if record else 0.0))

    def _catch_up_s(self, drafter: DrafterName) -> float:
        return 0.0 if drafter == NGRAM else self._estimates.step(drafter).per_token_s


def _num_positions_for(row: Row) -> int:
    last_run = max((record.last_run for record in row.records.values()), default=0)
    deepest = max((offer.max_depth for offer in row.offers.values()), default=0)
    return min(deepest, max(NUM_PLANNED_POSITIONS + 2 * last_run, row.min_depth))


def _run_chances(log_odds: np.ndarray) -> np.ndarray:
    return np.maximum(sigmoid(log_odds).cumprod(axis=-1), _MIN_GAIN)


def _mix(choices: Sequence[DraftOptions], picks: np.ndarray) -> DraftOptions:
    """Row i is taken from `choices[picks[i]]`."""
    return DraftOptions(
        drafters=np.choose(picks, [each.drafters for each in choices]),
        gains=np.choose(picks[:, None], [each.gains for each in choices]),
        min_depths=choices[0].min_depths,
        catch_up_s=np.choose(picks, [each.catch_up_s for each in choices]),
    )

"""Plans one round: a drafter, a depth and a confidence threshold for each sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from specdec_core.control.acceptance import RequestAcceptance, confidence_cells, first_cell, sigmoid
from specdec_core.control.allocation import Allocation, Lineup, Prices, Prospects
from specdec_core.control.estimates import NGRAM, Estimates
from specdec_core.control.interface import Candidate, DraftTokens, Offer, Order
from specdec_core.settings import DrafterName

LOOKAHEAD = 16  # positions weighed beyond twice the last accepted run: bounds the work of a plan, but not the depth
PAYBACK_TOKENS = 128  # catching up must pay within this many, since most requests end long before their limit
HOPE = 0.65  # a draft that is going well has gains near the usual ones to this power; its order leaves room for that
CAUTION = 0.5  # standard deviations onto the cost of a width: among many widths, some look cheap by chance
OPTIMISM = 0.5  # standard deviations off the cost of a width, so that one which looks dear by chance is tried again
PROBE_OPTIMISM = 1.5
MAX_DOUBT = 0.25  # of a round's cost against a plain one; past this, not even a large gain is believed
CURIOSITY = 2.0  # log-odds added for each unit of their variance: a drafter is given up only once it has been tried
_TINY = 1e-30  # keeps a hopeless token on offer, for when its depth is forced


@dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    """A sequence, once the settings have had their say."""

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
        self._num_positions = max(map(_lookahead, rows))
        self._prices = Prices(estimates, len(rows), context_length, self._num_positions, num_prefill_tokens)
        drafters = sorted({drafter for row in rows for drafter in row.offers})
        self._alone = {drafter: self._prospects(drafter) for drafter in drafters}
        self.best = self._choose()

    def orders(self) -> dict[str, Order]:
        """The best allocation, with room for each draft to run on while it is confident."""
        planned = self.best.depths
        if not planned.any():
            return {}
        prospects = self.best.prospects
        # A draft that stopped for want of confidence could end under its minimum depth.
        may_stop = (prospects.drafters != NGRAM) & (self._min_depths <= 1) & [row.is_automatic for row in self._rows]
        # A call lasts as long as its longest draft, so the more sequences share it, the less an early stop saves.
        power = 1 - (1 - HOPE) * may_stop / np.count_nonzero(planned)
        hopes = prospects.gains ** power[:, None] * (planned > 0)[:, None]
        hopeful = Lineup(replace(prospects, gains=hopes, min_depths=planned), self._prices, optimism=OPTIMISM)
        depths = hopeful.at_rate(self.best.tokens_per_s).depths
        drafters = prospects.drafters.tolist()
        thresholds = {
            drafter: self._min_confidence(drafter, depths)
            for drafter in set(prospects.drafters[may_stop & (planned > 0)].tolist())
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
    def is_gain_in_doubt(self) -> bool:
        """Whether the plan could be no faster than plain decoding, for all that the timings show."""
        if not self.best.depths.any() or self._min_depths.any():
            return False
        gain = self.best.tokens_per_s * self._prices.plain_s / len(self._rows) - 1
        doubt = float(self._prices.doubts[self.best.depths.sum()])
        return gain < 2 * doubt or doubt > MAX_DOUBT

    def probe(self, drafter: DrafterName) -> Probe:
        """The depth predicted best for a drafter that the plan left out, on the sequence where trying is cheapest."""
        index = min(
            (index for index, row in enumerate(self._rows) if row.is_automatic and drafter in row.offers),
            key=lambda index: (self.best.depths[index] > 0, self._rows[index].offers[drafter].num_behind),
        )
        is_probed = np.arange(len(self._rows)) == index
        prospects = replace(self._alone[drafter], gains=self._alone[drafter].gains * is_probed[:, None])
        depth = Lineup(prospects, self._prices, optimism=PROBE_OPTIMISM).fastest(min_tokens=1).depths[index]
        row = self._rows[index]
        forgone = self.best.prospects.gains[index, : self.best.depths[index]].sum()
        cost_s = (
            self._prices.width_s()[depth] + self._prices.call_s(drafter, 1, depth) + forgone / self.best.tokens_per_s
        )
        cost_s += row.offers[drafter].num_behind * self._catch_up_s(drafter)
        order = Order(drafter=drafter, depth=int(depth))
        return Probe(row.candidate.sequence_id, order, float(cost_s), float(prospects.gains[index, :depth].sum()))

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
        prospects = replace(self.best.prospects, gains=gains, min_depths=min_depths)
        lineup = Lineup(prospects, self._prices, optimism=OPTIMISM, is_drafted=True)
        depths = lineup.at_rate(self.best.tokens_per_s).depths
        return {sequence_id: int(depths[indices[sequence_id]]) for sequence_id in drafts}

    def _prospects(self, drafter: DrafterName) -> Prospects:
        """What one drafter could do for every sequence that it made an offer for."""
        offers = [row.offers.get(drafter, Offer(max_depth=0)) for row in self._rows]
        shifts = [row.records[drafter].by_position.shift if drafter in row.records else 0.0 for row in self._rows]
        positions = np.arange(self._num_positions)
        cells = np.add.outer([first_cell(offer.match_length) for offer in offers], positions)
        pooled = self._estimates.acceptance(drafter).by_position
        curiosity = 0.0 if drafter == NGRAM else CURIOSITY * pooled.shift_variance()
        log_odds = pooled.log_odds(cells) + np.array(shifts)[:, None] + curiosity
        gains = _run_chances(log_odds) * np.greater.outer([offer.max_depth for offer in offers], positions)
        # Catching up is paid once and serves all the rounds that follow.
        payback = np.array([min(max(row.candidate.num_remaining, 1), PAYBACK_TOKENS) for row in self._rows])
        share = np.minimum((1 + gains[:, :4].sum(axis=1)) / payback, 1)
        return Prospects(
            drafters=np.full(len(offers), drafter),
            gains=gains,
            min_depths=self._min_depths,
            catch_up_s=share * [offer.num_behind for offer in offers] * self._catch_up_s(drafter),
        )

    def _choose(self) -> Allocation:
        """Weigh each drafter alone against a mix in which each sequence takes the one that suits it."""
        options = [self._without_laggards(prospects) for prospects in self._alone.values()]
        fastest = max(map(self._allocate, options), key=lambda allocation: allocation.tokens_per_s)
        if len(options) == 1 or len(self._rows) == 1:
            return fastest
        worth = [self._worth(prospects, fastest.tokens_per_s) for prospects in options]
        mixed = self._allocate(_mix(options, np.argmax(worth, axis=0)))
        is_complete = fastest.depths[self._min_depths > 0].all()
        return fastest if is_complete and fastest.tokens_per_s >= mixed.tokens_per_s else mixed

    def _allocate(self, prospects: Prospects) -> Allocation:
        best = Lineup(prospects, self._prices, optimism=-CAUTION).fastest()
        # One promising sequence gets its deep tokens to the front of the line, though it alone needs those steps.
        for num_steps in range(best.num_steps if len(self._rows) > 1 else 0, 0, -1):
            shallower = Lineup(prospects.within(num_steps), self._prices, optimism=-CAUTION).fastest()
            if shallower.tokens_per_s < best.tokens_per_s:
                break
            best = shallower
        return best

    def _without_laggards(self, prospects: Prospects) -> Prospects:
        """Drop sequences that could never repay their catching up, which would hold up the line for the others."""
        if len(self._rows) == 1:
            return prospects
        lost = prospects.catch_up_s * len(self._rows) / self._prices.plain_s
        stays = (prospects.gains.sum(axis=1) > lost) | (self._min_depths > 0)
        return replace(prospects, gains=prospects.gains * stays[:, None])

    def _worth(self, prospects: Prospects, tokens_per_s: float) -> np.ndarray:
        """Each sequence's net gain at its best depth, if it bears an equal share of a batch drafted that deep."""
        num_rows, depths = len(self._rows), np.arange(1, self._num_positions + 1)
        batch_s = self._prices.width_s()[num_rows * depths] + self._prices.call_s(
            prospects.drafters[0], num_rows, depths
        )
        net = prospects.gains.cumsum(axis=1) - tokens_per_s * (batch_s / num_rows + prospects.catch_up_s[:, None])
        return np.where(prospects.gains > 0, net, -np.inf).max(axis=1)

    def _min_confidence(self, drafter: DrafterName, depths: np.ndarray) -> float:
        """Another step pays while (the run's chance) * (the next token's chance) covers that step and its width."""
        is_own = (self.best.prospects.drafters == drafter) & (depths > 0)
        num_own, width = int(is_own.sum()), self.best.depths.sum()
        step_s = self._estimates.step(drafter).seconds(num_own) / num_own**2
        token_s = np.median(np.diff(self._prices.width_s()[: width + 1]).clip(0))  # a step that the plan climbs is sunk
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


def _lookahead(row: Row) -> int:
    last_run = max((record.last_run for record in row.records.values()), default=0)
    deepest = max((offer.max_depth for offer in row.offers.values()), default=0)
    return min(deepest, max(LOOKAHEAD + 2 * last_run, row.min_depth))


def _run_chances(log_odds: np.ndarray) -> np.ndarray:
    return np.maximum(sigmoid(log_odds).cumprod(axis=-1), _TINY)


def _mix(options: Sequence[Prospects], choices: np.ndarray) -> Prospects:
    return Prospects(
        drafters=np.choose(choices, [option.drafters for option in options]),
        gains=np.choose(choices[:, None], [option.gains for option in options]),
        min_depths=options[0].min_depths,
        catch_up_s=np.choose(choices, [option.catch_up_s for option in options]),
    )

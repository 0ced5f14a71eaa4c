"""The JSON that shows what the coordinator believes, and why it chose a depth."""

from typing import TypedDict


class WidthCost(TypedDict):
    width: int
    verify_ms: float


class DrafterStatus(TypedDict):
    step_ms: float  # one draft step, at the present batch size
    catch_up_ms: float  # for each token that the drafter is behind
    acceptance_by_position: list[float]  # from the first; for n-gram lookup, by match length from 1
    tokens_per_s_by_depth: list[float]  # expected over the whole batch, from depth 0
    probe_interval_s: float


class PairStatus(TypedDict):
    """One target replica, and the draft replica that it is bound to."""

    target_id: str
    link: str | None  # the draft replica, if it is bound to one
    key: dict[str, str | int | None]  # the fields of `PairKey`
    policy_version: int
    num_sequences: int  # the batch size that the figures are for
    drafter: str | None
    depth: int  # for a typical sequence; each real one gets its own
    reason: str  # one sentence
    link_ms: float | None
    cost_by_width: list[WidthCost]
    drafters: dict[str, DrafterStatus]


class CoordinatorStatus(TypedDict):
    pairs: list[PairStatus]

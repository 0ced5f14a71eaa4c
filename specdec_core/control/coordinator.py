"""Answers each target's report with its policy. The Ray actor is a thin wrapper."""

from dataclasses import dataclass, replace
from typing import Any

from specdec_core.control.estimates import Estimates, Source
from specdec_core.control.messages import PairKey, Policy, Report
from specdec_core.control.policy import compute_policy, rule_now
from specdec_core.control.status import describe

TARGET_SILENT_AFTER_S = 30.0  # a target that dies cannot say so, and must not keep its share for ever
MIN_CLAIM = 0.05  # on a draft, for a target that is idle or gains nothing: its probes must still be answered


@dataclass(frozen=True)
class _Target:
    key: PairKey
    report: Report
    reported_s: float
    claim: float  # on its draft: the sequences' worth of tokens that drafting adds
    policy: Policy


class CoordinatorState:
    def __init__(self, learnt: dict[PairKey, Estimates] | None = None) -> None:
        self.learnt = learnt or {}
        self._targets: dict[str, _Target] = {}

    def report(self, now_s: float, target_id: str, key: PairKey, report: Report) -> Policy:
        estimates, state, last = report.estimates, report.state, self._targets.pop(target_id, None)
        is_busy = not last or estimates.verify.num_samples != last.report.estimates.verify.num_samples
        # A stored key may name no hardware for the draft.
        if learnt := self.learnt.get(key) or self.learnt.get(replace(key, draft_hardware=None)):
            estimates.inherit(learnt)
        if is_busy or key not in self.learnt:
            self.learnt[key] = estimates

        self._targets = {
            name: each for name, each in self._targets.items() if now_s - each.reported_s < TARGET_SILENT_AFTER_S
        }
        sources: list[Source] = ["model"] if state.settings.ahead == "off" else ["model", "ahead"]
        speedup = max(rule_now(estimates, state, source).speedup for source in sources)
        claim = max(state.num_sequences * (speedup - 1), MIN_CLAIM) if is_busy else MIN_CLAIM
        rivals = [each for each in self._targets.values() if state.link and each.report.state.link == state.link]
        policy = compute_policy(estimates, state, share=claim / (claim + sum(each.claim for each in rivals)))
        policy = replace(policy, version=report.policy_version + 1, learnt=estimates)
        self._targets[target_id] = _Target(key, report, now_s, claim, policy)
        return policy

    def drop(self, target_id: str) -> None:
        self._targets.pop(target_id, None)

    def status(self) -> dict[str, Any]:
        pairs = [describe(name, each.key, each.report, each.policy) for name, each in sorted(self._targets.items())]
        return {"pairs": pairs}

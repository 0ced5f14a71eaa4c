"""Pools the samples of all targets, and answers each report with a policy. The Ray actor is a thin wrapper."""

from copy import deepcopy
from dataclasses import dataclass, replace

from specdec_core.control.costs import LinkTime
from specdec_core.control.estimates import REMOTE, Estimates
from specdec_core.control.explain import describe
from specdec_core.control.forecast import Forecast, allows
from specdec_core.control.messages import PairKey, Policy, Report, Situation
from specdec_core.control.status import CoordinatorStatus

TARGET_SILENT_AFTER_S = 30.0  # a target that dies cannot say so, and must not be shown for ever
REMEASURE_DRAFT_AFTER_S = 600.0  # of work without the draft; otherwise a draft at zero replicas is never timed again
# Stored costs are aged by this at a start. An upgrade can change them under the same key, and the new calibration must
# be able to move them.
RESTART_AGE_S = 600.0
# Of a cost's level between replicas of one key. Without it, one replica's noisy neighbour bends the shape for all.
REPLICA_LEVEL_VARIANCE = 0.1**2


@dataclass(kw_only=True)
class _Target:
    key: PairKey
    link: LinkTime
    situation: Situation
    reported_s: float
    num_samples: int = 0
    policy_version: int = 0


class CoordinatorState:
    def __init__(self, learnt: dict[PairKey, Estimates] | None = None) -> None:
        self.learnt = learnt or {}
        for estimates in self.learnt.values():
            for curve in estimates.curves:
                curve.age(RESTART_AGE_S)
        self._targets: dict[str, _Target] = {}
        self._last_reporters: dict[PairKey, str] = {}

    def report(self, now_s: float, target_id: str, key: PairKey, report: Report) -> Policy:
        self._targets = {
            name: target
            for name, target in self._targets.items()
            if name == target_id or now_s - target.reported_s < TARGET_SILENT_AFTER_S
        }
        target = self._targets.get(target_id)
        if target is None or target.key != key:
            target = self._targets[target_id] = self._admit(now_s, key, report)
        self._learn(target_id, target, report)
        target.situation, target.reported_s = report.situation, now_s
        target.policy_version = max(target.policy_version, report.policy_version) + 1
        return Policy(
            version=target.policy_version,
            estimates=deepcopy(self._estimates(target)),
            num_samples=target.num_samples,
            is_draft_worth_waking=self._is_draft_worth_waking(target),
        )

    def drop(self, target_id: str) -> None:
        self._targets.pop(target_id, None)

    def status(self) -> CoordinatorStatus:
        return {
            "pairs": [
                describe(target_id, target.key, target.policy_version, self._estimates(target), target.situation)
                for target_id, target in sorted(self._targets.items())
            ]
        }

    def _admit(self, now_s: float, key: PairKey, report: Report) -> _Target:
        num_counted = 0
        if key not in self.learnt:
            self.learnt[key], num_counted = deepcopy(report.estimates), report.num_samples
        link = deepcopy(report.estimates.link) if report.estimates.link.recent_s else self.learnt[key].link.as_guess()
        return _Target(key=key, link=link, situation=report.situation, reported_s=now_s, num_samples=num_counted)

    def _learn(self, target_id: str, target: _Target, report: Report) -> None:
        num_new = report.num_samples - target.num_samples  # the rest came before, in a report whose answer was lost
        if num_new <= 0:
            return
        estimates = self.learnt[target.key]
        if self._last_reporters.get(target.key) != target_id:
            self._last_reporters[target.key] = target_id
            for curve in estimates.curves:
                curve.add_level_variance(REPLICA_LEVEL_VARIANCE)
        estimates.link = target.link
        for sample in report.samples[-num_new:]:
            estimates.add(sample)
        target.link, target.num_samples = estimates.link, report.num_samples

    def _estimates(self, target: _Target) -> Estimates:
        return replace(self.learnt[target.key], link=target.link)

    def _is_draft_worth_waking(self, target: _Target) -> bool:
        situation, estimates = target.situation, self._estimates(target)
        if not allows(situation.settings, REMOTE):
            return False
        if situation.settings.policy == "auto" and estimates.since_remote_s > REMEASURE_DRAFT_AFTER_S:
            return situation.settings.max_depth != 0
        if situation.link is not None:  # a slow link is no reason to let go: only its heartbeats can show it recover
            estimates = replace(estimates, link=LinkTime())
        forecast = Forecast(estimates, situation.settings, situation.num_sequences, situation.context_length)
        return forecast.would_use(REMOTE, num_pending_tokens=situation.context_length)

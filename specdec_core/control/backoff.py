"""When to try a drafter again: one that the plan leaves out, and one that missed its deadline."""

from specdec_core.control.estimates import REMOTE
from specdec_core.settings import DrafterName

MIN_PROBE_INTERVAL_S = 1.0  # or a drafter that was just left out is tried again in the next round
MAX_PROBE_INTERVAL_S = 16.0  # or one that has become useful stays unused; only the shares below make it longer
# The most decoding time that probes may take, or they make the service slower than plain decoding. Catching up costs a
# draft model about 1% by itself, so with less it could never be probed within one long request.
REMOTE_PROBE_SHARE = 0.015
LOCAL_PROBE_SHARE = 0.004

DEADLINE_SLACK_S = 0.25  # beyond twice the expected time, or a busy machine passes for a dead draft
UNTIMED_DEADLINE_SLACK_S = 1.0  # for a draft whose cost is still a guess, or a slow one is never timed
MAX_DEADLINE_FACTOR = 4  # the deadline doubles with each miss; unbounded, a dead draft holds up rounds ever longer
MAX_PAUSE_FACTOR = 64  # of the last wait. A draft that is always late costs under 2%, and is still asked again
DRAFT_SILENT_AFTER_S = 5.0  # ten heartbeats; after that the status must not claim that the draft is in use


class ProbeSchedule:
    """Probes of one drafter. Time here is time spent decoding at automatic depth, so idling earns no probes."""

    def __init__(self, drafter: DrafterName) -> None:
        self._share = REMOTE_PROBE_SHARE if drafter == REMOTE else LOCAL_PROBE_SHARE
        self._backoff_s = MIN_PROBE_INTERVAL_S
        self._cost_s = 0.0
        self._waited_s = 0.0

    @property
    def interval_s(self) -> float:
        return max(self._backoff_s, self._cost_s / self._share)

    @property
    def is_due(self) -> bool:
        return self._waited_s >= self._backoff_s

    def wait(self, elapsed_s: float) -> None:
        self._waited_s += elapsed_s

    def try_to_spend(self, cost_s: float) -> bool:
        self._cost_s = cost_s
        if self._waited_s < self.interval_s:
            return False
        self._waited_s = 0.0
        self._backoff_s = min(2 * self._backoff_s, MAX_PROBE_INTERVAL_S)
        return True

    def reset(self) -> None:
        """The drafter is in use, or did better than predicted."""
        self._backoff_s, self._cost_s, self._waited_s = MIN_PROBE_INTERVAL_S, 0.0, 0.0


class DraftDeadline:
    """How long to wait for the remote draft, and when not to ask it. A frozen or dead one costs one deadline."""

    def __init__(self) -> None:
        self._num_late = 0  # in a row
        self._resume_s = float("-inf")
        self._heard_s = float("-inf")
        self._is_overdue = False  # nothing has come over the link since a deadline passed

    def allows(self, now_s: float) -> bool:
        return not self._is_overdue and now_s >= self._resume_s

    def is_silent(self, now_s: float) -> bool:
        return self._is_overdue or now_s - self._heard_s > DRAFT_SILENT_AFTER_S

    def deadline_s(self, expected_s: float, is_timed: bool) -> float:
        # It grows with each miss: a draft that is merely slow must get an answer in, or its cost is never learnt.
        factor = min(2**self._num_late, MAX_DEADLINE_FACTOR)
        return factor * (2 * expected_s + (DEADLINE_SLACK_S if is_timed else UNTIMED_DEADLINE_SLACK_S))

    def missed(self, now_s: float, waited_s: float) -> None:
        self._is_overdue = True
        if self._num_late:  # its heartbeats come but its drafts do not
            self._resume_s = now_s + waited_s * min(2**self._num_late, MAX_PAUSE_FACTOR)
        self._num_late += 1

    def heard(self, now_s: float) -> None:
        self._is_overdue, self._heard_s = False, now_s

    def answered(self, now_s: float) -> None:
        self.heard(now_s)
        self._num_late = 0

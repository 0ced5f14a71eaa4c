"""The recurrent states that the prefix cache keeps, and their share of a hybrid model's budget."""

from collections import OrderedDict

from specdec_core.backends.interface import State

STATES_PER_SEQUENCE = 3  # in a forward: the state before it, the one after, and the one at the last page boundary
MIN_STATE_SHARE, MAX_STATE_SHARE = 1 / 4, 1 / 2  # of the budget
WANTED_STATES = 8 * STATES_PER_SEQUENCE


def budget_for_context(kv_bytes: int, state_bytes: int) -> int:
    """The budget that holds one whole context's KV, with a hybrid's states on top."""
    if not state_bytes:
        return kv_bytes
    return max(kv_bytes + WANTED_STATES * state_bytes, int(kv_bytes / (1 - MIN_STATE_SHARE)) + 1)


def count_states(budget_bytes: int, kv_bytes: int, state_bytes: int) -> int:
    """How many states a budget holds: what one whole context's KV leaves, and if possible two sequences' or more."""
    wanted = max(budget_bytes - kv_bytes, MIN_STATE_SHARE * budget_bytes, 2 * STATES_PER_SEQUENCE * state_bytes)
    return max(int(min(wanted, MAX_STATE_SHARE * budget_bytes) // state_bytes), STATES_PER_SEQUENCE)


class Snapshots:
    """States at page boundaries, by page key. Open sequences come first, and these get the room that is left."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._states: OrderedDict[bytes, State] = OrderedDict()  # the first to be evicted comes first
        self._reused: set[bytes] = set()

    def get(self, key: bytes) -> State | None:
        if key in self._states:
            self._states.move_to_end(key)
            self._reused.add(key)
        return self._states.get(key)

    def put(self, key: bytes, state: State) -> None:
        self._states[key] = state

    def supersede(self, key: bytes) -> None:
        """Evict this state first, as its prompt has later ones. One that a prompt started from keeps its place."""
        if key in self._states and key not in self._reused:
            self._states.move_to_end(key, last=False)

    def leave_room_for(self, num_states: int) -> None:
        while len(self._states) > max(0, self.capacity - num_states):
            self._reused.discard(self._states.popitem(last=False)[0])

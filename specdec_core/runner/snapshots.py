"""The recurrent states that the prefix cache keeps."""

from collections import OrderedDict

from specdec_core.backends.interface import State


class Snapshots:
    """States at page boundaries, by page key. Open sequences come first, and these get the room that is left."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._states: OrderedDict[bytes, State] = OrderedDict()

    def get(self, key: bytes) -> State | None:
        if key in self._states:
            self._states.move_to_end(key)
        return self._states.get(key)

    def put(self, key: bytes, state: State) -> None:
        self._states[key] = state

    def leave_room_for(self, num_states: int) -> None:
        while len(self._states) > max(0, self.capacity - num_states):
            self._states.popitem(last=False)

"""Tensor parallelism's runners: rank 0 sends each call that it makes to the other ranks, which repeat it.

Bookkeeping is deterministic, so all runners stay in the same state. Calls travel as lines of JSON, with a head's
hidden states as safetensors, so that reading one can never run code.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import safetensors.torch

from specdec_core.backends.interface import Output
from specdec_core.errors import Overloaded
from specdec_core.runner.interface import ForwardInput, Leaf

BOOKKEEPING_METHODS = frozenset({"open", "fork", "reserve", "finalise", "truncate", "close"})


class Peers(Protocol):
    """The other ranks."""

    def queue(self, call: bytes) -> None:
        """Keep a call to send with the next forward."""

    def run_together(self, forward: Callable[[], Output]) -> Output:
        """Send the queued calls, the last of which is this forward, and run it."""


class ReplicatedRunner:
    """Wraps rank 0's runner with the index `index`, so that the other ranks follow it."""

    def __init__(self, peers: Peers, index: int, runner: Any) -> None:
        self._peers, self._index, self._runner = peers, index, runner

    def __getattr__(self, name: str) -> Any:
        return partial(self._replicate, name) if name in BOOKKEEPING_METHODS else getattr(self._runner, name)

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        self._queue("forward", inputs)
        return self._peers.run_together(partial(self._runner.forward, inputs, keep_hidden=keep_hidden))

    def _replicate(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._runner, method)(*arguments)
        self._queue(method, *arguments)
        return result

    def _queue(self, method: str, *arguments: Any) -> None:
        self._peers.queue(json.dumps([self._index, method, arguments], default=_encode_argument).encode())


def repeat_calls(calls: bytes, runners: Sequence[Any]) -> None:
    """Make rank 0's calls, one on each line, on this rank's runners."""
    for index, method, arguments in map(json.loads, calls.splitlines()):
        if method == "forward":
            arguments = [[_decode_input(*fields) for fields in arguments[0]]]
        elif method not in BOOKKEEPING_METHODS:
            raise ValueError(f"a runner has no method {method!r} to repeat")
        elif method == "truncate" and len(arguments) == 3 and arguments[2]:
            arguments[2] = Leaf(*arguments[2])
        with contextlib.suppress(Overloaded):  # rank 0 finds the same
            getattr(runners[index], method)(*arguments)


def _encode_argument(value: Any) -> Any:
    if not isinstance(value, ForwardInput):
        return list(value)  # token ids, in any kind of sequence
    hidden = None
    if value.hidden is not None:
        hidden = base64.b64encode(safetensors.torch.save({"hidden": value.hidden.cpu().contiguous()})).decode()
    return [value.sequence_id, value.token_ids, value.num_logits, value.num_guesses, hidden, value.leaves]


def _decode_input(
    sequence_id: str, token_ids: list[int], num_logits: int, num_guesses: int, hidden: str | None, leaves: list[Any]
) -> ForwardInput:
    states = safetensors.torch.load(base64.b64decode(hidden))["hidden"] if hidden else None
    return ForwardInput(sequence_id, token_ids, num_logits, num_guesses, states, [Leaf(*leaf) for leaf in leaves])

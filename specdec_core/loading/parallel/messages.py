"""What rank 0 sends the other ranks: its settings, then the calls that it made to its runners.

Messages are JSON, with a head's hidden states as safetensors, so that reading one can never run code.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import safetensors.torch

from specdec_core.runner.interface import ForwardInput, Leaf
from specdec_core.settings import ModelSettings

BOOKKEEPING_METHODS = frozenset({"open", "fork", "reserve", "finalise", "truncate", "close"})


class Call(NamedTuple):
    runner: int  # its index in `LoadedTarget.runners`
    method: str
    arguments: Sequence[Any]


def encode_settings(settings: ModelSettings) -> bytes:
    return json.dumps(asdict(settings)).encode()


def decode_settings(data: bytes) -> ModelSettings:
    return ModelSettings(**json.loads(data))


def encode_call(call: Call) -> str:
    """Encode it at once, since the caller may go on to change a list that it passed."""
    return json.dumps(call, default=_encode_argument)


def join_calls(encoded: Sequence[str]) -> bytes:
    return "\n".join(encoded).encode()


def decode_calls(data: bytes) -> list[Call]:
    return [_decode_call(*json.loads(line)) for line in data.splitlines()]


def _encode_argument(value: Any) -> Any:
    if not isinstance(value, ForwardInput):
        return list(value)  # token ids, in any kind of sequence
    hidden = None
    if value.hidden is not None:
        hidden = base64.b64encode(safetensors.torch.save({"hidden": value.hidden.cpu().contiguous()})).decode()
    return [value.sequence_id, value.token_ids, value.num_logits, value.num_guesses, hidden, value.leaves]


def _decode_call(runner: int, method: str, arguments: list[Any]) -> Call:
    if method == "forward":
        return Call(runner, method, [[_decode_input(*fields) for fields in arguments[0]]])
    if method not in BOOKKEEPING_METHODS:
        raise ValueError(f"a runner has no method {method!r} to repeat")
    if method == "truncate" and len(arguments) == 3 and arguments[2]:
        arguments[2] = Leaf(*arguments[2])
    return Call(runner, method, arguments)


def _decode_input(
    sequence_id: str, token_ids: list[int], num_logits: int, num_guesses: int, hidden: str | None, leaves: list[Any]
) -> ForwardInput:
    states = safetensors.torch.load(base64.b64decode(hidden))["hidden"] if hidden else None
    return ForwardInput(sequence_id, token_ids, num_logits, num_guesses, states, [Leaf(*leaf) for leaf in leaves])

"""Resumes a stream whose gateway has died: the client calls again, and passes on only what it has not had yet.

That is exact because one seed gives one text.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from specdec_core.errors import Unavailable
from specdec_core.frontend.request import Request
from specdec_core.frontend.wire import write_request
from specdec_core.proto.inference_pb2 import GenerateReply, GenerateRequest, ToolCallDelta

RANDOM_SEED = -1

_MUST_REPEAT = ("token_ids", "text", "reasoning")
_GROWING = (*_MUST_REPEAT, "token_origins", "logprobs", "tool_calls", "warnings")


@dataclass(slots=True)
class _StreamedCall:
    """A tool call whose deltas have begun. Each new gRPC call sends them from the start, under a new id."""

    id: str  # as the caller knows it
    latest_id: str = ""
    num_received: int = 0  # characters of its arguments, on the present gRPC call
    num_passed_on: int = 0


class Resumption:
    """One request, over however many calls it takes."""

    def __init__(self, validated: Request) -> None:
        request = write_request(validated)
        if not request.HasField("seed") or request.seed == RANDOM_SEED:
            request.seed = secrets.randbits(63)
        self._request = request
        self.is_complete = False
        self._warnings = validated.warnings  # of what was left out here, which the service never sees
        self._passed_on: dict[int, list[bytes]] = {}  # by choice; serialised, since the caller may change a reply
        self._repeats: dict[int, GenerateReply] = {}  # by choice, what the present call will say again
        self._calls: dict[tuple[int, int], _StreamedCall] = {}  # by choice and index

    def next_request(self) -> GenerateRequest:
        """The request for the next call, which holds the tokens that have come so far."""
        self._repeats = {
            index: join_replies(map(GenerateReply.FromString, replies)) for index, replies in self._passed_on.items()
        }
        if self._repeats and not self._request.HasField("logprobs"):  # those come only with tokens that are generated
            self._request.ClearField("resume_token_ids")
            for index in range(self._request.n or 1):
                had = self._repeats.get(index, GenerateReply())
                self._request.resume_token_ids.add(ids=had.token_ids[: -1 if had.finish_reason else None])
        return self._request

    def keep_new_part(self, reply: GenerateReply) -> bool:
        """Cut from the reply what an earlier call gave, and say whether anything is left."""
        if reply.finish_reason:
            reply.warnings.extend(self._warnings)
        if (repeat := self._repeats.get(reply.choice_index)) is not None:
            _cut_repeat(reply, repeat)
        self._keep_new_arguments(reply)
        if all(field.name == "choice_index" for field, _ in reply.ListFields()):  # or it only keeps the call alive
            return False
        self._passed_on.setdefault(reply.choice_index, []).append(reply.SerializeToString())
        self.is_complete = reply.HasField("usage")
        return True

    def _keep_new_arguments(self, reply: GenerateReply) -> None:
        """Cut the repeated part from the deltas of tool calls, and give each call the id that it first had."""
        new_pieces = []
        for piece in reply.tool_call_deltas:
            call = self._calls.setdefault((reply.choice_index, piece.index), _StreamedCall(piece.id))
            is_first = not call.latest_id
            if piece.id:
                call.latest_id, call.num_received = piece.id, 0
            new_text = piece.arguments_json[call.num_passed_on - call.num_received :]
            call.num_received += len(piece.arguments_json)
            call.num_passed_on += len(new_text)
            if is_first:
                new_pieces.append(piece)
            elif new_text:
                new_pieces.append(ToolCallDelta(index=piece.index, arguments_json=new_text))
        reply.ClearField("tool_call_deltas")
        reply.tool_call_deltas.extend(new_pieces)
        for whole in reply.tool_calls:
            whole.id = next((call.id for call in self._calls.values() if call.latest_id == whole.id), whole.id)


def join_replies(replies: Iterable[GenerateReply]) -> GenerateReply:
    """Join the replies of one choice into one."""
    whole, texts, thoughts = GenerateReply(), [], []
    for reply in replies:
        whole.MergeFrom(reply)  # appends to lists, but replaces strings
        texts.append(reply.text)
        thoughts.append(reply.reasoning)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    whole.ClearField("prompt_progress")
    whole.ClearField("tool_call_deltas")
    return whole


def _cut_repeat(reply: GenerateReply, repeat: GenerateReply) -> None:
    """Remove from both the start that they share."""
    for name in _GROWING:
        new, old = getattr(reply, name), getattr(repeat, name)
        length = min(len(new), len(old))
        if name in _MUST_REPEAT and new[:length] != old[:length]:
            raise Unavailable("the call broke off, and the next one gave another answer")
        for message, value in ((reply, new), (repeat, old)):
            if isinstance(value, str):
                setattr(message, name, value[length:])
            else:
                del value[:length]
    if not reply.token_ids:
        reply.ClearField("rounds")
    if repeat.finish_reason:
        reply.ClearField("finish_reason")
        reply.ClearField("stop_string")

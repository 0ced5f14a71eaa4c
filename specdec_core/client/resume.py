"""Resumes a stream whose gateway has died: the client calls again, and passes on only what it has not had yet.

That is exact because one seed gives one text.
"""

import secrets
import time
from collections.abc import Iterable

import grpc

from specdec_core.errors import Unavailable
from specdec_core.frontend.request import Request
from specdec_core.frontend.wire import OWN_FAILURE, write_request
from specdec_core.proto.inference_pb2 import GenerateReply

PAUSES_S = (0, 0.25, 0.5, 1, 2, 4, 8, 16)  # before each new call, until one brings something new
RANDOM_SEED = -1

_MUST_REPEAT = ("token_ids", "text", "reasoning")
_GROWING = (*_MUST_REPEAT, "token_origins", "logprobs", "tool_calls", "warnings")


class Resumption:
    """One request, over however many calls it takes."""

    def __init__(self, validated: Request, timeout_s: float | None) -> None:
        request = write_request(validated)
        if not request.HasField("seed") or request.seed == RANDOM_SEED:
            request.seed = secrets.randbits(63)
        self.request = request
        self.is_complete = False
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        self._warnings = validated.warnings  # of what was left out here, which the service never sees
        self._was_answered = False
        self._num_failures = 0  # since the last new reply
        self._passed_on: dict[int, list[bytes]] = {}  # by choice; serialised, since the caller may change a reply
        self._repeats: dict[int, GenerateReply] = {}  # by choice, what the present call will say again

    @property
    def left_s(self) -> float | None:
        return None if self._deadline_s is None else max(0.0, self._deadline_s - time.monotonic())

    def keep_new_part(self, reply: GenerateReply) -> bool:
        """Cut from the reply what an earlier call gave, and say whether anything is left."""
        self._was_answered = True
        if reply.finish_reason:
            reply.warnings.extend(self._warnings)
        if (repeat := self._repeats.get(reply.choice_index)) is not None:
            _cut_repeat(reply, repeat)
        if all(field.name == "choice_index" for field, _ in reply.ListFields()):  # or it only keeps the call alive
            return False
        self._passed_on.setdefault(reply.choice_index, []).append(reply.SerializeToString())
        self._num_failures = 0
        self.is_complete = reply.HasField("usage")
        return True

    def pause_s_after(self, error: grpc.RpcError) -> float:
        """Prepare the next call and say how long to wait before it, or raise the error if none is worth making."""
        if self._num_failures == len(PAUSES_S) or not self._is_transient(error):
            raise error
        self._repeats = {
            index: join_replies(map(GenerateReply.FromString, replies)) for index, replies in self._passed_on.items()
        }
        self._set_resume_token_ids()
        pause_s, left_s = PAUSES_S[self._num_failures], self.left_s
        self._num_failures += 1
        return pause_s if left_s is None else min(pause_s, left_s)

    def _is_transient(self, error: grpc.RpcError) -> bool:
        if (error.details() or "").startswith(OWN_FAILURE):
            return False
        if error.code() == grpc.StatusCode.INTERNAL:
            return True
        # A wrong address and a full queue fail at once. But a request that had a place waits for another.
        is_under_way = self._was_answered or self._num_failures > 0
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return self._num_failures > 0
        return is_under_way and error.code() == grpc.StatusCode.UNAVAILABLE

    def _set_resume_token_ids(self) -> None:
        self.request.ClearField("resume_token_ids")
        if not self._repeats or self.request.HasField("logprobs"):  # those come only with tokens that are generated
            return
        for index in range(self.request.n or 1):
            had = self._repeats.get(index, GenerateReply())
            self.request.resume_token_ids.add(ids=had.token_ids[: -1 if had.finish_reason else None])


def join_replies(replies: Iterable[GenerateReply]) -> GenerateReply:
    """Join the replies of one choice into one."""
    whole, texts, thoughts = GenerateReply(), [], []
    for reply in replies:
        whole.MergeFrom(reply)  # appends to lists, but replaces strings
        texts.append(reply.text)
        thoughts.append(reply.reasoning)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    whole.ClearField("prompt_progress")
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

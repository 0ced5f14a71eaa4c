"""Writes a delta as a `GenerateReply`, which gRPC sends and `LLM` returns."""

from dataclasses import asdict

from google.protobuf.json_format import ParseDict

from specdec_core.frontend.deltas import Delta, Logprob, Position, round_fields
from specdec_core.proto import inference_pb2 as pb
from specdec_core.text.tools.calls import ToolCallDelta


def write_reply(delta: Delta, with_rounds: bool = False) -> pb.GenerateReply:
    reply = pb.GenerateReply(
        text=delta.text,
        choice_index=delta.index,
        token_ids=[token.id for token in delta.tokens],
        token_origins=[token.origin for token in delta.tokens],
        logprobs=map(_position, delta.logprobs),
        reasoning=delta.reasoning,
        tool_calls=[pb.ToolCall(id=c.id, name=c.name, arguments_json=c.arguments) for c in delta.tool_calls],
        tool_call_deltas=map(_call_delta, delta.call_deltas),
        finish_reason=delta.finish_reason,
        stop_string=delta.stop_string,
        warnings=delta.warnings,
        prompt_progress=delta.progress._asdict() if delta.progress else None,
        rounds=map(round_fields, delta.rounds) if with_rounds else None,
    )
    if delta.metrics:
        ParseDict({"usage": asdict(delta.usage), "metrics": delta.metrics}, reply, ignore_unknown_fields=True)
    return reply


def _call_delta(piece: ToolCallDelta) -> pb.ToolCallDelta:
    return pb.ToolCallDelta(index=piece.index, id=piece.id, name=piece.name, arguments_json=piece.arguments)


def _position(position: Position) -> pb.TokenLogprobs:
    top = map(_logprob, position.top)
    return pb.TokenLogprobs(token=_logprob(position.token), top=top, text_offset=position.text_offset)


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token_id=logprob.token_id, text=logprob.text, logprob=logprob.value, utf8=logprob.utf8)

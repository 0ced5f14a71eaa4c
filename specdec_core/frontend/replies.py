"""Writes a delta as a `GenerateReply`, which gRPC sends and `LLM` returns."""

from dataclasses import asdict

from google.protobuf.json_format import ParseDict

from specdec_core.frontend.deltas import Delta, Logprob, round_fields
from specdec_core.proto import inference_pb2 as pb


def write_reply(delta: Delta, with_rounds: bool = False) -> pb.GenerateReply:
    """The message for one delta. Only fields with a value are set: protobuf is slow, and this runs for every chunk."""
    reply = pb.GenerateReply(text=delta.text, choice_index=delta.index, reasoning=delta.reasoning)
    reply.token_ids.extend([token.id for token in delta.tokens])
    reply.token_origins.extend([token.origin for token in delta.tokens])
    for position in delta.logprobs:
        top = [_logprob(logprob) for logprob in position.top]
        reply.logprobs.add(token=_logprob(position.token), top=top, text_offset=position.text_offset)
    for piece in delta.call_deltas:
        reply.tool_call_deltas.add(index=piece.index, id=piece.id, name=piece.name, arguments_json=piece.arguments)
    for call in delta.tool_calls:
        reply.tool_calls.add(id=call.id, name=call.name, arguments_json=call.arguments)
    if with_rounds:
        reply.rounds.extend([pb.Round(**round_fields(record)) for record in delta.rounds])
    if delta.progress:
        reply.prompt_progress.processed, reply.prompt_progress.total = delta.progress
    if delta.finish_reason:
        reply.finish_reason = delta.finish_reason
        reply.warnings.extend(delta.warnings)
        if delta.stop_string is not None:
            reply.stop_string = delta.stop_string
    if delta.metrics:
        ParseDict({"usage": asdict(delta.usage), "metrics": delta.metrics}, reply, ignore_unknown_fields=True)
    return reply


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token_id=logprob.token_id, text=logprob.text, logprob=logprob.value, utf8=logprob.utf8)

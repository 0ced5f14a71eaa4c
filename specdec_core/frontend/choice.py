"""Turns one choice's tokens into text. It goes token by token, so nothing depends on how rounds grouped them.

The text passes through the raw stops, then the reply's parser, and then the answer's stops.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from specdec_core.frontend.deltas import Delta, Logprob, Position, Token
from specdec_core.frontend.job import Job
from specdec_core.request import LOWEST_LOGPROB, FinishReason, RoundRecord, SequenceUpdate, TokenLogprobs
from specdec_core.text.codec import Codec
from specdec_core.text.detokenizer import Detokenizer
from specdec_core.text.reply import ReplyParser
from specdec_core.text.stops import StopScanner


class Choice:
    def __init__(self, job: Job, index: int, codec: Codec) -> None:
        self.index = index
        self.sequence = job.sequences[index]
        self.prompt_positions: list[Position] = []  # with `echo` and `logprobs`; a prompt's choices share one list
        self._job = job
        self._codec = codec
        continues_prompt = job.chat is None or bool(job.chat.reply_prefix)
        self._detokenizer = Detokenizer(codec, self.sequence.prompt_ids if continues_prompt else (), job.hidden_ids)
        self._raw_stops = StopScanner(job.raw_stops)
        self._parser = job.chat and ReplyParser(job.call_reader, job.chat.reply_start)
        self._answer_stops = StopScanner(job.answer_stops)
        self._num_undecided = 0  # tokens that may be the start of the reasoning's opening
        # As with a stop token, a stop string may only come after `min_tokens` others.
        self._num_before_stop = self.sequence.sampling.min_tokens - job.num_prefix_tokens
        self._num_chars = 0
        self._has_begun = False
        self._has_called = False

    def advance(self, update: SequenceUpdate) -> Delta:
        """Read the next update. A delta with a finish reason is the last, even if the sequence would go on."""
        delta = Delta(self.index)
        if not self._has_begun:
            self._begin(update, delta)
        record = update.round
        stop_index = len(update.token_ids) - 1 if update.finish_reason == "stop" else None
        for i, token_id in enumerate(update.token_ids):
            if self._stop_string is not None:
                record = record and _cut(record, i)
                break
            piece = "" if i == stop_index else self._detokenizer.push(token_id)
            drafter = record.drafter if record and i < record.num_accepted else None
            delta.tokens.append(Token(token_id, piece, drafter or "target"))
            if update.logprobs:
                delta.logprobs.append(self._position(token_id, update.logprobs[i], self._num_chars))
                self._num_chars += len(piece)
            self._read(piece, delta)
        if record:
            delta.rounds.append(record)
        if update.finish_reason or self._stop_string is not None:
            self._finish(update.finish_reason, delta)
        return delta

    @property
    def _stop_string(self) -> str | None:
        """The one that has matched, if any has."""
        return self._answer_stops.match or self._raw_stops.match

    def _begin(self, update: SequenceUpdate, delta: Delta) -> None:
        """Add what comes before the first new token: the echo, and the output of a request that is being resumed."""
        self._has_begun = True
        delta.text = self._job.echoes[self.index] if self._job.echoes else ""
        self._num_chars = len(delta.text)
        if update.prompt_logprobs is not None:
            self.prompt_positions = self._score_prompt(delta.text, update.prompt_logprobs)
        delta.logprobs += self.prompt_positions
        for token_id in self.sequence.output_ids[self._job.num_prefix_tokens :]:
            if self._stop_string is None:
                delta.tokens.append(Token(token_id, self._detokenizer.push(token_id), "target"))
                self._read(delta.tokens[-1].text, delta)

    def _read(self, piece: str, delta: Delta) -> None:
        """Pass one token's text through the stops and the parser, into the delta."""
        may_stop = self._num_before_stop <= 0
        self._num_before_stop -= 1
        piece = self._raw_stops.push(piece, may_stop=may_stop)
        if (parser := self._parser) and not parser.is_plain:
            was_reasoning = parser.is_reasoning
            piece = self._parse(parser, piece, delta)
            if was_reasoning or parser.is_reasoning:
                delta.num_reasoning_tokens += 1 + self._num_undecided
            self._num_undecided = self._num_undecided + 1 if parser.is_undecided else 0
        delta.text += self._answer_stops.push(piece, may_stop=may_stop)

    def _parse(
        self, parser: ReplyParser, piece: str, delta: Delta, *, is_last: bool = False, is_cut: bool = False
    ) -> str:
        """Give the answer's share of the piece, and put the rest in the delta."""
        parts = parser.push(piece, is_last=is_last, is_cut=is_cut)
        delta.reasoning += parts.reasoning
        delta.add_call_deltas(parts.call_deltas)
        if parts.tool_calls:
            delta.tool_calls += parts.tool_calls
            self._has_called = True
        return parts.text

    def _finish(self, reason: FinishReason | None, delta: Delta) -> None:
        """Release what each step still holds, unless a stop string came before it."""
        if not self._answer_stops.match:
            rest = ""
            if self._stop_string is None:
                rest = self._raw_stops.flush() + self._detokenizer.flush()
            if self._parser:
                is_cut = reason == "length" or self._stop_string is not None
                rest = self._parse(self._parser, rest, delta, is_last=True, is_cut=is_cut)
            delta.text += self._answer_stops.push(rest, may_stop=self._num_before_stop < 0) + self._answer_stops.flush()
        reason = reason if self._stop_string is None else "stop"
        delta.finish_reason = "tool_calls" if reason == "stop" and self._has_called else reason
        delta.stop_string = self._stop_string
        delta.warnings = [*self._job.warnings, *(self._parser.warnings if self._parser else ())]

    def _score_prompt(self, prompt: str, logprobs: Sequence[TokenLogprobs]) -> list[Position]:
        positions, offset, detokenizer = [], 0, Detokenizer(self._codec)
        for token_id, scores in zip(self.sequence.prompt_ids, [None, *logprobs], strict=True):
            positions.append(self._position(token_id, scores, offset))
            text = positions[-1].token.text
            is_spelt_out = token_id in self._codec.hidden_ids and prompt.startswith(text, offset)  # not an added start
            offset += len(text if is_spelt_out else detokenizer.push(token_id))
        return positions

    def _position(self, token_id: int, scores: TokenLogprobs | None, text_offset: int) -> Position:
        if scores is None:
            return Position(self._logprob(token_id, None), [], text_offset)
        top = [self._logprob(*candidate) for candidate in scores.top]
        return Position(self._logprob(token_id, scores.logprob), top, text_offset)

    def _logprob(self, token_id: int, value: float | None) -> Logprob:
        if value is not None and not math.isfinite(value):
            value = LOWEST_LOGPROB
        return Logprob(token_id, self._codec.token_text(token_id), self._codec.token_bytes(token_id), value)


def _cut(record: RoundRecord, num_tokens: int) -> RoundRecord:
    """Shorten a round to a stop string. The guesses past it were neither accepted nor rejected."""
    return replace(record, num_drafted=num_tokens, num_accepted=num_tokens)

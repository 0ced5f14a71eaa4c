"""One choice's tokens to text. It goes token by token, so nothing depends on how rounds grouped them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from deployments.api.events import Delta, Logprob, Position, Token
from deployments.api.job import Job
from specdec_core.request import FinishReason, RoundRecord, SequenceUpdate, TokenLogprobs
from specdec_core.text.codec import Codec
from specdec_core.text.detokenizer import Detokenizer
from specdec_core.text.reply import ReplyParser
from specdec_core.text.stops import StopScanner

IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity


class Choice:
    def __init__(self, job: Job, index: int, codec: Codec) -> None:
        self.index = index
        self.sequence = job.sequences[index]
        self._codec = codec
        self._echo = job.echoes[index] if job.echoes else ""
        continues_prompt = job.chat is None or job.chat.continues
        self._detokenizer = Detokenizer(codec, self.sequence.prompt_ids if continues_prompt else ())
        self._scanner = StopScanner(job.stops)
        self._parser = job.chat and ReplyParser(job.tool_names, starts_in_reasoning=job.chat.starts_in_reasoning)
        self._num_tokens = 0
        self._num_chars = len(self._echo)
        self._has_called = False

    def advance(self, update: SequenceUpdate) -> Delta:
        """A delta with a finish reason is the last, even if the sequence would go on."""
        delta = Delta(index=self.index, text=self._echo)
        self._echo = ""
        if update.prompt_logprobs is not None:
            delta.logprobs = self._prompt_positions(delta.text, update.prompt_logprobs)
        for slot in range(len(update.token_ids)):
            self._read_token(update, slot, delta)
            if self._scanner.has_stopped:
                break
        if update.round:
            is_cut = len(delta.tokens) < len(update.token_ids)
            delta.rounds.append(_cut(update.round, len(delta.tokens)) if is_cut else update.round)
        reason: FinishReason | None = "stop" if self._scanner.has_stopped else update.finish_reason
        if reason and not self._scanner.has_stopped:
            delta.text += self._scanner.push(self._detokenizer.flush(), may_stop=False) + self._scanner.flush()
        if self._parser:
            parts = self._parser.push(delta.text, is_last=reason is not None)
            delta.text, delta.reasoning, delta.tool_calls = parts.text, parts.reasoning, parts.tool_calls
            self._has_called |= bool(parts.tool_calls)
        delta.finish_reason = "tool_calls" if reason == "stop" and self._has_called else reason
        return delta

    def _read_token(self, update: SequenceUpdate, slot: int, delta: Delta) -> None:
        token_id, record = update.token_ids[slot], update.round
        is_stop_token = update.finish_reason == "stop" and slot == len(update.token_ids) - 1
        piece = "" if is_stop_token else self._detokenizer.push(token_id)
        drafter = record.drafter if record and slot < record.num_accepted else None
        delta.tokens.append(Token(token_id, piece, drafter or "target"))
        if update.logprobs:
            delta.logprobs.append(self._position(token_id, update.logprobs[slot], self._num_chars))
        # As with a stop token, a stop string may only come after `min_tokens` others.
        delta.text += self._scanner.push(piece, may_stop=self._num_tokens >= self.sequence.sampling.min_tokens)
        self._num_tokens += 1
        self._num_chars += len(piece)

    def _prompt_positions(self, prompt: str, logprobs: Sequence[TokenLogprobs]) -> list[Position]:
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
            value = IMPOSSIBLE
        return Logprob(token_id, self._codec.token_text(token_id), self._codec.token_bytes(token_id), value)


def _cut(record: RoundRecord, num_tokens: int) -> RoundRecord:
    """Guesses past a stop string were neither accepted nor rejected."""
    return replace(record, num_drafted=num_tokens, num_accepted=num_tokens)

"""One request inside the engine."""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from specdec_core.control.interface import Candidate, Offer
from specdec_core.errors import InvalidRequest
from specdec_core.request import FinishReason, SequenceRequest, TokenLogprobs
from specdec_core.runner.interface import RunnerInfo
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.sampling.state import SamplingState
from specdec_core.sampling.validation import check_options, check_token_ids
from specdec_core.settings import DrafterName


class Priority(NamedTuple):
    """A sequence's place in line. The lesser has the first claim on a slot and on KV."""

    is_over_share: bool  # its request has its share of the slots without it
    arrival: int


class LiveSequence:
    """A request's tokens and sampling state. Both follow from the request alone, so it can be resumed anywhere."""

    def __init__(self, request: SequenceRequest, info: RunnerInfo, grammars: GrammarCompiler) -> None:
        _check(request, info)
        options = request.sampling
        grammar = grammars.compile(options.grammar, request.cache_salt) if options.grammar else None
        self.request = request
        self.id = request.sequence_id
        self.token_ids = list(request.prompt_ids)
        self.sampling = SamplingState(options, request.prompt_ids, info.vocab_size, grammar)
        self.num_remaining = request.max_tokens
        self.finish_reason: FinishReason | None = None
        self.commit(request.output_ids)

        self.priority = Priority(is_over_share=False, arrival=0)
        self.num_computed_tokens = 0  # tokens in the KV cache; all but the last, once it decodes
        self.is_decoding = False
        self.is_suspect = False  # it was in a forward that failed, and runs alone until it has decoded
        self.num_failed_rounds = 0

        # For the first update.
        self.has_reported = False
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.created_s = monotonic()
        self.admitted_s = self.created_s

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs and not self.has_reported

    def candidate(self, offers: Mapping[DrafterName, Offer]) -> Candidate:
        request = self.request
        return Candidate(
            sequence_id=self.id,
            context_length=len(self.token_ids),
            num_remaining=self.num_remaining,
            offers=offers,
            fixed_depth=request.depth,
            ahead=request.ahead,
            caller=request.caller,
            can_stop=bool(request.sampling.stop_token_ids),
            num_prompt_tokens=len(request.prompt_ids),
            num_prefill_tokens=len(request.prompt_ids) - self.num_cached_tokens,
            num_generated=request.max_tokens - self.num_remaining,
        )

    def commit(self, token_ids: Sequence[int]) -> None:
        self.sampling.commit(token_ids)
        self.token_ids += token_ids
        self.num_remaining -= len(token_ids)
        if token_ids and token_ids[-1] in self.request.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif self.num_remaining <= 0:
            self.finish_reason = self.finish_reason or "length"


def _check(request: SequenceRequest, info: RunnerInfo) -> None:
    num_prompt_tokens = len(request.prompt_ids)
    if not num_prompt_tokens:
        raise InvalidRequest("must not be empty", "prompt")
    if request.max_tokens < len(request.output_ids):
        raise InvalidRequest(f"must be at least {len(request.output_ids)}", "max_tokens")
    if num_prompt_tokens + request.max_tokens > info.context_length:
        raise InvalidRequest(
            f"{num_prompt_tokens} prompt tokens and {request.max_tokens} new ones exceed "
            f"the context length of {info.context_length}",
            "prompt" if num_prompt_tokens >= info.context_length else "max_tokens",
        )
    for field, count in (("depth", request.depth), ("logprobs", request.num_logprobs)):
        if count is not None and count < 0:
            raise InvalidRequest("must not be negative", field)
    check_token_ids(request.prompt_ids, info.vocab_size, "prompt")
    check_token_ids(request.output_ids, info.vocab_size, "output_ids")
    check_token_ids(request.prediction_ids, info.vocab_size, "prediction")
    check_options(request.sampling, info.vocab_size)

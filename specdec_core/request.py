"""What the gateway asks of a target, and what comes back: token ids, never text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from specdec_core.settings import Ahead, DrafterName

FinishReason = Literal["stop", "length"]
LOWEST_LOGPROB = -9999.0  # as at OpenAI, it stands for minus infinity, which JSON cannot carry


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingOptions:
    """Everything that decides which token follows a given prefix. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    choice_index: int = 0  # sets the `n` choices of one seed apart
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    repetition_penalty: float = 1.0  # over the prompt and the output
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # stop ids are banned until the output is this long
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens too, unless the request ignores them
    grammar: str | None = None  # in llguidance's format


@dataclass(frozen=True, kw_only=True, slots=True)
class SequenceRequest:
    """One choice of one request. With `output_ids` filled in, it resumes exactly where it was cut off."""

    sequence_id: str
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...] = ()
    max_tokens: int  # of the whole output, `output_ids` included; 0 only scores the prompt
    sampling: SamplingOptions = SamplingOptions()
    depth: int | None = None  # None: the service's policy decides
    drafters: tuple[DrafterName, ...] | None = None  # None: those the service allows
    ahead: Ahead | None = None  # whether the draft runs ahead; None: as the service is set
    prediction_ids: tuple[int, ...] = ()  # what the caller expects the output to be, more or less
    num_logprobs: int | None = None  # None: no log-probabilities; N: the token's own and the N best
    prompt_logprobs: bool = False
    report_progress: bool = False  # send an update with `num_prefilled_tokens` after each chunk of the prompt
    cache_salt: str = ""  # the prefix cache is shared only among equal salts; the front end mixes the caller's key in
    history_scope: str = ""  # earlier requests of the same scope are a source of guesses; empty: none are
    request_id: str = ""  # the same for all sequences of one call, which share its part of the slots; empty: alone
    caller: str = ""  # a digest of the API key, only if the service has several: each has its own acceptance rates


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The target's log-probabilities at one position, before penalties, filters and temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), best first


@dataclass(frozen=True, kw_only=True, slots=True)
class RoundRecord:
    """One sequence's share of one round."""

    drafter: DrafterName | None = None
    num_drafted: int = 0  # verified, and not past the end of the request
    num_accepted: int = 0  # the update's first tokens; the one after them is the target's own
    draft_s: float = 0.0
    link_s: float = 0.0
    verify_s: float = 0.0
    is_probe: bool = False
    is_prediction: bool = False  # the guesses came from the request's `prediction_ids`


@dataclass(frozen=True, kw_only=True, slots=True)
class SequenceUpdate:
    """The tokens that one forward committed to one sequence. A stop token is included."""

    sequence_id: str
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] | None = None  # one for each token
    finish_reason: FinishReason | None = None
    round: RoundRecord | None = None  # None for the token that ends the prefill
    num_prefilled_tokens: int | None = None  # set on a report of the prefill's progress, which holds nothing else
    # On the first update that is no such report:
    num_cached_tokens: int = 0
    prompt_logprobs: tuple[TokenLogprobs, ...] | None = None  # for prompt_ids[1:]
    queue_s: float = 0.0
    prefill_s: float = 0.0

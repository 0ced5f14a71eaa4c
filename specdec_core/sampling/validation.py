"""Refuses options that would fail inside a batch, where they would hold up other sequences."""

import math
from collections.abc import Collection

from specdec_core.errors import InvalidRequest
from specdec_core.request import SamplingOptions

# Far above any use, and low enough that no score overflows float32.
MAX_MAGNITUDE = 1e9


def check_options(options: SamplingOptions, vocab_size: int) -> None:
    ranges = {
        "temperature": (0, MAX_MAGNITUDE),
        "top_k": (0, 2**64 - 1),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "seed": (0, 2**64 - 1),
        "choice_index": (0, 2**32 - 1),
        "presence_penalty": (-MAX_MAGNITUDE, MAX_MAGNITUDE),
        "frequency_penalty": (-MAX_MAGNITUDE, MAX_MAGNITUDE),
        "repetition_penalty": (1 / MAX_MAGNITUDE, MAX_MAGNITUDE),
        "min_tokens": (0, 2**32 - 1),
    }
    for name, (lowest, highest) in ranges.items():
        if not lowest <= getattr(options, name) <= highest:
            raise InvalidRequest(f"must be between {lowest:g} and {highest:g}", name)
    if not all(math.fabs(bias) <= MAX_MAGNITUDE for bias in options.logit_bias.values()):
        raise InvalidRequest(f"each bias must be between {-MAX_MAGNITUDE:g} and {MAX_MAGNITUDE:g}", "logit_bias")
    check_token_ids(options.logit_bias.keys(), vocab_size, "logit_bias")
    check_token_ids(options.stop_token_ids, vocab_size, "stop_token_ids")


def check_token_ids(token_ids: Collection[int], vocab_size: int, field: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise InvalidRequest(f"token ids must be between 0 and {vocab_size - 1}", field)

"""Translations between the link's messages and the types on either side of it."""

import dataclasses

from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.runner.interface import RunnerInfo

# The messages name their fields as these classes do, so an option that the proto lacks fails at once.
_OPTIONS = [field.name for field in dataclasses.fields(SamplingOptions)]
_INFO = [field.name for field in wire.Welcome.DESCRIPTOR.fields if field.name != "can_run_ahead"]


def opening(request: SequenceRequest) -> wire.Opening:
    options = {name: getattr(request.sampling, name) for name in _OPTIONS}
    return wire.Opening(num_prompt_tokens=len(request.prompt_ids), cache_salt=request.cache_salt, **options)


def sampling_options(message: wire.Opening) -> SamplingOptions:
    options = {name: getattr(message, name) for name in _OPTIONS}
    options["logit_bias"] = dict(message.logit_bias)
    options["stop_token_ids"] = frozenset(message.stop_token_ids)
    options["grammar"] = message.grammar or None
    return SamplingOptions(**options)


def welcome(info: RunnerInfo) -> wire.Welcome:
    return wire.Welcome(can_run_ahead=True, **{name: getattr(info, name) for name in _INFO})


def runner_info(message: wire.Welcome) -> RunnerInfo:
    return RunnerInfo(**{name: getattr(message, name) for name in _INFO})

"""Translations between the link's messages and the types on either side of it."""

import dataclasses
import json
from importlib.metadata import version

from tokenizers import Tokenizer

from specdec_core.link.transport import PROTOCOL_VERSION
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.models.vocabulary import text_fingerprint
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.runner.interface import RunnerInfo

# The messages name their fields as these classes do, so an option that the proto lacks fails at once.
_OPTIONS = [field.name for field in dataclasses.fields(SamplingOptions)]
_INFO = [field.name for field in wire.Welcome.DESCRIPTOR.fields if not field.message_type]


def hello(tokenizer: ModelTokenizer, vocab_size: int) -> wire.Hello:
    return wire.Hello(
        protocol_version=PROTOCOL_VERSION,
        release=version("specdec"),
        tokenizer_fingerprint=text_fingerprint(tokenizer),
        vocab_size=vocab_size,
    )


def mismatch(target: wire.Hello, draft: wire.Hello) -> str | None:
    """Why these two cannot work together, if they cannot."""
    if (target.release, target.protocol_version) != (draft.release, draft.protocol_version):
        return (
            f"the target runs specdec {target.release or 'of another release'} (link version {target.protocol_version})"
            f" and the draft {draft.release} (link version {draft.protocol_version}); install the same on both"
        )
    return None


def write_tokenizer(tokenizer: ModelTokenizer) -> wire.Tokenizer:
    config = {"chat_template": tokenizer.chat_template, "special_tokens_map": tokenizer.special_tokens_map}
    return wire.Tokenizer(json=tokenizer.backend_tokenizer.to_str(), config_json=json.dumps(config))


def read_tokenizer(message: wire.Tokenizer) -> ModelTokenizer:
    config = json.loads(message.config_json)
    return ModelTokenizer(Tokenizer.from_str(message.json), config["chat_template"], config["special_tokens_map"])


def opening(request: SequenceRequest) -> wire.Opening:
    options = {name: getattr(request.sampling, name) for name in _OPTIONS}
    return wire.Opening(num_prompt_tokens=len(request.prompt_ids), cache_salt=request.cache_salt, **options)


def sampling_options(message: wire.Opening) -> SamplingOptions:
    options = {name: getattr(message, name) for name in _OPTIONS}
    options["logit_bias"] = dict(message.logit_bias)
    options["stop_token_ids"] = frozenset(message.stop_token_ids)
    options["grammar"] = message.grammar or None
    return SamplingOptions(**options)


def welcome(info: RunnerInfo, placement: wire.Placement, local_socket: wire.LocalSocket | None) -> wire.Welcome:
    return wire.Welcome(placement=placement, local_socket=local_socket, **{name: getattr(info, name) for name in _INFO})


def runner_info(message: wire.Welcome) -> RunnerInfo:
    return RunnerInfo(**{name: getattr(message, name) for name in _INFO})

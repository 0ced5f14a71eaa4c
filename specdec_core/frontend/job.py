"""A prompt or messages with their options, checked against the model and turned into sequences of token ids.

This is slow for a large request, so call it off the event loop.
"""

import hashlib
import json
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specdec_core.errors import ContextOverflow, InvalidRequest
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.text.chat import ChatPrompt
from specdec_core.text.grammar import GrammarBuilder
from specdec_core.text.model import TextModel
from specdec_core.text.options import Options
from specdec_core.text.tools.calls import CallReader
from specdec_core.text.tools.choice import ToolRules, read_tool_rules
from specdec_core.text.tools.formats import TAGS

Messages = Sequence[Mapping[str, Any]]  # in OpenAI's shape


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    sequences: list[SequenceRequest]  # one for each choice: the first prompt's `n`, then the next one's
    num_prompt_tokens: int  # a prompt counts once, whatever `n` is
    hidden_ids: frozenset[int]  # tokens that leave no text
    raw_stops: list[str]  # matched in all that the model writes
    answer_stops: Sequence[str] = ()  # matched in neither reasoning nor calls
    echoes: list[str] | None = None  # the text to put before each choice
    chat: ChatPrompt | None = None
    call_reader: CallReader | None = None  # None: the reply may call nothing
    num_prefilled: int = 0  # the first of each sequence's `output_ids`, which the caller wrote
    warnings: Sequence[str] = ()


def prepare_completion(model: TextModel, prompts: Sequence[str | Sequence[int]], options: Options) -> Job:
    builder, grammar = GrammarBuilder({}), None
    if options.shapes_answer:
        builder.add_answer(options)
        grammar = builder.build()
    first = _first_sequence(model, options, grammar)
    sequences, echoes = [], []
    for prompt in prompts:
        if not prompt:
            raise InvalidRequest("is empty", "prompt")
        if isinstance(prompt, str):
            model.check_length(prompt, "prompt")
            ids = model.codec.encode(prompt, add_special_tokens=options.add_special_tokens is not False)
        else:
            ids = list(prompt)
        sequences += _choices(model, first, options, ids, "prompt")
        if options.echo:
            echoes += [prompt if isinstance(prompt, str) else model.codec.decode(ids)] * options.n
    stops = _stops(options)
    return Job(
        sequences=_resumed(model, sequences, options),
        num_prompt_tokens=sum(len(sequence.prompt_ids) for sequence in sequences[:: options.n]),
        hidden_ids=_hidden_ids(model, stops, options),
        raw_stops=stops,
        echoes=echoes or None,
        warnings=builder.warnings,
    )


def prepare_chat(model: TextModel, messages: Messages, options: Options) -> Job:
    if options.echo:
        raise InvalidRequest("needs a prompt, not messages", "echo")
    tools = read_tool_rules(options)
    prompt = model.render(messages, options.tools if tools.allowed else (), options)
    model.check_length(prompt.text, "messages")
    builder = GrammarBuilder(model.codec.tag_ids)
    grammar = _chat_grammar(builder, prompt, tools, options)
    # A grammar follows the output alone, so to continue within one, the start of the reply goes in as output.
    prefill = prompt.prefill if grammar else ""
    ids = model.codec.encode(prompt.text.removesuffix(prefill), add_special_tokens=bool(options.add_special_tokens))
    prefill_ids = model.codec.encode_following(prefill) if prefill else []
    sequences = _choices(model, _first_sequence(model, options, grammar), options, ids, "messages", prefill_ids)
    stops = _stops(options)
    raw_stops = [stop for stop in stops if any(model.control_tokens.find(stop)) or any(tag in stop for tag in TAGS)]
    parameters = {tool.name: tool.parameters for tool in tools.allowed}
    return Job(
        sequences=_resumed(model, sequences, options),
        num_prompt_tokens=len(ids) + len(prefill_ids),
        hidden_ids=_hidden_ids(model, stops, options),
        raw_stops=raw_stops,
        answer_stops=[stop for stop in stops if stop not in raw_stops],
        chat=prompt,
        call_reader=CallReader(parameters, prompt.call_format, is_held=bool(grammar)) if parameters else None,
        num_prefilled=len(prefill_ids),
        warnings=builder.warnings,
    )


def chat_ids(model: TextModel, messages: Messages, options: Options) -> list[int]:
    """The prompt of `prepare_chat`, whether or not it fits the context."""
    prompt = model.render(messages, options.tools if read_tool_rules(options).allowed else (), options)
    return model.codec.encode(prompt.text, add_special_tokens=bool(options.add_special_tokens))


def _chat_grammar(builder: GrammarBuilder, prompt: ChatPrompt, tools: ToolRules, options: Options) -> str | None:
    if not (options.shapes_answer or tools.needs_grammar):
        return None
    if options.shapes_answer and not tools.must_call:
        builder.add_answer(options)
    if tools.allowed:
        allows_text = not (tools.must_call or options.shapes_answer)
        builder.add_calls(tools.allowed, prompt.call_format, allows_many=tools.allows_many, allows_text=allows_text)
    return builder.build(prompt.reasoning_format, is_reasoning_open=prompt.is_reasoning_open)


def _stops(options: Options) -> list[str]:
    return list(filter(None, [options.stop] if isinstance(options.stop, str) else options.stop))


def _hidden_ids(model: TextModel, stops: Sequence[str], options: Options) -> frozenset[int]:
    """A special token that a stop string names has to be written out, to be matched."""
    if not options.skip_special_tokens:
        return frozenset()
    named = [model.codec.added_ids[text] for stop in stops for _, text in model.control_tokens.find(stop)]
    return model.codec.hidden_ids.difference(named) if named else model.codec.hidden_ids


def _first_sequence(model: TextModel, options: Options, grammar: str | None) -> SequenceRequest:
    """All that does not depend on the prompt."""
    if options.n < 1:
        raise InvalidRequest("should be at least 1", "n")
    model.check_ids(options.logit_bias, "logit_bias")
    model.check_ids(options.stop_token_ids, "stop_token_ids")
    ignores_eos = options.ignore_eos and grammar is None  # nothing can follow a finished grammar
    sampling = SamplingOptions(
        temperature=options.temperature if options.top_p else 0.0,  # an empty nucleus leaves the best token alone
        top_k=max(options.top_k, 0),
        top_p=options.top_p or 1.0,
        min_p=options.min_p,
        seed=secrets.randbits(64) if options.seed is None or options.seed == -1 else options.seed % 2**64,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias=dict(options.logit_bias),
        stop_token_ids=frozenset(options.stop_token_ids).union(() if ignores_eos else model.eos_token_ids),
        grammar=grammar,
    )
    names = (options.cache_salt, options.prompt_cache_key, options.user, options.user_id)
    return SequenceRequest(
        sequence_id="",
        prompt_ids=(),
        max_tokens=0,
        sampling=sampling,
        depth=options.depth,
        drafters=None if options.drafters is None else tuple(options.drafters),
        ahead=options.ahead,
        prediction_ids=_prediction_ids(model, options.prediction),
        num_logprobs=options.logprobs,
        prompt_logprobs=options.echo and options.logprobs is not None,
        cache_salt=_digest(options.caller, options.cache_salt),
        history_scope=_digest(options.caller, *names) if any(names) else "",
    )


def _digest(*texts: str) -> str:
    """A hash that differs for any two lists of texts, so that no choice of salt gives another caller's."""
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def _prediction_ids(model: TextModel, text: str) -> tuple[int, ...]:
    """No answer can repeat more than a context of it."""
    if not text:
        return ()
    quoted = model.control_tokens.quote(text[: model.context_length * model.codec.max_token_chars], TAGS)
    ids = model.codec.encode(quoted, add_special_tokens=False)[: model.context_length]
    return tuple(token_id for token_id in ids if token_id < model.vocab_size)


def _choices(
    model: TextModel,
    first: SequenceRequest,
    options: Options,
    ids: Sequence[int],
    field: str,
    prefill_ids: Sequence[int] = (),
) -> list[SequenceRequest]:
    """The `n` choices of one prompt."""
    if not ids:
        raise InvalidRequest("is empty", field)
    room = model.context_length - len(ids) - len(prefill_ids)
    if room < (0 if options.echo else 1):
        raise ContextOverflow(len(ids) + len(prefill_ids), model.context_length, field)
    model.check_ids(ids, field)
    max_tokens = room if options.max_tokens is None or options.max_tokens == -1 else min(options.max_tokens, room)
    if max_tokens < (0 if options.echo else 1):
        raise InvalidRequest("should be at least 1, unless echo is on", "max_tokens")
    if options.min_tokens > max_tokens:
        raise InvalidRequest(f"is {options.min_tokens}, but at most {max_tokens} tokens can follow", "min_tokens")
    first = replace(
        first, prompt_ids=tuple(ids), output_ids=tuple(prefill_ids), max_tokens=len(prefill_ids) + max_tokens
    )
    min_tokens = options.min_tokens and len(prefill_ids) + options.min_tokens
    return [
        replace(
            first, sequence_id=uuid.uuid4().hex, sampling=replace(first.sampling, choice_index=i, min_tokens=min_tokens)
        )
        for i in range(options.n)
    ]


def _resumed(model: TextModel, sequences: list[SequenceRequest], options: Options) -> list[SequenceRequest]:
    field = "resume_token_ids"
    if not options.resume_token_ids:
        return sequences
    if options.logprobs is not None:
        raise InvalidRequest("cannot be combined with logprobs", field)
    if len(options.resume_token_ids) != len(sequences):
        raise InvalidRequest(f"should have one list for each of the {len(sequences)} choices", field)
    resumed = []
    for sequence, ids in zip(sequences, options.resume_token_ids, strict=True):
        model.check_ids(ids, field)
        output_ids = (*sequence.output_ids, *ids)
        if ids and (len(output_ids) >= sequence.max_tokens or not sequence.sampling.stop_token_ids.isdisjoint(ids)):
            raise InvalidRequest("holds an answer that has ended", field)
        resumed.append(replace(sequence, output_ids=output_ids))
    return resumed

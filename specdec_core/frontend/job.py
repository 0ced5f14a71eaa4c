"""Checks a request against the model, and turns it into sequences of token ids.

This is slow for a large request, so call it off the event loop.
"""

import hashlib
import json
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specdec_core.errors import ContextOverflow, InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.fields import AnswerFormat
from specdec_core.frontend.request import Request
from specdec_core.frontend.tool_rules import ToolRules, read_tool_rules
from specdec_core.frontend.truncation import Messages, drop_oldest_turns
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.text.chat import ChatPrompt
from specdec_core.text.grammar import GrammarBuilder
from specdec_core.text.model import TextModel
from specdec_core.text.tools.calls import CallReader
from specdec_core.text.tools.formats import TAGS


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """A request's sequences, and all that is needed to turn their tokens into a reply."""

    sequences: list[SequenceRequest]  # one for each choice: the first prompt's `n`, then the next one's
    num_prompt_tokens: int  # a prompt counts once, whatever `n` is
    hidden_ids: frozenset[int]  # tokens that leave no text
    raw_stops: list[str]  # matched in all that the model writes
    answer_stops: Sequence[str] = ()  # matched in neither reasoning nor calls
    echoes: list[str] | None = None  # the text to put before each choice
    chat: ChatPrompt | None = None
    call_reader: CallReader | None = None  # None: the reply may call nothing
    num_prefix_tokens: int = 0  # the first of each sequence's `output_ids`, which the caller wrote
    warnings: Sequence[str] = ()


def prepare(request: Request, model: TextModel, caller: str = "") -> Job:
    """Make the job of a request. `caller` stands for its API key: different callers share no cache."""
    answer = request.answer_format()
    _check_schema_size(request, answer)
    if request.messages:
        request = _truncated(request, model) if request.truncation == "auto" else request
        job = _prepare_chat(request, model, answer, caller)
    else:
        job = _prepare_completion(request, model, answer, caller)
    warnings = [*job.warnings, *request.warnings]
    if len(warnings) > limits.MAX_WARNINGS:
        warnings[limits.MAX_WARNINGS :] = ["and more"]
    return replace(job, warnings=warnings)


def tokenize(request: Request, model: TextModel) -> list[int]:
    """The prompt that `prepare` would give the model, whether or not it fits the context."""
    if request.messages:
        prompt = model.render(request.messages, request.tools if read_tool_rules(request).allowed else (), request)
        return _encode(prompt.text, request, model)
    if len(request.prompt) != 1:
        raise InvalidRequest("give either one prompt or messages", "prompt")
    return _prompt_ids(request.prompt[0], request, model)


def _prompt_ids(prompt: str | list[int], request: Request, model: TextModel) -> list[int]:
    if not isinstance(prompt, str):
        model.check_ids(prompt, "prompt")
        return prompt
    if request.suffix is None:
        return _encode(prompt, request, model)
    files = [(file.filename, file.text) for file in request.input_extra]
    _check_length("".join([prompt, request.suffix, *(name + text for name, text in files)]), model, "prompt")
    return model.infill_ids(prompt, request.suffix, files)


def _encode(text: str, request: Request, model: TextModel) -> list[int]:
    if len(text) > (limit := limits.max_text_chars(model.context_length)):
        field = "messages" if request.messages else "prompt"
        raise InvalidRequest(f"has {len(text)} characters, over the limit of {limit} for tokenising", field)
    add = not request.messages if request.add_special_tokens is None else request.add_special_tokens
    return model.codec.encode(text, add_special_tokens=add)


def _check_length(text: str, model: TextModel, field: str) -> None:
    """Refuse text that is far too long for the context, without tokenising it."""
    model.check_length(text, field)
    if len(text) > limits.max_text_chars(model.context_length):
        raise ContextOverflow(model.context_length + 1, model.context_length, field)


def _truncated(request: Request, model: TextModel) -> Request:
    """The request without as many old turns as leave room for `max_tokens`, or for a quarter of the context."""
    room = model.context_length // 4
    if request.max_tokens is not None and request.max_tokens > 0:
        room = min(room, request.max_tokens)

    def fits(messages: Messages) -> bool:
        if sum(len(each["content"]) for each in messages) > limits.max_text_chars(model.context_length) // 2:
            return False
        return len(tokenize(request.model_copy(update={"messages": messages}), model)) + room <= model.context_length

    kept = drop_oldest_turns(request.messages, fits)
    if not (num_dropped := len(request.messages) - len(kept)):
        return request
    warning = f"truncation: the oldest {num_dropped} of the messages were left out, to fit the context"
    return request.model_copy(update={"messages": kept, "warnings": [warning, *request.warnings]})


def _prepare_completion(request: Request, model: TextModel, answer: AnswerFormat | None, caller: str) -> Job:
    builder, grammar = GrammarBuilder({}), None
    if answer:
        builder.add_answer(answer)
        grammar = builder.build()
    shared = _shared_fields(request, model, grammar, caller)
    sequences, echoes = [], []
    for prompt in request.prompt or [""]:
        if not prompt and request.suffix is None:
            raise InvalidRequest("is empty", "prompt")
        if isinstance(prompt, str):
            _check_length(prompt, model, "prompt")
        ids = _prompt_ids(prompt, request, model)
        sequences += _choices(request, model, shared, ids)
        if request.echo:
            echoes += [prompt if isinstance(prompt, str) else model.codec.decode(ids)] * request.n
    if shared.prompt_logprobs:
        count = sum(len(sequence.prompt_ids) for sequence in sequences) * (1 + (request.logprobs or 0))
        if count > limits.MAX_PROMPT_LOGPROBS:
            raise InvalidRequest(
                f"asks for {count} log-probabilities, over the limit of {limits.MAX_PROMPT_LOGPROBS}", "echo"
            )
    return Job(
        sequences=_resumed(request, model, sequences),
        num_prompt_tokens=sum(len(sequence.prompt_ids) for sequence in sequences[:: request.n]),
        hidden_ids=_hidden_ids(request, model),
        raw_stops=[stop for stop in request.stop if stop],
        echoes=echoes or None,
        warnings=builder.warnings,
    )


def _prepare_chat(request: Request, model: TextModel, answer: AnswerFormat | None, caller: str) -> Job:
    tools = read_tool_rules(request)
    prompt = model.render(request.messages, request.tools if tools.allowed else (), request)
    _check_length(prompt.text, model, "messages")
    builder = GrammarBuilder(model.codec.tag_ids)
    grammar = _chat_grammar(builder, prompt, tools, answer)
    # A grammar follows the output alone, so to continue within one, the start of the reply goes in as output.
    reply_prefix = prompt.reply_prefix if grammar else ""
    ids = _encode(prompt.text.removesuffix(reply_prefix), request, model)
    prefix_ids = model.codec.encode_following(reply_prefix) if reply_prefix else []
    sequences = _choices(request, model, _shared_fields(request, model, grammar, caller), ids, prefix_ids)
    stops = list(filter(None, request.stop))
    raw_stops = [stop for stop in stops if any(model.control_tokens.find(stop)) or any(tag in stop for tag in TAGS)]
    parameters = {tool.name: tool.parameters for tool in tools.allowed}
    return Job(
        sequences=_resumed(request, model, sequences),
        num_prompt_tokens=len(ids) + len(prefix_ids),
        hidden_ids=_hidden_ids(request, model),
        raw_stops=raw_stops,
        answer_stops=[stop for stop in stops if stop not in raw_stops],
        chat=prompt,
        call_reader=CallReader(parameters, prompt.call_format, is_constrained=bool(grammar)) if parameters else None,
        num_prefix_tokens=len(prefix_ids),
        warnings=[*prompt.warnings, *builder.warnings],
    )


def _check_schema_size(request: Request, answer: AnswerFormat | None) -> None:
    sizes = {
        "response_format": len(answer.model_dump_json(exclude_defaults=True)) if answer else 0,
        "tools": sum(len(json.dumps(tool["function"].get("parameters"))) for tool in request.tools),
    }
    if (size := sum(sizes.values())) > limits.MAX_SCHEMA_BYTES:
        message = f"the schemas take {size} bytes, over the limit of {limits.MAX_SCHEMA_BYTES}"
        raise InvalidRequest(message, max(sizes, key=sizes.__getitem__))


def _chat_grammar(
    builder: GrammarBuilder, prompt: ChatPrompt, tools: ToolRules, answer: AnswerFormat | None
) -> str | None:
    if not (answer or tools.needs_grammar):
        return None
    if answer and not tools.must_call:
        builder.add_answer(answer)
    if tools.allowed:
        allows_text = not (tools.must_call or answer)
        builder.add_calls(tools.allowed, prompt.call_format, allows_many=tools.allows_many, allows_text=allows_text)
    return builder.build(prompt.reasoning_format, is_reasoning_open=prompt.is_reasoning_open)


def _hidden_ids(request: Request, model: TextModel) -> frozenset[int]:
    """The special tokens that leave no text. One that a stop string names is written out, so that it can match."""
    if not request.skip_special_tokens:
        return frozenset()
    named = [model.codec.added_ids[text] for stop in request.stop for _, text in model.control_tokens.find(stop)]
    return model.codec.hidden_ids.difference(named) if named else model.codec.hidden_ids


def _shared_fields(request: Request, model: TextModel, grammar: str | None, caller: str) -> SequenceRequest:
    """A sequence with every field that does not depend on the prompt or the choice."""
    logit_bias = {int(token_id): bias for token_id, bias in request.logit_bias.items()}
    model.check_ids(logit_bias, "logit_bias")
    model.check_ids(request.stop_token_ids, "stop_token_ids")
    stop_token_ids = frozenset(request.stop_token_ids)
    if grammar or not request.ignore_eos:  # nothing can follow a finished grammar
        stop_token_ids |= model.eos_token_ids
        if request.suffix is not None:
            stop_token_ids |= model.infill_stop_ids
    sampling = SamplingOptions(
        temperature=(request.temperature or 0.0) if request.top_p else 0.0,  # an empty nucleus leaves the best token
        top_k=max(request.top_k, 0),
        top_p=request.top_p or 1.0,
        min_p=request.min_p,
        seed=secrets.randbits(64) if request.seed is None or request.seed == -1 else request.seed % 2**64,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=logit_bias,
        stop_token_ids=stop_token_ids,
        grammar=grammar,
    )
    speculation = request.speculation
    user_names = (request.cache_salt, request.prompt_cache_key, request.user, request.metadata.user_id)
    return SequenceRequest(
        sequence_id="",
        prompt_ids=(),
        max_tokens=0,
        sampling=sampling,
        depth=speculation.depth,
        drafters=None if speculation.drafters is None else tuple(speculation.drafters),
        ahead=speculation.ahead,
        prediction_ids=_prediction_ids(model, request.prediction),
        num_logprobs=request.logprobs,
        prompt_logprobs=request.echo and request.logprobs is not None,
        report_progress=request.return_progress,
        cache_salt=_digest(caller, request.cache_salt),
        history_scope=_digest(caller, *user_names) if any(user_names) else "",
        request_id=uuid.uuid4().hex,
        caller=caller,
    )


def _digest(*texts: str) -> str:
    """A hash that differs for any two lists of texts, so that no choice of salt gives another caller's."""
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def _prediction_ids(model: TextModel, text: str) -> tuple[int, ...]:
    """Tokenise a prediction, up to one context of it, since no answer can repeat more."""
    if not text:
        return ()
    quoted = model.control_tokens.escape(text[: limits.max_text_chars(model.context_length)], TAGS)
    ids = model.codec.encode(quoted, add_special_tokens=False)[: model.context_length]
    return tuple(token_id for token_id in ids if token_id < model.vocab_size)


def _choices(
    request: Request, model: TextModel, shared: SequenceRequest, ids: Sequence[int], prefix_ids: Sequence[int] = ()
) -> list[SequenceRequest]:
    """The `n` sequences of one prompt."""
    field = "messages" if request.messages else "prompt"
    if not ids:
        raise InvalidRequest("is empty", field)
    fewest = 0 if request.echo or request.prewarm else 1
    room = model.context_length - len(ids) - len(prefix_ids)
    if room < fewest:
        raise ContextOverflow(len(ids) + len(prefix_ids), model.context_length, field)
    model.check_ids(ids, field)
    max_tokens = room if request.max_tokens is None or request.max_tokens == -1 else min(request.max_tokens, room)
    if request.prewarm:
        max_tokens = 0
    if max_tokens < fewest:
        raise InvalidRequest("should be at least 1, unless echo or prewarm is on", "max_tokens")
    if request.min_tokens > max_tokens:
        raise InvalidRequest(f"is {request.min_tokens}, but at most {max_tokens} tokens can follow", "min_tokens")
    first = replace(
        shared, prompt_ids=tuple(ids), output_ids=tuple(prefix_ids), max_tokens=len(prefix_ids) + max_tokens
    )
    min_tokens = len(prefix_ids) + request.min_tokens if request.min_tokens else 0
    others = replace(first, prompt_logprobs=False, report_progress=False)  # the first does these for all
    return [
        replace(
            others if i else first,
            sequence_id=uuid.uuid4().hex,
            sampling=replace(first.sampling, choice_index=i, min_tokens=min_tokens),
        )
        for i in range(request.n)
    ]


def _resumed(request: Request, model: TextModel, sequences: list[SequenceRequest]) -> list[SequenceRequest]:
    """The sequences with `resume_token_ids` as their output so far."""
    field = "resume_token_ids"
    if not request.resume_token_ids:
        return sequences
    if request.logprobs is not None:
        raise InvalidRequest("cannot be combined with logprobs", field)
    if len(request.resume_token_ids) != len(sequences):
        raise InvalidRequest(f"should have one list for each of the {len(sequences)} choices", field)
    resumed = []
    for sequence, ids in zip(sequences, request.resume_token_ids, strict=True):
        model.check_ids(ids, field)
        output_ids = (*sequence.output_ids, *ids)
        if ids and (len(output_ids) >= sequence.max_tokens or not sequence.sampling.stop_token_ids.isdisjoint(ids)):
            raise InvalidRequest("holds an answer that has ended", field)
        resumed.append(replace(sequence, output_ids=output_ids))
    return resumed

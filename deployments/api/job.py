"""A validated request, checked against the model and turned into sequences of token ids."""

import json
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.api import limits
from deployments.api.model import ServedModel
from deployments.api.schema import ChatRequest, CompletionRequest, Function, Request
from specdec_core.errors import InvalidRequest
from specdec_core.request import SamplingOptions, SequenceRequest
from specdec_core.text.chat import ChatPrompt
from specdec_core.text.grammar import build_grammar


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    sequences: list[SequenceRequest]  # one for each choice: the first prompt's `n`, then the next one's
    stops: list[str]
    echoes: list[str] | None = None  # the text to put before each choice
    chat: ChatPrompt | None = None
    tool_names: frozenset[str] = frozenset()  # that the reply may call


def prepare(request: Request, model: ServedModel, default_max_tokens: int | None = None) -> Job:
    """Slow for a large request, so call it off the event loop. With no default, output may fill the context."""
    model.check_name(request.model)
    _check_schema_size(request)
    if isinstance(request, ChatRequest):
        return _prepare_chat(request, model, default_max_tokens)
    return _prepare_completion(request, model, default_max_tokens)


def _prepare_completion(request: CompletionRequest, model: ServedModel, default_max_tokens: int | None) -> Job:
    if len(request.prompt) * request.n > limits.MAX_CHOICES:
        raise InvalidRequest(f"times the number of prompts is over the limit of {limits.MAX_CHOICES} choices", "n")
    schema = request.response_format.answer_schema
    sampling = _sampling(request, model, None if schema is None else build_grammar(answer=schema, tools={}, tag_ids={}))
    sequences, echoes = [], []
    for prompt in request.prompt:
        if not prompt:
            raise InvalidRequest("is empty", "prompt")
        if isinstance(prompt, str):
            ids = model.encode(prompt, "prompt", add_special_tokens=request.add_special_tokens)
        else:
            ids = prompt
        sequences += _sequences(request, model, ids, sampling, default_max_tokens)
        if request.echo:
            echoes += [prompt if isinstance(prompt, str) else model.codec.decode(ids)] * request.n
    return Job(sequences=sequences, stops=list(filter(None, request.stop)), echoes=echoes or None)


def _prepare_chat(request: ChatRequest, model: ServedModel, default_max_tokens: int | None) -> Job:
    functions = _callable_functions(request)
    prompt = model.render(request, request.tools if functions else [])
    ids = model.encode(prompt.text, "messages", add_special_tokens=request.add_special_tokens)
    sampling = _sampling(request, model, _chat_grammar(request, model, functions, prompt))
    return Job(
        sequences=_sequences(request, model, ids, sampling, default_max_tokens),
        stops=list(filter(None, request.stop)),
        chat=prompt,
        tool_names=frozenset(function.name for function in functions),
    )


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if len({function.name for function in functions}) < len(functions):
        raise InvalidRequest("two of them have the same name", "tools")
    if choice.function:
        functions = [function for function in functions if function.name == choice.function.name]
    if choice.type in ("required", "function") and not functions:
        raise InvalidRequest("asks for a tool that is not in tools", "tool_choice")
    return [] if choice.type == "none" else functions


def _chat_grammar(
    request: ChatRequest, model: ServedModel, functions: list[Function], prompt: ChatPrompt
) -> str | None:
    must_call = request.tool_choice.type in ("required", "function")
    allows_many_calls = request.parallel_tool_calls and request.tool_choice.type != "function"
    schema = request.response_format.answer_schema
    limits_calls = bool(functions) and (not allows_many_calls or any(function.strict for function in functions))
    if not (must_call or limits_calls or schema is not None):
        return None
    return build_grammar(
        answer=None if must_call else "text" if schema is None else schema,
        tools={function.name: function.parameters or {"additionalProperties": False} for function in functions},
        tag_ids=model.codec.tag_ids,
        allows_many_calls=allows_many_calls,
        starts_in_reasoning=prompt.starts_in_reasoning,
        may_open_reasoning=prompt.may_open_reasoning,
    )


def _check_schema_size(request: Request) -> None:
    tools = request.tools if isinstance(request, ChatRequest) else []
    sizes = {
        "response_format": len(json.dumps(request.response_format.answer_schema)),
        "tools": sum(len(json.dumps(tool.function.parameters)) for tool in tools),
    }
    if (size := sum(sizes.values())) > limits.MAX_SCHEMA_BYTES:
        message = f"the schemas take {size} bytes, over the limit of {limits.MAX_SCHEMA_BYTES}"
        raise InvalidRequest(message, max(sizes, key=sizes.__getitem__))


def _sampling(request: Request, model: ServedModel, grammar: str | None) -> SamplingOptions:
    logit_bias = {int(token_id): bias for token_id, bias in request.logit_bias.items()}
    model.check_ids(logit_bias, "logit_bias")
    model.check_ids(request.stop_token_ids, "stop_token_ids")
    ignores_eos = request.ignore_eos and grammar is None  # nothing can follow a finished grammar
    return SamplingOptions(
        temperature=request.temperature if request.top_p else 0.0,  # an empty nucleus leaves the best token alone
        top_k=max(request.top_k, 0),
        top_p=request.top_p or 1.0,
        min_p=request.min_p,
        seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=logit_bias,
        min_tokens=request.min_tokens,
        stop_token_ids=frozenset(request.stop_token_ids).union(() if ignores_eos else model.eos_token_ids),
        grammar=grammar,
    )


def _sequences(
    request: Request, model: ServedModel, ids: Sequence[int], sampling: SamplingOptions, default_max_tokens: int | None
) -> list[SequenceRequest]:
    """The `n` choices of one prompt."""
    echoes = isinstance(request, CompletionRequest) and request.echo
    field = "prompt" if isinstance(request, CompletionRequest) else "messages"
    if not ids:
        raise InvalidRequest("is empty", field)
    room = model.context_length - len(ids)
    if room < (0 if echoes else 1):
        limit = f"the context's limit of {model.context_length} tokens"
        raise InvalidRequest(f"has {len(ids)} tokens, which leaves no room for an answer within {limit}", field)
    model.check_ids(ids, field)
    drafters = request.speculation.drafters
    first = SequenceRequest(
        sequence_id="",
        prompt_ids=tuple(ids),
        max_tokens=_max_tokens(request, model, room, default_max_tokens),
        depth=request.speculation.depth,
        drafters=None if drafters is None else tuple(drafters),
        num_logprobs=request.num_logprobs,
        prompt_logprobs=echoes and request.num_logprobs is not None,
        cache_salt=request.cache_salt,
    )
    if first.max_tokens == 0 and not echoes:
        raise InvalidRequest("should be at least 1, unless echo is on", "max_tokens")
    return [
        replace(first, sequence_id=uuid.uuid4().hex, sampling=replace(sampling, choice_index=i))
        for i in range(request.n)
    ]


def _max_tokens(request: Request, model: ServedModel, room: int, default: int | None) -> int:
    field = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    max_tokens = getattr(request, field)
    if max_tokens is None:
        max_tokens = room if default is None else min(room, max(default, request.min_tokens))
    if max_tokens > room:
        limit = f"the context's limit of {model.context_length} tokens"
        raise InvalidRequest(f"is {max_tokens}, but the prompt leaves only {room} within {limit}", field)
    if request.min_tokens > max_tokens:
        raise InvalidRequest(f"is {request.min_tokens}, but at most {max_tokens} tokens can follow", "min_tokens")
    return max_tokens

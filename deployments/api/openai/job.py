"""A validated request as the core's plain options, and from them a job. Slow for a large one: keep it off the loop."""

import json
from typing import Any

from deployments.api.common import limits
from deployments.api.common.calls import current_call
from deployments.api.common.model import ServedModel
from deployments.api.openai.request import ChatRequest, CompletionRequest, Conversation, Request, TokenizeRequest
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.job import Job, chat_ids, prepare_chat, prepare_completion
from specdec_core.text.options import Options

# These have one name and one meaning in a request and in `Options`.
_GENERATION_FIELDS = {
    *("min_tokens", "n", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "skip_special_tokens", "cache_salt"),
    *("resume_token_ids", "add_special_tokens", "echo", "parallel_tool_calls", "prompt_cache_key", "user"),
}


def prepare(request: Request, model: ServedModel, default_max_tokens: int | None = None) -> Job:
    """With no default, output may fill the context."""
    model.check_name(request.model)
    fields = _generation_fields(request, model, default_max_tokens) | _answer_fields(request)
    if isinstance(request, CompletionRequest):
        if len(request.prompt) * request.n > limits.MAX_CHOICES:
            raise InvalidRequest(f"times the number of prompts is over the limit of {limits.MAX_CHOICES} choices", "n")
        return prepare_completion(model, request.prompt, _within_limits(Options(**fields)))
    return prepare_chat(model, _messages(request), _within_limits(Options(**fields | _conversation_fields(request))))


def tokenize(request: TokenizeRequest | ChatRequest, model: ServedModel) -> list[int]:
    """The prompt that generating would use, whether or not it fits the context."""
    model.check_name(request.model)
    if isinstance(request, TokenizeRequest):
        if (request.prompt is None) == (not request.messages):
            raise InvalidRequest("give either this or messages", "prompt")
        if request.prompt is not None:  # left out, the flag is as on the route that takes a prompt
            add = request.add_special_tokens or "add_special_tokens" not in request.model_fields_set
            return model.codec.encode(request.prompt, add_special_tokens=add)
    return chat_ids(model, _messages(request), Options(**_conversation_fields(request)))


def _generation_fields(request: Request, model: ServedModel, default_max_tokens: int | None) -> dict[str, Any]:
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    if max_tokens is None and default_max_tokens is not None:
        max_tokens = max(default_max_tokens, request.min_tokens)
    advised = {name: value for name, value in model.sampling_defaults.items() if name not in request.model_fields_set}
    return {
        **request.model_dump(include=_GENERATION_FIELDS),
        **advised,
        **request.speculation.model_dump(),
        "max_tokens": max_tokens,
        "user_id": request.metadata.user_id,
        "caller": current_call().caller,
        "logit_bias": {int(token_id): bias for token_id, bias in request.logit_bias.items()},
        "logprobs": request.num_logprobs,
        "prediction": "".join(part.text for part in request.prediction.content) if request.prediction else "",
    }


def _answer_fields(request: Request) -> dict[str, Any]:
    schema, outputs = request.response_format.answer_schema, request.structured_outputs
    if outputs is None:
        return {"json_schema": schema, "strict": request.response_format.is_strict}
    own = {"json_schema": outputs.json_, "regex": outputs.regex, "choices": outputs.choice, "grammar": outputs.grammar}
    if all(value is None for value in own.values()):
        own["json_schema"] = {"type": "object"} if schema is None and outputs.json_object else schema
    elif request.response_format.is_specific:
        raise InvalidRequest("cannot be combined with a schema in response_format", "structured_outputs")
    whitespace = " " if outputs.disable_any_whitespace else outputs.whitespace_pattern
    return own | {"strict": request.response_format.is_strict, "whitespace_pattern": whitespace}


def _conversation_fields(request: Conversation) -> dict[str, Any]:
    return request.model_dump(include=Conversation.model_fields.keys() - {"messages"})


def _messages(request: Conversation) -> list[dict[str, Any]]:
    return [message.model_dump() for message in request.messages]


def _within_limits(options: Options) -> Options:
    answer = [options.json_schema, options.regex, options.choices, options.grammar]
    sizes = {
        "response_format": sum(len(json.dumps(each)) for each in answer if each),
        "tools": sum(len(json.dumps(tool["function"]["parameters"])) for tool in options.tools),
    }
    if (size := sum(sizes.values())) > limits.MAX_SCHEMA_BYTES:
        message = f"the schemas take {size} bytes, over the limit of {limits.MAX_SCHEMA_BYTES}"
        raise InvalidRequest(message, max(sizes, key=sizes.__getitem__))
    return options

"""The validated request. HTTP bodies are parsed as these, and gRPC requests are translated into them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from deployments.api.common import limits
from deployments.api.common.strict_json import field_name, parse_json
from deployments.api.openai.unsupported import check_other_fields
from specdec_core.errors import InvalidRequest
from specdec_core.settings import Ahead, DrafterName
from specdec_core.text.history import split_parts
from specdec_core.text.options import ReasoningEffort

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
MaxTokens = Annotated[int, Field(ge=-1, description="-1 is the rest of the context, to which more is cut too.")]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARS)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARS)]


def explain(error: Mapping[str, Any]) -> InvalidRequest:
    """One of pydantic's errors, without the input that it quotes."""
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace(" after validation", "")
    if error["type"] in ("model_type", "model_attributes_type"):
        message = "should be a JSON object"
    return InvalidRequest(message, field_name([key for key in error["loc"] if key != "[key]"]))


class Part(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Null means the same as a field left out."""
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class Speculation(Part):
    model_config = ConfigDict(extra="forbid")

    depth: Annotated[
        Annotated[int, Field(ge=0, le=limits.MAX_DEPTH)] | None,
        BeforeValidator(lambda depth: None if depth == "auto" else depth, json_schema_input_type=Literal["auto"] | int),
    ] = Field(default=None, description="Draft tokens in each round. 0 is plain decoding.")
    drafters: list[DrafterName] | None = Field(default=None, max_length=8)
    ahead: Ahead | None = Field(default=None, description="Whether the draft goes on while the target verifies.")


class JsonSchema(Part):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it
    strict: bool = False

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and not self.is_specific:
            raise ValueError("the type json_schema needs a json_schema")
        return self

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        return {"type": "object"} if schema is None else schema

    @property
    def is_specific(self) -> bool:
        return self.type != "text" and (self.json_schema is not None or self.schema_ is not None)

    @property
    def is_strict(self) -> bool:
        return self.json_schema.strict if self.json_schema else self.strict


class StructuredOutputs(Part):
    """vLLM's field."""

    model_config = ConfigDict(extra="forbid")

    json_: Annotated[
        dict[str, Any] | None,
        BeforeValidator(
            lambda schema: parse_json(schema, "structured_outputs.json") if isinstance(schema, str) else schema,
            json_schema_input_type=str | dict[str, Any],
        ),
    ] = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    grammar: str | None = Field(default=None, description="GBNF or Lark.")
    whitespace_pattern: Name | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False
    disable_fallback: bool = False  # there is only one back end

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        if self.json_object + sum(each is not None for each in (self.json_, self.regex, self.choice, self.grammar)) > 1:
            raise ValueError("takes only one of json, json_object, regex, choice and grammar")
        return self


class Metadata(Part):
    user_id: Name = ""


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Function(Part):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class FunctionCall(Part):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Part):
    id: str = ""
    function: FunctionCall


class TextPart(Part):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ThinkingPart(Part):
    """Only for the OpenAPI description: `Message` moves these to its `reasoning`."""

    type: Literal["thinking"]
    thinking: str


class Prediction(Part):
    type: Literal["content"] = "content"
    content: Annotated[
        list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])
    ]


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[TextPart],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[ThinkingPart | TextPart]),
    ] = []
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_reasoning(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and data.get("role") == "assistant" and isinstance(data.get("content"), list)):
            return data
        parts, reasoning = split_parts(data["content"])
        return data | {"content": parts, "reasoning": data.get("reasoning") or reasoning}

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("needs a content")
        return self


class AllowedTools(Part):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=limits.MAX_TOOLS)


class ToolChoice(Part):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_function(self) -> Self:
        if any((self.type == name) != (getattr(self, name) is not None) for name in ("function", "allowed_tools")):
            raise ValueError('should be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')
        return self


class Generation(Part):
    """What completions and chat have in common."""

    model: Name | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    min_tokens: Count = 0
    n: int = Field(1, ge=1, le=limits.MAX_N)
    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 turn it off.")
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is random.")
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=limits.MAX_LISTED_TOKENS, fail_fast=True),
    ] = {}
    stop: Annotated[
        list[Stop],
        Field(max_length=limits.MAX_STOPS),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: TokenIds = Field([], max_length=limits.MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    prediction: Prediction | None = None
    resume_token_ids: list[TokenIds] = Field([], max_length=limits.MAX_CHOICES, fail_fast=True)
    speculation: Speculation = Speculation()
    cache_salt: Name = ""
    prompt_cache_key: Name = ""
    user: Name = ""
    metadata: Metadata = Metadata()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_token_origins: bool = False

    @model_validator(mode="before")
    @classmethod
    def _check_other_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            check_other_fields(data, cls.model_fields)
        return data


def _as_prompts(prompt: Any) -> Any:
    """Into a list of prompts, each either text or token ids."""
    is_one = not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list))
    prompts = [prompt] if is_one else prompt
    if len(prompts) > limits.MAX_CHOICES:
        raise ValueError(f"holds more prompts than the limit of {limits.MAX_CHOICES}")
    if not all(isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int}) for one in prompts):
        raise ValueError("should be text, token ids, or a list of either")
    return prompts


class CompletionRequest(Generation):
    prompt: Annotated[
        list[str | list[int]],
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = Field(True, description="To a prompt given as text. Token ids are taken as they are.")

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs


class Conversation(Part):
    """All that goes into a chat template."""

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(
            lambda choice: {"type": choice} if isinstance(choice, str) else choice,
            json_schema_input_type=Literal["auto", "none", "required"] | ToolChoice,
        ),
    ] = ToolChoice(type="auto")
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatRequest(Generation, Conversation):
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("needs logprobs to be true", "top_logprobs")
        return self

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


Request = CompletionRequest | ChatRequest


class TokenizeRequest(Conversation):
    """Takes a `prompt` or `messages`."""

    model: Name | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    return_token_strs: bool = False


class DetokenizeRequest(Part):
    model: Name | None = None
    tokens: TokenIds

"""A client of the gRPC API.

with Client("127.0.0.1:9000") as client:
    for reply in client.stream([{"role": "user", "content": "Hello"}], max_tokens=32):
        print(reply.text, end="")
"""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import grpc

from specdec_core.errors import InvalidRequest, Overloaded, SpecdecError, Unavailable
from specdec_core.proto.inference_pb2 import GenerateReply, GenerateRequest, Message, Speculation, Tool
from specdec_core.proto.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "CallFailed", "Client", "GenerateReply", "Message", "Options", "Prompt", "Tool"]

DEFAULT_ADDRESS = "127.0.0.1:9000"

Prompt = str | Sequence[int] | Sequence[Message | Mapping[str, Any]]  # text, token ids or chat messages


class Options(TypedDict, total=False):
    """The fields of `GenerateRequest`, with those of its `speculation` beside them. None leaves one unset."""

    max_tokens: int | None
    model: str | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_tokens: int | None
    ignore_eos: bool | None
    logprobs: int | None
    echo: bool | None
    json_schema: str | None
    tools: Sequence[Tool | Mapping[str, str]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    chat_template_kwargs_json: str | None
    cache_salt: str | None
    depth: int | None
    drafters: Sequence[str] | None


class CallFailed(SpecdecError):
    """A failure other than `InvalidRequest`, `Overloaded` and `Unavailable`: a wrong key, a passed deadline."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class Client:
    """Pass `credentials` for a server behind TLS."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._address = address
        self._metadata = _metadata(api_key)
        self._channel = (
            grpc.secure_channel(address, credentials, _channel_options(address))
            if credentials
            else grpc.insecure_channel(address, _channel_options(address))
        )
        self._stub = InferenceStub(self._channel)

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateReply, None, None]:
        """Yield replies as they come. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, options), timeout=timeout_s, metadata=self._metadata)
        try:
            yield from (reply for reply in call if reply.ByteSize())  # an empty one only keeps the call alive
        except grpc.RpcError as error:
            raise _translate(error, self._address) from None
        finally:
            call.cancel()

    def generate(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]) -> GenerateReply:
        """Return the whole answer as one reply."""
        _require_one_choice(options)
        return _joined(self.stream(prompt, timeout_s=timeout_s, **options))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it on the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._address = address
        self._metadata = _metadata(api_key)
        self._channel = (
            grpc.aio.secure_channel(address, credentials, _channel_options(address))
            if credentials
            else grpc.aio.insecure_channel(address, _channel_options(address))
        )
        self._stub = InferenceStub(self._channel)

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateReply, None]:
        """Yield replies as they come. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, options), timeout=timeout_s, metadata=self._metadata)
        try:
            async for reply in call:
                if reply.ByteSize():
                    yield reply
        except grpc.RpcError as error:
            raise _translate(error, self._address) from None
        finally:
            call.cancel()

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> GenerateReply:
        """Return the whole answer as one reply."""
        _require_one_choice(options)
        return _joined([reply async for reply in self.stream(prompt, timeout_s=timeout_s, **options)])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _channel_options(address: str) -> list[tuple[str, int]]:
    is_local = address.startswith(("127.", "localhost:", "[::1]:"))
    return [
        ("grpc.max_receive_message_length", -1),  # the default would refuse the log-probabilities of a long prompt
        ("grpc.enable_http_proxy", int(not is_local)),  # gRPC would send even loopback calls to $http_proxy
    ]


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if not api_key:
        return ()
    if not (api_key.isascii() and api_key.isprintable()):
        raise InvalidRequest("must be printable ASCII", "api_key")
    return (("authorization", f"Bearer {api_key}"),)


def _request(prompt: Prompt, options: Options) -> GenerateRequest:
    fields: dict[str, Any] = {_prompt_field(prompt): prompt, **options}
    if isinstance(fields.get("stop"), str):  # protobuf would take each of its characters for a stop string
        fields["stop"] = [fields["stop"]]
    request = GenerateRequest()
    for name, value in fields.items():
        try:
            message = request.speculation if name in Speculation.DESCRIPTOR.fields_by_name else request
            message.MergeFrom(type(message)(**{name: value}))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise InvalidRequest(str(error), name) from None
    return request


def _prompt_field(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return "prompt"
    return "messages" if len(prompt) and isinstance(prompt[0], Message | Mapping) else "prompt_token_ids"


def _require_one_choice(options: Options) -> None:
    if (options.get("n") or 1) > 1:
        raise InvalidRequest("generate returns one choice; use stream for more", "n")


def _joined(replies: Iterable[GenerateReply]) -> GenerateReply:
    whole, texts, thoughts = GenerateReply(), [], []
    for reply in replies:
        whole.MergeFrom(reply)  # appends to lists, but replaces strings
        texts.append(reply.text)
        thoughts.append(reply.reasoning)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    return whole


def _translate(error: grpc.RpcError, address: str) -> SpecdecError:
    code, details = error.code(), error.details() or ""
    match code:
        case grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidRequest(details)
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Overloaded(details)
        case grpc.StatusCode.UNAVAILABLE:
            return Unavailable(f"the service at {address} is unavailable: {details}")
        case _:
            return CallFailed(details or code.name, code)

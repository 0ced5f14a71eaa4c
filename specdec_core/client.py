"""A client of the gRPC API.

with Client("127.0.0.1:9000") as client:
    for reply in client.stream([{"role": "user", "content": "Hello"}], max_tokens=32):
        print(reply.text, end="")
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from specdec_core.errors import InvalidRequest, Overloaded, SpecdecError, Unavailable
from specdec_core.options import Prompt, build_message, build_request, build_update, join_replies
from specdec_core.proto import inference_pb2 as pb
from specdec_core.proto.inference_pb2 import GenerateReply, Message, Model, Tool
from specdec_core.proto.inference_pb2_grpc import InferenceStub
from specdec_core.resume import OWN_FAILURE, Resumption

__all__ = ["AsyncClient", "CallFailed", "Client", "GenerateReply", "Message", "Model", "Options", "Prompt", "Tool"]

DEFAULT_ADDRESS = "127.0.0.1:9000"


class Options(TypedDict, total=False):
    """The fields of `GenerateRequest`, with those of its `speculation` beside them. None leaves one unset.

    Where the proto has JSON as text, a dict does too, and OpenAI's shapes are taken beside the proto's.
    """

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
    json_schema: Mapping[str, Any] | str | None
    strict: bool | None
    response_format: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None
    prediction: str | Mapping[str, Any] | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    tools: Sequence[Tool | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    chat_template_kwargs_json: str | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    cache_salt: str | None
    prompt_cache_key: str | None
    user: str | None
    return_rounds: bool | None
    depth: int | Literal["auto"] | None
    drafters: Sequence[str] | None
    ahead: Literal["auto", "on", "off"] | bool | None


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
        """Yield replies as they come, also across a gateway's death. Closing the generator cancels the request."""
        resumption = Resumption(build_request(prompt, options), timeout_s)
        with _own_errors(self._address):
            while not resumption.is_complete:
                call = self._stub.Generate(resumption.request, timeout=resumption.left_s, metadata=self._metadata)
                try:
                    for reply in call:
                        if resumption.keep_news(reply):
                            yield reply
                    return
                except grpc.RpcError as error:
                    time.sleep(resumption.pause_s_after(error))
                finally:
                    call.cancel()

    def generate(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]) -> GenerateReply:
        """Return the whole answer as one reply."""
        _require_one_choice(options)
        return join_replies(self.stream(prompt, timeout_s=timeout_s, **options))

    def score(self, prompt: str | Sequence[int], *, top: int = 0, timeout_s: float | None = None) -> GenerateReply:
        """The log-probability of each token of the prompt, and the `top` best at its position, in `logprobs`."""
        return self.generate(prompt, timeout_s=timeout_s, echo=True, logprobs=top, max_tokens=0)

    def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]) -> list[int]:
        """The token ids that `generate` would read for the same arguments."""
        reply = self._call(self._stub.Tokenize, build_request(prompt, options), timeout_s)
        return list(reply.tokens)

    def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = build_message(pb.DetokenizeRequest, {"tokens": token_ids})
        return self._call(self._stub.Detokenize, request, timeout_s).prompt

    def models(self, *, timeout_s: float | None = None) -> list[Model]:
        return list(self._call(self._stub.ListModels, pb.ListModelsRequest(), timeout_s).models)

    def speculation(self, *, timeout_s: float | None = None) -> dict[str, Any]:
        """The settings, the replicas and the measured costs, as `GET /v1/speculation` gives them."""
        status = self._call(self._stub.GetSpeculation, pb.GetSpeculationRequest(), timeout_s)
        return json.loads(status.status_json)

    def update_speculation(self, *, timeout_s: float | None = None, **settings: Any) -> dict[str, Any]:
        """Change these settings, and return what `speculation` then does. None unsets `max_depth` or `drafters`."""
        status = self._call(self._stub.UpdateSpeculation, build_update(settings), timeout_s)
        return json.loads(status.status_json)

    def _call(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        with _own_errors(self._address):
            return method(request, timeout=timeout_s, metadata=self._metadata)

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
        resumption = Resumption(build_request(prompt, options), timeout_s)
        with _own_errors(self._address):
            while not resumption.is_complete:
                call = self._stub.Generate(resumption.request, timeout=resumption.left_s, metadata=self._metadata)
                try:
                    async for reply in call:
                        if resumption.keep_news(reply):
                            yield reply
                    return
                except grpc.RpcError as error:
                    await asyncio.sleep(resumption.pause_s_after(error))
                finally:
                    call.cancel()

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> GenerateReply:
        _require_one_choice(options)
        return join_replies([reply async for reply in self.stream(prompt, timeout_s=timeout_s, **options)])

    async def score(
        self, prompt: str | Sequence[int], *, top: int = 0, timeout_s: float | None = None
    ) -> GenerateReply:
        return await self.generate(prompt, timeout_s=timeout_s, echo=True, logprobs=top, max_tokens=0)

    async def tokenize(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        reply = await self._call(self._stub.Tokenize, build_request(prompt, options), timeout_s)
        return list(reply.tokens)

    async def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = build_message(pb.DetokenizeRequest, {"tokens": token_ids})
        return (await self._call(self._stub.Detokenize, request, timeout_s)).prompt

    async def models(self, *, timeout_s: float | None = None) -> list[Model]:
        return list((await self._call(self._stub.ListModels, pb.ListModelsRequest(), timeout_s)).models)

    async def speculation(self, *, timeout_s: float | None = None) -> dict[str, Any]:
        status = await self._call(self._stub.GetSpeculation, pb.GetSpeculationRequest(), timeout_s)
        return json.loads(status.status_json)

    async def update_speculation(self, *, timeout_s: float | None = None, **settings: Any) -> dict[str, Any]:
        status = await self._call(self._stub.UpdateSpeculation, build_update(settings), timeout_s)
        return json.loads(status.status_json)

    async def _call(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        with _own_errors(self._address):
            return await method(request, timeout=timeout_s, metadata=self._metadata)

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


def _require_one_choice(options: Options) -> None:
    if options.get("n") not in (None, 0, 1):
        raise InvalidRequest("generate returns one choice; use stream for more", "n")


@contextmanager
def _own_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error, address) from None


def _translate(error: grpc.RpcError, address: str) -> SpecdecError:
    code, details = error.code(), (error.details() or "").removeprefix(OWN_FAILURE)
    match code:
        case grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidRequest(details)
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Overloaded(details)
        case grpc.StatusCode.UNAVAILABLE:
            return Unavailable(f"the service at {address} is unavailable: {details}")
        case _:
            return CallFailed(details or code.name, code)

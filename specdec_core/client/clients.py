"""The blocking client and the asyncio one."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, ClassVar, Self

import grpc

from specdec_core.client.errors import own_errors
from specdec_core.client.resume import Resumption, join_replies
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.arguments import Prompt, make_request
from specdec_core.frontend.fields import Speculation
from specdec_core.frontend.wire import write_request
from specdec_core.proto import inference_pb2 as pb
from specdec_core.proto.inference_pb2 import GenerateReply, Model
from specdec_core.proto.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:9000"


class _Connection:
    _grpc: ClassVar[Any]  # the module that makes the channel

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._address = address
        self._metadata = _metadata(api_key)
        if credentials:
            self._channel = self._grpc.secure_channel(address, credentials, _channel_options(address))
        else:
            self._channel = self._grpc.insecure_channel(address, _channel_options(address))
        self._stub = InferenceStub(self._channel)


class Client(_Connection):
    """The options of its methods are the fields of `Request`. Pass `credentials` for a server behind TLS."""

    _grpc = grpc

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any
    ) -> Generator[GenerateReply, None, None]:
        """Yield replies as they come, also across a gateway's death. Closing the generator cancels the request."""
        resumption = Resumption(make_request(prompt, options), timeout_s)
        with own_errors(self._address):
            while not resumption.is_complete:
                call = self._stub.Generate(resumption.request, timeout=resumption.left_s, metadata=self._metadata)
                try:
                    for reply in call:
                        if resumption.keep_new_part(reply):
                            yield reply
                    return
                except grpc.RpcError as error:
                    time.sleep(resumption.pause_s_after(error))
                finally:
                    call.cancel()

    def generate(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> GenerateReply:
        """Return the whole answer as one reply."""
        _require_one_choice(options)
        return join_replies(self.stream(prompt, timeout_s=timeout_s, **options))

    def score(self, prompt: str | Sequence[int], *, top: int = 0, timeout_s: float | None = None) -> GenerateReply:
        """The log-probability of each token of the prompt, and the `top` best at its position, in `logprobs`."""
        return self.generate(prompt, timeout_s=timeout_s, echo=True, logprobs=top, max_tokens=0)

    def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> list[int]:
        """The token ids that `generate` would read for the same arguments."""
        reply = self._call(self._stub.Tokenize, write_request(make_request(prompt, options)), timeout_s)
        return list(reply.tokens)

    def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = _message(pb.DetokenizeRequest, {"tokens": token_ids})
        return self._call(self._stub.Detokenize, request, timeout_s).prompt

    def models(self, *, timeout_s: float | None = None) -> list[Model]:
        return list(self._call(self._stub.ListModels, pb.ListModelsRequest(), timeout_s).models)

    def speculation(self, *, timeout_s: float | None = None) -> dict[str, Any]:
        """The settings, the replicas and the measured costs, as `GET /v1/speculation` gives them."""
        status = self._call(self._stub.GetSpeculation, pb.GetSpeculationRequest(), timeout_s)
        return json.loads(status.status_json)

    def update_speculation(self, *, timeout_s: float | None = None, **settings: Any) -> dict[str, Any]:
        """Change these settings, and return what `speculation` then does. None unsets `max_depth` or `drafters`."""
        status = self._call(self._stub.UpdateSpeculation, _settings_request(settings), timeout_s)
        return json.loads(status.status_json)

    def _call(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        with own_errors(self._address):
            return method(request, timeout=timeout_s, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Make it on the event loop that will use it."""

    _grpc = grpc.aio

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any
    ) -> AsyncGenerator[GenerateReply, None]:
        resumption = Resumption(make_request(prompt, options), timeout_s)
        with own_errors(self._address):
            while not resumption.is_complete:
                call = self._stub.Generate(resumption.request, timeout=resumption.left_s, metadata=self._metadata)
                try:
                    async for reply in call:
                        if resumption.keep_new_part(reply):
                            yield reply
                    return
                except grpc.RpcError as error:
                    await asyncio.sleep(resumption.pause_s_after(error))
                finally:
                    call.cancel()

    async def generate(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> GenerateReply:
        _require_one_choice(options)
        return join_replies([reply async for reply in self.stream(prompt, timeout_s=timeout_s, **options)])

    async def score(
        self, prompt: str | Sequence[int], *, top: int = 0, timeout_s: float | None = None
    ) -> GenerateReply:
        return await self.generate(prompt, timeout_s=timeout_s, echo=True, logprobs=top, max_tokens=0)

    async def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> list[int]:
        reply = await self._call(self._stub.Tokenize, write_request(make_request(prompt, options)), timeout_s)
        return list(reply.tokens)

    async def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = _message(pb.DetokenizeRequest, {"tokens": token_ids})
        return (await self._call(self._stub.Detokenize, request, timeout_s)).prompt

    async def models(self, *, timeout_s: float | None = None) -> list[Model]:
        return list((await self._call(self._stub.ListModels, pb.ListModelsRequest(), timeout_s)).models)

    async def speculation(self, *, timeout_s: float | None = None) -> dict[str, Any]:
        status = await self._call(self._stub.GetSpeculation, pb.GetSpeculationRequest(), timeout_s)
        return json.loads(status.status_json)

    async def update_speculation(self, *, timeout_s: float | None = None, **settings: Any) -> dict[str, Any]:
        status = await self._call(self._stub.UpdateSpeculation, _settings_request(settings), timeout_s)
        return json.loads(status.status_json)

    async def _call(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        with own_errors(self._address):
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


def _require_one_choice(options: Mapping[str, Any]) -> None:
    if options.get("n") not in (None, 0, 1):
        raise InvalidRequest("generate returns one choice; use stream for more", "n")


def _settings_request(settings: Mapping[str, Any]) -> pb.UpdateSpeculationRequest:
    given = Speculation.normalise({name: value for name, value in settings.items() if value is not None})
    if isinstance(given.get("drafters"), str):  # protobuf would take each character for an item
        given["drafters"] = [given["drafters"]]
    if given.get("drafters") in ([], ()):  # the proto cannot tell this from a field that is not set
        raise InvalidRequest("is empty; for plain decoding, set max_depth to 0", "drafters")
    return pb.UpdateSpeculationRequest(settings=_message(pb.SpeculationSettings, given), clear=settings.keys() - given)


def _message(kind: Any, fields: Mapping[str, Any]) -> Any:
    """As `kind(**fields)`, but an error names the field."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequest(str(error), name) from None
    return message

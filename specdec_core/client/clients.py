"""The blocking client and the asyncio one."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self

import grpc

from specdec_core.client.errors import translating_errors
from specdec_core.client.resume import Resumption, join_replies
from specdec_core.client.retry import Retry
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.arguments import Prompt, make_request
from specdec_core.frontend.fields import Speculation
from specdec_core.frontend.wire import write_request
from specdec_core.proto import inference_pb2 as pb
from specdec_core.proto.inference_pb2 import GenerateReply, Model
from specdec_core.proto.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:9000"
SILENCE_MS = 10_000
RECONNECT_MS = 1_000  # gRPC's own pause grows to two minutes, and a call fails at once while it lasts


class _Gateways:
    """A channel to each of a service's addresses. Calls go to one of them until it fails, and then to the next."""

    _grpc: Any  # the module that makes the channels

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        addresses = [each.strip() for each in (address.split(",") if isinstance(address, str) else address)]
        if not addresses or not all(addresses):
            raise InvalidRequest("should be HOST:PORT, or a list of them", "address")
        self._address = ", ".join(addresses)
        self._metadata = _metadata(api_key)
        self._channels = [
            self._grpc.secure_channel(each, credentials, _channel_options(each))
            if credentials
            else self._grpc.insecure_channel(each, _channel_options(each))
            for each in addresses
        ]
        self._stubs = [InferenceStub(channel) for channel in self._channels]
        self._stub = self._stubs[0]

    def _move_on_from(self, failed: InferenceStub) -> InferenceStub:
        """Make the address after this one the current one."""
        self._stub = self._stubs[(self._stubs.index(failed) + 1) % len(self._stubs)]
        return self._stub


class Client(_Gateways):
    """The blocking client. The options of its methods are the fields of `Request`.

    `address` may list several gateways of one service. Pass `credentials` for a server behind TLS.
    """

    _grpc = grpc

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any
    ) -> Generator[GenerateReply, None, None]:
        """Yield replies as they come, also across a gateway's death. Closing the generator cancels the request."""
        resumption = Resumption(make_request(prompt, options))
        stub, retry = self._stub, Retry(len(self._stubs), timeout_s)
        with translating_errors(self._address):
            while not resumption.is_complete:
                call = stub.Generate(resumption.next_request(), timeout=retry.left_s, metadata=self._metadata)
                try:
                    for reply in call:
                        retry.is_admitted = True
                        if resumption.keep_new_part(reply):
                            retry.num_failures = 0
                            yield reply
                    return
                except grpc.RpcError as error:
                    time.sleep(retry.pause_s_after(error))
                    stub = self._move_on_from(stub)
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
        reply = self._call("Tokenize", write_request(make_request(prompt, options)), timeout_s)
        return list(reply.tokens)

    def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = _message(pb.DetokenizeRequest, {"tokens": token_ids})
        return self._call("Detokenize", request, timeout_s).prompt

    def models(self, *, timeout_s: float | None = None) -> list[Model]:
        return list(self._call("ListModels", pb.ListModelsRequest(), timeout_s).models)

    def speculation(self, *, timeout_s: float | None = None) -> dict[str, Any]:
        """The settings, the replicas and the measured costs, as `GET /v1/speculation` gives them."""
        status = self._call("GetSpeculation", pb.GetSpeculationRequest(), timeout_s)
        return json.loads(status.status_json)

    def update_speculation(self, *, timeout_s: float | None = None, **settings: Any) -> dict[str, Any]:
        """Change these settings, and return what `speculation` then does. None unsets `max_depth` or `drafters`."""
        status = self._call("UpdateSpeculation", _settings_request(settings), timeout_s)
        return json.loads(status.status_json)

    def _call(self, method: str, request: Any, timeout_s: float | None) -> Any:
        stub, retry = self._stub, Retry(len(self._stubs), timeout_s)
        with translating_errors(self._address):
            while True:
                try:
                    return getattr(stub, method)(request, timeout=retry.left_s, metadata=self._metadata)
                except grpc.RpcError as error:
                    if not retry.has_other_address(error):
                        raise
                    stub = self._move_on_from(stub)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Gateways):
    """`Client` for asyncio. Make it on the event loop that will use it."""

    _grpc = grpc.aio

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any
    ) -> AsyncGenerator[GenerateReply, None]:
        resumption = Resumption(make_request(prompt, options))
        stub, retry = self._stub, Retry(len(self._stubs), timeout_s)
        with translating_errors(self._address):
            while not resumption.is_complete:
                call = stub.Generate(resumption.next_request(), timeout=retry.left_s, metadata=self._metadata)
                try:
                    async for reply in call:
                        retry.is_admitted = True
                        if resumption.keep_new_part(reply):
                            retry.num_failures = 0
                            yield reply
                    return
                except grpc.RpcError as error:
                    await asyncio.sleep(retry.pause_s_after(error))
                    stub = self._move_on_from(stub)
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
        reply = await self._call("Tokenize", write_request(make_request(prompt, options)), timeout_s)
        return list(reply.tokens)

    async def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = _message(pb.DetokenizeRequest, {"tokens": token_ids})
        return (await self._call("Detokenize", request, timeout_s)).prompt

    async def models(self, *, timeout_s: float | None = None) -> list[Model]:
        return list((await self._call("ListModels", pb.ListModelsRequest(), timeout_s)).models)

    async def speculation(self, *, timeout_s: float | None = None) -> dict[str, Any]:
        status = await self._call("GetSpeculation", pb.GetSpeculationRequest(), timeout_s)
        return json.loads(status.status_json)

    async def update_speculation(self, *, timeout_s: float | None = None, **settings: Any) -> dict[str, Any]:
        status = await self._call("UpdateSpeculation", _settings_request(settings), timeout_s)
        return json.loads(status.status_json)

    async def _call(self, method: str, request: Any, timeout_s: float | None) -> Any:
        stub, retry = self._stub, Retry(len(self._stubs), timeout_s)
        with translating_errors(self._address):
            while True:
                try:
                    return await getattr(stub, method)(request, timeout=retry.left_s, metadata=self._metadata)
                except grpc.RpcError as error:
                    if not retry.has_other_address(error):
                        raise
                    stub = self._move_on_from(stub)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _channel_options(address: str) -> list[tuple[str, int]]:
    is_local = address.startswith(("127.", "localhost:", "[::1]:"))
    return [
        ("grpc.max_receive_message_length", -1),  # the default would refuse the log-probabilities of a long prompt
        ("grpc.enable_http_proxy", int(not is_local)),  # gRPC would send even loopback calls to $http_proxy
        # A node that is lost closes no connection, so only a ping that gets no answer shows it.
        ("grpc.keepalive_time_ms", SILENCE_MS),
        ("grpc.keepalive_timeout_ms", SILENCE_MS),
        ("grpc.http2.ping_timeout_ms", SILENCE_MS),
        ("grpc.min_reconnect_backoff_ms", SILENCE_MS),  # which is how long an attempt to connect may take
        ("grpc.max_reconnect_backoff_ms", RECONNECT_MS),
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

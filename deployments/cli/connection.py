"""How the commands call a running service: over HTTP, or over gRPC if that is the port that they were given."""

import json
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import httpx

from deployments.cli.terminal import started_service
from deployments.settings.api import api_keys_from_environment, is_loopback
from specdec_core.errors import ConfigError, InvalidRequest, Unavailable
from specdec_core.frontend.strict_json import Json

if TYPE_CHECKING:
    from deployments.settings.config import ServiceConfig

TIMEOUT_S = 10.0  # to connect, and for a status. An answer has no limit: it may wait behind many others

Prompt = str | list[dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One part of a streamed answer. The last parts carry its figures, in the HTTP API's shapes."""

    text: str = ""
    reasoning: str = ""
    progress: Json | None = None  # `processed` and `total` tokens of a long prompt
    finish_reason: str | None = None
    usage: Json | None = None
    metrics: Json | None = None
    warnings: tuple[str, ...] = ()


class NotHttp(Unavailable):
    """Something listens there, but does not speak HTTP/1."""


class Connection:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        """With no key given, that of SPECDEC_API_KEY is sent."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._api_key = api_key or next(iter(api_keys_from_environment()), None)
        key = {b"Authorization": f"Bearer {self._api_key}".encode()} if self._api_key else {}
        try:
            self.http_options: Json = {
                "base_url": self.url,
                "headers": {b"Content-Type": b"application/json"} | key,
                "timeout": httpx.Timeout(None, connect=TIMEOUT_S),
                "trust_env": not is_loopback(httpx.URL(self.url).host),  # which no proxy can reach
            }
        except (httpx.InvalidURL, UnicodeError) as error:
            raise ConfigError(f"--server should look like http://HOST:PORT ({error})") from None
        self._http = httpx.Client(**self.http_options)
        self._may_be_grpc = "://" not in url
        self._grpc_address: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def models(self) -> list[Json]:
        return self._get("/v1/models", "data")["data"]

    def model_name(self) -> str:
        return self.models()[0]["id"]

    def status(self) -> Json:
        return self._get("/v1/speculation", "replicas")

    def stream(self, prompt: Prompt, options: Json) -> Generator[Chunk, None, None]:
        """Ask for an answer, and yield its chunks. Closing the iterator stops it."""
        if self._may_be_grpc:
            self._may_be_grpc = False
            try:
                self.models()
            except NotHttp:
                self._grpc_address = self.url.removeprefix("http://")
        options = {name: value for name, value in options.items() if value is not None} | {"return_progress": True}
        return self._stream_grpc(prompt, options) if self._grpc_address else self._stream_http(prompt, options)

    def _get(self, route: str, expected_key: str) -> Json:
        with self._explained():
            response = self._http.get(route, timeout=TIMEOUT_S)
        body = self._checked_body(response)
        if expected_key not in body:
            raise self._not_specdec(response)
        return body

    def _stream_http(self, prompt: Prompt, options: Json) -> Generator[Chunk, None, None]:
        route, field = (
            ("/v1/completions", "prompt") if isinstance(prompt, str) else ("/v1/chat/completions", "messages")
        )
        body = options | {field: prompt, "stream": True, "stream_options": {"include_usage": True}}
        with self._explained(), self._http.stream("POST", route, content=json.dumps(body)) as response:
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                response.read()
                self._checked_body(response)
                raise self._not_specdec(response)
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield _read_event(json.loads(line.removeprefix("data: ")))
        raise Unavailable("the answer broke off before its end")

    def _stream_grpc(self, prompt: Prompt, options: Json) -> Generator[Chunk, None, None]:
        from google.protobuf.json_format import MessageToDict

        from specdec_core.client import Client

        with Client(str(self._grpc_address), api_key=self._api_key) as client:
            for reply in client.stream(prompt, **options):
                fields = MessageToDict(
                    reply, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
                )
                yield Chunk(
                    text=reply.text,
                    reasoning=reply.reasoning,
                    progress=fields.get("prompt_progress"),
                    finish_reason=reply.finish_reason or None,
                    usage=fields.get("usage"),
                    metrics=fields.get("metrics"),
                    warnings=tuple(reply.warnings),
                )

    def _checked_body(self, response: httpx.Response) -> Json:
        if response.status_code == 401:
            raise ConfigError(f"{self.url} needs its API key in SPECDEC_API_KEY")
        try:
            body = response.json()
        except ValueError:
            body = None
        match response.status_code, body:
            case 200, dict():
                return body
            case code, {"error": {"message": str(message)}} if code != 404:
                raise InvalidRequest(message) if code == 400 else Unavailable(message)
            case 502 | 503 | 504, _:
                raise Unavailable(f"{self.url} is starting or restarting; try again in a moment")
        raise self._not_specdec(response)

    def _not_specdec(self, response: httpx.Response) -> ConfigError:
        return ConfigError(f"{self.url} does not answer as a specdec service does (HTTP {response.status_code})")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.UnsupportedProtocol, UnicodeError) as error:
            raise ConfigError(f"--server should look like http://HOST:PORT ({error})") from None
        except (httpx.RemoteProtocolError, httpx.ReadError) as error:
            raise NotHttp(f"{self.url} broke off ({error}); it has stopped, or that is its gRPC port") from None
        except httpx.HTTPError as error:
            raise Unavailable(f"no HTTP answer from {self.url} ({error}); is `specdec serve` running there?") from None


@contextmanager
def connect(url: str | None, config: "ServiceConfig | None") -> Iterator[Connection]:
    """Connect to the service at `url`, or else to one that is started from `config` and lasts for the block."""
    with ExitStack() as stack:
        if config is None:
            yield stack.enter_context(Connection(str(url)))
        else:
            service = stack.enter_context(started_service(config))
            yield stack.enter_context(Connection(service.http_url, config.client_key))


def _read_event(event: Json) -> Chunk:
    if "error" in event:
        raise Unavailable(event["error"]["message"])
    choice = event["choices"][0] if event["choices"] else {}
    delta = choice.get("delta", {})
    return Chunk(
        text=choice.get("text") or delta.get("content") or "",
        reasoning=delta.get("reasoning", ""),
        progress=event.get("prompt_progress"),
        finish_reason=choice.get("finish_reason"),
        usage=event.get("usage"),
        metrics=event.get("metrics"),
        warnings=tuple(event.get("warnings", ())),
    )

"""Times streamed requests against an OpenAI-compatible server: specdec's own, or a peer."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import httpx

from deployments.profile.results import Answer, SpeculationCounts
from specdec_core.errors import SpecdecError
from specdec_core.frontend.strict_json import Json

CountTokens = Callable[[str], Awaitable[int]]

_CONNECT_TIMEOUT_S = 10.0  # a wrong address should not cost the whole timeout of a request
_CALL_TIMEOUT = httpx.Timeout(60.0, connect=_CONNECT_TIMEOUT_S)
_RETRY_PAUSES_S = (0, 1, 4, 10)  # a coordinator that restarts must not cost a trial
_KEEPALIVE_S = 2.0  # under the 5 s after which common servers close an idle connection beneath a new request
_MAX_REASON_CHARS = 300  # a proxy's error page would swamp the report


class CallFailed(SpecdecError):
    """One request gave no usable answer."""


class Refused(CallFailed):
    """The server did not accept the request's body."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)
    body: Json = field(default_factory=dict)  # added to every request


@dataclass(frozen=True)
class _Chunk:
    at_s: float
    text: str
    token_ids: list[int] | None
    num_tokens_so_far: int | None


class Server:
    """One server. A server that refuses fields beyond OpenAI's is asked again without them, from then on."""

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._body = endpoint.body
        self._timeout_s = timeout_s
        self._model: str | None = endpoint.body.get("model")
        self._first_variant = 0  # of `_optional_fields`; the server has refused those before it
        self._http = httpx.AsyncClient(
            base_url=endpoint.url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {},
            timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_S),
            trust_env=False,  # a proxy from the environment would be timed too
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def call(self, path: str, body: Json | None = None) -> Json:
        """GET, or POST if there is a body. Nothing is timed, so a server that is briefly unavailable is waited for."""
        method = "GET" if body is None else "POST"
        try:
            for pause_s in _RETRY_PAUSES_S:
                await asyncio.sleep(pause_s)
                response = await self._http.request(method, path, json=body, timeout=_CALL_TIMEOUT)
                if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    break
            await _raise_for_status(response)
            return dict(response.json())
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise CallFailed(f"{self._http.base_url.join(path)}: {_describe(error)}") from None

    async def count_tokens(self, text: str) -> int:
        return len((await self.call("/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"])

    async def answer(self, request: Json, count_tokens: CountTokens) -> Answer:
        """Time one request. `count_tokens` stands in, after the clock stops, for counts that the server leaves out."""
        self._model = self._model or await self._find_model()
        variants = _optional_fields()
        for variant in range(self._first_variant, len(variants)):
            body = {"model": self._model, "stream": True} | variants[variant] | request | self._body
            try:
                answer = await self._timed(body, count_tokens)
            except Refused as error:
                refusal = error
            else:
                self._first_variant = variant
                return answer
        raise refusal

    async def _find_model(self) -> str:
        try:
            return str((await self.call("/v1/models"))["data"][0]["id"])
        except (LookupError, TypeError):
            raise CallFailed("/v1/models lists no model") from None

    async def _timed(self, body: Json, count_tokens: CountTokens) -> Answer:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        stream, start_s = _Stream(), time.perf_counter()
        try:
            async with asyncio.timeout(self._timeout_s), self._http.stream("POST", path, json=body) as response:
                await _raise_for_status(response)
                async for event in _events(response):
                    stream.add(time.perf_counter() - start_s, event)
        except (TimeoutError, httpx.ReadTimeout):
            raise CallFailed(f"no {'end' if stream.chunks else 'first token'} in {self._timeout_s:g} s") from None
        except httpx.HTTPError as error:
            raise CallFailed(_describe(error)) from None
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise CallFailed(f"the reply is not an OpenAI stream: {_describe(error)}") from None
        return await stream.finish(time.perf_counter() - start_s, count_tokens)


class _Stream:
    """Gathers one reply's events. A chunk that holds only a role is no token, and starts no clock."""

    def __init__(self) -> None:
        self.chunks: list[_Chunk] = []
        self._finished_at_s: float | None = None
        self._usage: Json = {}
        self._speculation: SpeculationCounts | None = None

    def add(self, at_s: float, event: Json) -> None:
        if event.get("error"):
            raise CallFailed(_reason(event))
        usage = event.get("usage") or {}
        self._usage = usage or self._usage
        if counts := (event.get("metrics") or {}).get("speculative_decoding"):
            self._speculation = SpeculationCounts.model_validate(counts)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            text = reasoning + (delta.get("content") or choice.get("text") or "")
            if text or choice.get("token_ids"):
                self.chunks.append(_Chunk(at_s, text, choice.get("token_ids"), usage.get("completion_tokens")))
            if choice.get("finish_reason"):
                self._finished_at_s = at_s  # an end token has no text, but its time counts

    async def finish(self, total_s: float, count_tokens: CountTokens) -> Answer:
        if not self.chunks:
            raise CallFailed("the stream ended with no first token")
        if self._finished_at_s is None:
            raise CallFailed("the stream was cut off before its end")
        first, text = self.chunks[0], "".join(chunk.text for chunk in self.chunks)
        token_ids = [token_id for chunk in self.chunks for token_id in chunk.token_ids or ()]
        num_tokens = self._usage.get("completion_tokens") or len(token_ids) or await count_tokens(text)
        num_first = len(first.token_ids or ()) or first.num_tokens_so_far or await count_tokens(first.text)
        return Answer(
            first_chunk_s=first.at_s,
            last_chunk_s=max(self._finished_at_s, self.chunks[-1].at_s),
            total_s=total_s,
            num_tokens=num_tokens,
            num_first_chunk_tokens=min(max(num_first, 1), num_tokens),
            num_prompt_tokens=self._usage.get("prompt_tokens"),
            num_cached_tokens=(self._usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            text=text,
            token_ids=token_ids or None,
            speculation=self._speculation,
        )


def _optional_fields() -> list[Json]:
    """The optional fields to try, most first. The salt, and llama.cpp's `cache_prompt`, keep prompt caches out."""
    usage: Json = {"stream_options": {"include_usage": True}}
    salted = usage | {"cache_salt": uuid.uuid4().hex, "return_token_ids": True}
    return [salted | {"cache_prompt": False}, salted, usage, {}]


async def _events(response: httpx.Response) -> AsyncIterator[Json]:
    # Not `aiter_lines`, which also splits at U+2028 and other characters that JSON may hold unescaped.
    pending = b""
    async for received in response.aiter_bytes():
        *lines, pending = (pending + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield json.loads(data.decode(errors="replace"))


async def _raise_for_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    await response.aread()
    try:
        reason = _reason(response.json())
    except (ValueError, AttributeError):
        reason = response.text[:_MAX_REASON_CHARS]
    raise (Refused if response.status_code in (400, 422) else CallFailed)(f"HTTP {response.status_code}: {reason}")


def _reason(body: Json) -> str:
    error = body.get("error") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)[:_MAX_REASON_CHARS]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_REASON_CHARS]

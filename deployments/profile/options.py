"""Turns the flags of `specdec profile` into values, or into one clear message."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import TypeVar, get_args

import httpx

from deployments.profile.client import Endpoint
from deployments.profile.matrix import Scenario, is_setting, parse_setting, vary
from specdec_core.errors import ConfigError
from specdec_core.settings import KvDtype

T = TypeVar("T")

_PEER_NAME = re.compile(r"[^\W_][\w.:+ -]{0,39}")


def parse_settings(text: str | None) -> tuple[str, ...] | None:
    return None if text is None else tuple(parse_setting(name).name for name in _split(text))


def parse_scenarios(
    delays: str | None, streams: str | None, contexts: str | None, kv_dtypes: str | None
) -> tuple[Scenario, ...]:
    kinds = get_args(KvDtype)
    return vary(
        _values("--delays", delays, float, lambda ms: 0 <= ms <= 10_000, "milliseconds from 0 to 10000"),
        _values("--streams", streams, int, lambda count: 1 <= count <= 1024, "a count from 1 to 1024"),
        _values("--contexts", contexts, int, lambda length: 0 <= length <= 2**21, "a number of tokens"),
        _values("--kv-dtypes", kv_dtypes, lambda name: kinds[kinds.index(name)], bool, f"one of {', '.join(kinds)}"),
    )


def parse_peers(peers: Sequence[str], api_keys: Sequence[str], bodies: Sequence[str]) -> dict[str, Endpoint]:
    urls = _by_name("--peer", peers, "URL")
    for name in urls:
        if not _PEER_NAME.fullmatch(name) or is_setting(name):
            raise ConfigError(f"--peer: {name!r} should be a short name in letters and digits, and not a setting's")
    keys_by_name, bodies_by_name = _by_name("--peer-key", api_keys, "KEY"), _by_name("--peer-body", bodies, "JSON")
    if not {*keys_by_name, *bodies_by_name} <= set(urls):
        raise ConfigError(f"--peer-key and --peer-body should begin with the name of a --peer: {', '.join(urls)}")
    return {
        name: Endpoint(
            parse_url("--peer", url),
            check_key(keys_by_name.get(name) or os.environ.get("SPECDEC_PEER_API_KEY")),
            _json_object(bodies_by_name.get(name, "{}")),
        )
        for name, url in urls.items()
    }


def parse_url(flag: str, text: str) -> str:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo:  # the URL is written into the results
        raise ConfigError(f"{flag}: the URL should hold no user or password")
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
        raise ConfigError(f"{flag}: {text!r} is not a URL such as http://127.0.0.1:8000")
    return str(url)


def check_key(key: str | None) -> str | None:
    if key and not re.fullmatch("[!-~]+", key):
        raise ConfigError("an API key should be printable ASCII with no white space")
    return key


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _values(
    flag: str, text: str | None, convert: Callable[[str], T], is_valid: Callable[[T], bool], expected: str
) -> list[T]:
    values = []
    for word in _split(text or ""):
        try:
            if not is_valid(value := convert(word)):
                raise ValueError
        except ValueError:
            raise ConfigError(f"{flag}: {word!r} should be {expected}") from None
        values.append(value)
    return values


def _by_name(flag: str, pairs: Sequence[str], what: str) -> dict[str, str]:
    named = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    if len(named) < len(pairs) or not all(named.values()):
        raise ConfigError(f"{flag}: should be NAME={what}, with each name used once")
    return named


def _json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"--peer-body: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError("--peer-body: should be a JSON object")
    return value

"""The input file: one request on each line."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec_core.errors import ConfigError
from specdec_core.files import read_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
ID_PREFIX = "batch_req_"

_BATCH_FIELD = re.compile(r'(?<!\\)"(custom_id"\s*:|body"\s*:\s*\{)')
_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python keeps a byte that is no part of a character


@dataclass(frozen=True, kw_only=True, slots=True)
class Line:
    id: str  # a hash of the request, so that a later run knows its answer wherever the line has moved
    number: int
    custom_id: str | int | None


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchRequest(Line):
    route: str
    body: bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class BadLine(Line):
    code: str
    problem: str


def is_batch_format(path: Path) -> bool:
    return bool(_BATCH_FIELD.search(read_text(path, errors="surrogateescape")))


def chat_requests(conversations: Iterable[Sequence[dict[str, Any]]]) -> list[BatchRequest | BadLine]:
    """A request for each prompt, with its place in the file as its `custom_id`."""
    lines = []
    for number, messages in enumerate(conversations, 1):
        fields = {"custom_id": f"prompt-{number}", "url": "/v1/chat/completions", "body": {"messages": messages}}
        lines.append(_read_line(number, json.dumps(fields), {}))
    return lines


def read_requests(path: Path) -> list[BatchRequest | BadLine]:
    lines: list[BatchRequest | BadLine] = []
    first_uses: dict[str | int, int] = {}
    for number, text in enumerate(read_text(path, errors="surrogateescape").split("\n"), 1):
        if text.strip():
            lines.append(_read_line(number, text.strip(), first_uses))
    if not lines:
        raise ConfigError(f"{path}: holds no requests")
    return lines


def _read_line(number: int, text: str, first_uses: dict[str | int, int]) -> BatchRequest | BadLine:
    custom_id = None

    def bad(code: str, problem: str) -> BadLine:
        return BadLine(id=_id(f"{number} {text!a}"), number=number, custom_id=custom_id, code=code, problem=problem)

    try:
        fields: Any = json.loads(text)
        canonical = json.dumps(fields)
    except (ValueError, RecursionError) as error:
        where = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "it is too deep"
        return bad("invalid_json_line", f"is not valid JSON ({where}); each line should hold one whole request")
    if not isinstance(fields, dict):
        return bad("invalid_json_line", "should be one JSON object, with a custom_id, a url and a body")
    if type(fields.get("custom_id")) not in (str, int):
        return bad("missing_custom_id", "needs a custom_id, as text, beside a url and a body")
    custom_id = fields["custom_id"]
    if _UNDECODED.search(text):
        return bad("invalid_json_line", "is not valid UTF-8; save the file as UTF-8")
    if (first := first_uses.setdefault(custom_id, number)) != number:
        return bad("duplicate_custom_id", f"has the custom_id of line {first}")
    if str(fields.get("method") or "POST").upper() != "POST":
        return bad("invalid_method", "its method should be POST")
    if fields.get("url") not in ROUTES:
        return bad("invalid_url", f"its url should be one of {', '.join(ROUTES)}")
    if not isinstance(fields.get("body"), dict):
        return bad("invalid_body", "needs a JSON object as its body")
    body = json.dumps(fields["body"] | {"stream": False}).encode()
    return BatchRequest(id=_id(canonical), number=number, custom_id=custom_id, route=fields["url"], body=body)


def _id(text: str) -> str:
    return ID_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:32]

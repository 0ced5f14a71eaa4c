"""The prompts of a profile: the built-in ones, a user's file, and the filler that makes a context longer."""

import hashlib
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from specdec_core.errors import ConfigError
from specdec_core.files import read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # the five categories in rotation, so that any five hold them all
_PROMPT_FIELDS = ("prompt", "messages", "turns")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_RECORD = re.compile(r"""^\s*\[?\s*(\{.*)?["'](prompt|messages|turns)["']\s*:|\A\s*\[?\s*\{\s*["']""", re.M | re.I)
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\x1a\x1e]+|(?:#|//|```).*)*")  # comments and code fences too


@dataclass(frozen=True)
class Prompt:
    messages: tuple[dict[str, Any], ...]  # each has a role, and its content as one string
    category: str = "prompts"

    @classmethod
    def of(cls, text: str, category: str = "prompts") -> "Prompt":
        return cls(({"role": "user", "content": text},), category)

    def as_request(self, *, chat: bool) -> dict[str, Any]:
        if chat:
            return {"messages": list(self.messages)}
        return {"prompt": "\n\n".join(message["content"] for message in self.messages)}

    def after(self, text: str) -> "Prompt":
        first, *rest = self.messages
        return replace(self, messages=(first | {"content": f"{text}\n\n{first['content']}"}, *rest))


WARM_UP_PROMPTS = (
    Prompt.of("Explain how tides work, in a few paragraphs."),
    Prompt.of("Write a Python function that merges two sorted lists."),
    Prompt.of("A recipe for 4 needs 300 g of rice. How much is needed for 7? Go step by step."),
    Prompt.of("Write a letter that invites a neighbour to a garden party."),
    Prompt.of("Turn into a numbered list: rinse the jar, slice the cabbage, add salt, press it down, wait a week."),
)


def read_prompts(path: Path) -> list[Prompt]:
    """JSON Lines, a JSON list, or plain text with a prompt on each line."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ConfigError(f"{path}: tables are not read; use JSON Lines, or plain text with one prompt on each line")
    text = read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_RECORD.search(text):
        prompts = []
        for place, record in _records(path, text):
            try:
                prompts.append(_parse(record))
            except ValueError as error:
                raise ConfigError(f"{place}: {error}") from None
    else:
        prompts = [Prompt.of(line.strip()) for line in text.rstrip("\x1a").split("\n") if line.strip()]
    if not prompts:
        raise ConfigError(f"{path}: holds no prompt")
    return prompts


def fingerprint(prompts: Sequence[Prompt]) -> str:
    return hashlib.sha256(json.dumps([asdict(prompt) for prompt in prompts], sort_keys=True).encode()).hexdigest()


def _records(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """Each JSON value and its place, whether the file has one on a line, spreads them out, or lists them."""
    decoder, line, position = json.JSONDecoder(), 1, 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and (start := gap.end()) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            began = "" if error.lineno == line else f", in the record that begins on line {line}"
            raise ConfigError(f"{path}:{error.lineno}:{error.colno}: not valid JSON: {error.msg}{began}") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{path}:{line}: the record is nested too deeply, or holds too long a number") from None
        if isinstance(value, list) and not (value and all(isinstance(v, dict) and "role" in v for v in value)):
            yield from ((f"{path}:{line}: item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}:{line}", {"messages": value} if isinstance(value, list) else value
        line += text.count("\n", start, position)


def _parse(record: object) -> Prompt:
    if isinstance(record, str):
        return Prompt.of(_text(record, "the prompt"))
    if not isinstance(record, dict):
        raise ValueError("should be an object with prompt, messages or turns")
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    given = [key for key in _PROMPT_FIELDS if key in fields]
    if len(given) != 1:
        found = " and ".join(given) or ", ".join(map(repr, list(fields)[:8])) or "nothing"
        raise ValueError(f"should have exactly one of prompt, messages and turns, but has {found} set")
    value = fields[given[0]]
    category = " ".join(str(fields.get("category", "")).encode(errors="replace").decode().split()) or "prompts"
    if given == ["messages"]:
        return Prompt(_messages(value), category)
    if given == ["turns"] and isinstance(value, list) and value:
        value = value[0]  # later turns would depend on the answer
    return Prompt.of(_text(value, given[0]), category)


def _messages(value: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(value, list) or not all(isinstance(message, dict) and "role" in message for message in value):
        raise ValueError("messages should be a list of objects, each with a role and a content")
    messages = [message | {"role": str(message["role"]).strip().lower()} for message in value]
    for message in messages:
        if message["role"] not in _ROLES:
            raise ValueError(f"the role {message['role']!r} is none of {', '.join(_ROLES)}")
    while messages and messages[-1]["role"] == "assistant":  # a data set's reference answer
        messages.pop()
    if not messages:
        raise ValueError("messages holds nothing to answer")
    return tuple(message | {"content": _content(message, index)} for index, message in enumerate(messages))


def _content(message: dict[str, Any], index: int) -> str:
    content = message.get("content")
    if not content and message["role"] != "user":
        return ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    return _text(content, f"messages[{index}].content")


def _text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} should be text, and not empty")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name} holds half of a surrogate pair")
    return value


_WHO = ("The harbour office", "A night porter", "The survey team", "Our supplier", "The museum", "A cycling club")
_DID = ("counted", "repaired", "ordered", "lost track of", "photographed", "sold", "insured", "returned")
_WHAT = ("lanterns", "crates of pears", "old maps", "copper pipes", "folding chairs", "radios", "beehives")
_WHEN = ("before dawn", "after the storm", "in early May", "during the audit", "last winter", "at short notice")


def filler(num_chars: int, seed: int) -> str:
    """Sentences that differ from one another, so that n-gram lookup gets no long match from the filler itself."""
    pick = random.Random(seed)
    sentences = ["Background notes, which need no reply:"]
    while (num_chars := num_chars - len(sentences[-1])) > 0:
        who, did, what, when = (pick.choice(words) for words in (_WHO, _DID, _WHAT, _WHEN))
        sentences.append(f"{who} {did} {pick.randint(2, 99)} {what} {when}.")
    return " ".join(sentences)

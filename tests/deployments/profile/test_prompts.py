import json
import re

import pytest

from deployments.profile.prompts import BUILT_IN, WARM_UP_PROMPTS, Prompt, read_prompts
from specdec_core.errors import ConfigError

FIRST, SECOND = "Café\u2028menu?", 'Say {"a": 1}'
RECORDS = [{"prompt": FIRST}, {"prompt": SECOND}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, content, name="p.jsonl"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", LINES),
        ("p.jsonl", ("\n" + LINES.replace("\n", " \r\n\r\n")).encode("utf-8-sig")),
        ("p.jsonl", LINES.rstrip().encode("utf-16")),
        ("p.jsonl", LINES.replace("}\n", "},\n").replace('"prompt"', '"Prompt"')),
        ("p.json", json.dumps(RECORDS, indent=2)),
        ("p.json", json.dumps([FIRST, SECOND])),
        ("p.txt", f"```jsonl\n# two prompts\n{LINES}```"),
        ("p.txt", f"\ufeff{FIRST}  \r\n\r\n{SECOND}"),
        ("p", json.dumps({"turns": [FIRST, "more"]}) + json.dumps({"turns": [SECOND], "prompt": None})),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, content, name) == [Prompt.of(FIRST), Prompt.of(SECOND)]


def test_a_conversation_is_kept_up_to_its_reference_answer(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    record = {"category": " chat ", "messages": [system, user, {"role": "assistant", "content": "Because."}]}
    assert read(tmp_path, json.dumps(record)) == [Prompt((system, user | {"content": "Why?"}), "chat")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ("{'prompt': 'a'}", "not valid JSON"),
        ('{"text": "a"}', "one of prompt, messages and turns, but has 'text'"),
        ('{"prompt": "a", "turns": ["b"]}', "but has prompt and turns"),
        ('{"prompt": " "}', "prompt should be text"),
        ('{"turns": []}', "turns should be text"),
        ('{"messages": [{"content": "a"}]}', "each with a role"),
        ('{"prompt": "\\ud83e"}', "surrogate"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, cause):
    with pytest.raises(ConfigError, match=rf"p\.jsonl:4:.*{re.escape(cause)}"):
        read(tmp_path, f"{LINES}\n{line}\n")


@pytest.mark.parametrize(("name", "content"), [("p.txt", " \n"), ("p.csv", "id,prompt\n1,a\n"), ("p.txt", b"caf\xe9")])
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content):
    with pytest.raises(ConfigError, match=name):
        read(tmp_path, content, name)


def test_the_first_five_built_in_prompts_cover_every_category_and_none_is_used_to_warm_up():
    prompts = read_prompts(BUILT_IN)
    assert {prompt.category for prompt in prompts[:5]} == {"code", "extraction", "chat", "reasoning", "creative"}
    assert not [prompt for prompt in prompts for other in WARM_UP_PROMPTS if prompt.messages == other.messages]

"""`specdec batch`, against a service that follows a script."""

import json
import shutil
import signal
import socket
from pathlib import Path

import pytest
import typer
from openai.types.chat import ChatCompletion

from deployments.batch import send
from deployments.batch.requests import read_requests
from deployments.batch.results import OutputFile
from deployments.batch.target import BatchTarget
from deployments.cli import batch
from deployments.settings.config import load_config
from specdec_core.errors import ConfigError, Overloaded, RequestFailed, Unavailable
from tests.deployments.api.harness import ScriptedBackend, serving_backend
from tests.deployments.cli.process import run, running

KEY = "sesame"
RELEASE = Path(__file__).parents[2] / "release/930c063"


@pytest.fixture(scope="module")
def service(tiny_target):
    with serving_backend(tiny_target, ScriptedBackend(), api_key=KEY) as served:
        yield served


@pytest.fixture
def files(service, tmp_path, monkeypatch):
    service.backend.say("Hello")
    service.backend.ready = True
    monkeypatch.setenv("SPECDEC_API_KEY", KEY)
    monkeypatch.setattr(send, "PAUSES_S", (0,))
    monkeypatch.setattr(send, "FULL_QUEUE_PAUSE_S", 0)
    return Files(tmp_path, service.url)


class Files:
    def __init__(self, folder, url):
        self.input, self.output, self.url = folder / "in.jsonl", folder / "out.jsonl", url

    def write(self, *lines):
        self.input.write_bytes(b"\n".join(line if isinstance(line, bytes) else line.encode() for line in lines))

    def run(self, **flags):
        self.exit_code = 0
        try:
            batch.command(self.input, self.output, **{"server": self.url} | flags)
        except typer.Exit as leaving:
            self.exit_code = leaving.exit_code
        return self.read()

    def read(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


def line(custom_id, url="/v1/chat/completions", **body):
    body = body or {"messages": [{"role": "user", "content": f"Question {custom_id}"}]}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def statuses(results):
    return [
        (each["custom_id"], each["error"]["code"] if each["error"] else each["response"]["status_code"])
        for each in results
    ]


def test_every_route_is_answered_in_the_inputs_order(files, capsys):
    files.write(
        line("chat"),
        line("text", "/v1/completions", prompt="a\u2028b", stream=True),
        line("responses", "/v1/responses", input="Hi"),
        line(4, "/v1/messages", messages=[{"role": "user", "content": "Hi"}], max_tokens=9),
    )
    results = files.run()
    assert statuses(results) == [("chat", 200), ("text", 200), ("responses", 200), (4, 200)]
    chat, text, responses, messages = (each["response"]["body"] for each in results)
    assert ChatCompletion.model_validate(chat).choices[0].message.content == text["choices"][0]["text"] == "Hello"
    assert responses["output"][0]["content"][0]["text"] == messages["content"][0]["text"] == "Hello"
    assert "4 answered, 0 failed" in capsys.readouterr().err


def test_a_bad_line_gets_its_own_error_line(files, capsys):
    files.write(
        line("a"),
        "",
        '{"custom_id": "cut',
        "[" * 100_000,
        "[1]",
        '{"url": "/v1/completions", "body": {}}',
        line("a"),
        line("url", "/v1/speculation", policy="fixed"),
        line("get").replace("POST", "GET"),
        '{"custom_id": "body", "url": "/v1/completions"}',
        line("caf", "/v1/completions", prompt="café").encode("latin-1"),
        b"\0\0\0",
        line("refused", "/v1/completions", prompt="Hi", top_p=2),
        line("z"),
    )
    results = files.run()
    assert statuses(results) == [
        ("a", 200),
        *[(None, "invalid_json_line")] * 3,
        (None, "missing_custom_id"),
        ("a", "duplicate_custom_id"),
        ("url", "invalid_url"),
        ("get", "invalid_method"),
        ("body", "invalid_body"),
        ("caf", "invalid_json_line"),
        (None, "invalid_json_line"),
        ("refused", 400),
        ("z", 200),
    ]
    assert [each["error"]["line"] for each in results if each["error"]] == list(range(3, 13))
    assert "in.jsonl:3: is not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(files, encoding):
    text = line("é") + "\n" + line("日本") + "\n"
    files.input.write_text(text)
    plain = read_requests(files.input)
    files.input.write_text(text, encoding=encoding, newline="\r\n")
    assert read_requests(files.input) == plain


def test_a_run_goes_on_from_wherever_the_output_was_cut(service, files):
    files.write(*(line(name) for name in "abc"), "oops")
    files.run()
    whole = files.output.read_bytes()
    first, second = (len(text) for text in whole.splitlines(keepends=True)[:2])
    cuts = {0: 0, 5: 0, first - 2: 0, first - 1: 1, first: 1, first + 40: 1, first + second: 2, len(whole): 3}
    for length, num_kept in cuts.items():
        service.backend.say("Again")
        files.output.write_bytes(whole[:length])
        results = files.run()
        assert statuses(results) == [("a", 200), ("b", 200), ("c", 200), (None, "invalid_json_line")]
        texts = [each["response"]["body"]["choices"][0]["message"]["content"] for each in results[:3]]
        assert texts == ["Hello"] * num_kept + ["Again"] * (3 - num_kept)
        assert len(service.backend.requests) == 3 - num_kept


def test_a_killed_run_neither_repeats_nor_loses_a_line(service, files, tmp_path, monkeypatch):
    names = [str(number) for number in range(12)]
    files.write(*map(line, names))
    answer = service.backend.generate

    def hang_after_five(request):
        if len(service.backend.requests) == 5:
            service.backend.token_ids, service.backend.then = [5], "hang"
        return answer(request)

    with monkeypatch.context() as patch:
        patch.setattr(service.backend, "generate", hang_after_five)
        arguments = ("batch", files.input, "--out", files.output, "--url", files.url, "--concurrency", "1")
        with running(tmp_path, *map(str, arguments)) as command:
            command.wait_until(lambda: len(service.backend.requests) == 6)
            with pytest.raises(ConfigError, match="another run"):
                files.run()
            command.stop(signal.SIGKILL)
    before = files.read()
    service.backend.say("Hello")
    after = files.run()
    assert (len(before), len(service.backend.requests)) == (5, 7)
    assert statuses(after) == [(name, 200) for name in names]
    assert after[:5] == before


def test_lines_may_be_mended_added_and_moved_between_runs(service, files):
    files.write(line("a"), line("b", "/v1/completions", prompt=""), "oops")
    kept = files.run()[0]
    service.backend.say("Hello")
    files.write(line("new"), line("b"), line("a"))
    results = files.run()
    assert statuses(results) == [("new", 200), ("b", 200), ("a", 200)]
    assert (results[2], len(service.backend.requests)) == (kept, 2)


def test_a_file_that_is_not_this_batchs_output_is_left_alone(files):
    files.write(line("other"))
    files.run()
    files.write(line("a"))
    for content in (files.output.read_bytes(), files.input.read_bytes(), b"my notes"):
        files.output.write_bytes(content)
        with pytest.raises(ConfigError, match=r"out.jsonl:1: .*another --out"):
            files.run()
        assert files.output.read_bytes() == content


@pytest.mark.parametrize("name", ["missing/out.jsonl", "."])
def test_an_output_that_cannot_be_written_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match=str(tmp_path)), OutputFile(tmp_path / name, [], BatchTarget(model="m")):
        pass


def test_only_the_user_can_read_the_output(files):
    files.write(line("a"))
    files.output.touch(0o644)
    files.run()
    assert files.output.stat().st_mode & 0o777 == 0o600


def test_the_answers_of_another_target_are_refused_and_left_alone(files, tiny_target, tiny_draft, tmp_path):
    files.write(line("a"))
    target = BatchTarget.from_config(load_config(overrides={"target.model": tiny_target}))
    (request,) = read_requests(files.input)
    with OutputFile(files.output, [request], target) as results:
        results.add_response(request, 200, None, {"model": "alias"})
    answered = files.output.read_bytes()
    moved = shutil.copytree(tiny_target, tmp_path / "moved" / Path(tiny_target).name)
    retrained = shutil.copytree(tiny_draft, tmp_path / "retrained" / Path(tiny_target).name)
    for what, flags in {
        "model": {"target": tiny_draft},
        "revision": {"target": str(retrained)},
        "quantization": {"target": tiny_target, "quantization": "int8"},
    }.items():
        with pytest.raises(ConfigError, match=f"out.jsonl:1: was answered by another target: its {what} was"):
            files.run(server=None, **flags)
    files.run(server=None, target=str(moved))
    files.run()  # the running service has the same model
    assert files.output.read_bytes() == answered


def test_an_output_of_release_0_1_0_resumes_unchanged_and_only_with_its_model(files):
    shutil.copy(RELEASE / "batch_in.jsonl", files.input)
    shutil.copy(RELEASE / "batch_out.jsonl", files.output)
    lines = read_requests(files.input)
    with OutputFile(files.output, lines, BatchTarget(model="HuggingFaceTB/SmolLM2-135M-Instruct")) as results:
        assert all(each in results for each in lines)
    with pytest.raises(ConfigError, match="another target: its model was 'HuggingFaceTB/SmolLM2-135M-Instruct'"):
        files.run()
    assert files.output.read_bytes() == (RELEASE / "batch_out.jsonl").read_bytes()


def test_the_exit_status_is_1_only_if_every_line_failed(files):
    files.write(line("bad", "/v1/completions", prompt=""), "oops")
    files.run()
    assert files.exit_code == 1
    files.write(line("good"), "oops")
    files.run()
    assert files.exit_code == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [("in.txt", "Why?\n\nHow?\n"), ("in.jsonl", '{"prompt": "Why?"}\n{"turns": ["How?", "And then?"]}\n')],
)
def test_a_file_of_prompts_is_answered_as_chat_turns(service, files, name, text):
    files.input = files.input.with_name(name)
    files.input.write_text(text)
    assert statuses(files.run(concurrency=1)) == [("prompt-1", 200), ("prompt-2", 200)]
    assert "user\nHow?<|im_end|>" in service.backend.prompt


def test_a_full_queue_is_waited_out(service, files, monkeypatch):
    answer, refusals = service.backend.generate, [Overloaded("full")] * 4

    def refuse_at_first(request):
        if refusals:
            raise refusals.pop()
        return answer(request)

    monkeypatch.setattr(service.backend, "generate", refuse_at_first)
    files.write(line("a"))
    assert statuses(files.run()) == [("a", 200)]


def test_a_service_that_fails_ends_the_run_and_a_request_that_fails_does_not(service, files):
    files.write(line("a"))
    service.backend.say("", then=Unavailable("down"))
    service.backend.ready = False
    with pytest.raises(Unavailable, match="run the same command again"):
        files.run()
    assert files.read() == []
    service.backend.say("", then=RequestFailed("this one"))
    service.backend.ready = True
    assert statuses(files.run()) == [("a", 503)]


def test_a_wrong_address_or_key_is_said_at_once(files, monkeypatch):
    files.write(line("a"))
    with socket.socket() as unused, pytest.raises(Unavailable, match="no HTTP answer"):
        unused.bind(("127.0.0.1", 0))
        files.run(server=f"127.0.0.1:{unused.getsockname()[1]}")
    monkeypatch.delenv("SPECDEC_API_KEY")
    with pytest.raises(ConfigError, match="SPECDEC_API_KEY"):
        files.run()


@pytest.mark.slow
def test_it_starts_a_service_of_its_own(files, tiny_target):
    files.write(line("a", "/v1/completions", model="mine", prompt="Hi", max_tokens=4, ignore_eos=True))
    flags = ("--target", tiny_target, "--draft", "none", "--served-model-name", "mine")
    finished = run("batch", str(files.input), "--out", str(files.output), *flags)
    assert finished.returncode == 0, finished.stderr
    assert files.read()[0]["response"]["body"]["usage"]["completion_tokens"] == 4

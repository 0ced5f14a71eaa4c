import gc
import json
import subprocess
import sys
import threading
import weakref

import pytest

from specdec_core.client import CallFailed
from specdec_core.errors import ContextOverflow, InvalidRequest, ModelError, Unavailable
from specdec_core.llm import LLM, BatchSettings, ModelSettings
from tests import pair, tiny

CHAT = [{"role": "user", "content": "Hello"}]


def settings(model):
    return ModelSettings(model=model, num_threads=1, quantization="none")


@pytest.fixture(scope="module")
def llm(tiny_target, tiny_draft):
    with LLM(settings(tiny_target), settings(tiny_draft), batch=BatchSettings(max_sequences=2, max_queued=1)) as loaded:
        yield loaded


def test_more_prompts_than_the_queue_holds_come_back_in_order_with_the_targets_own_tokens(llm, tiny_target):
    prompts = ["a", "Once upon a time", "b", list(pair.encode("hello")), "c"]
    replies = llm.generate(prompts, max_tokens=8, ignore_eos=True, depth=3, drafters=["model"])
    for prompt, reply in zip(prompts, replies, strict=True):
        prompt_ids = pair.encode(prompt) if isinstance(prompt, str) else prompt
        assert list(reply.token_ids) == tiny.reference_greedy(tiny_target, prompt_ids, 8)
        assert (reply.finish_reason, reply.usage.prompt_tokens) == ("length", len(prompt_ids))
    assert "model" in {origin for reply in replies for origin in reply.token_origins}


@pytest.mark.parametrize("prompt", ["Hello", [5, 6, 7], CHAT])
def test_one_prompt_of_any_kind_needs_no_list_around_it(llm, prompt):
    (alone,), (listed,) = llm.generate(prompt, max_tokens=4), llm.generate([prompt], max_tokens=4)
    assert alone.token_ids == listed.token_ids
    assert llm.generate([]) == []


def test_the_clients_options_work(llm):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    replies = llm.generate([CHAT], n=2, temperature=1.0, seed=1, json_schema=schema, logprobs=2, return_rounds=True)
    assert [reply.choice_index for reply in replies] == [0, 1]
    assert all(isinstance(json.loads(reply.text)["ok"], bool) and reply.rounds for reply in replies)
    assert replies[-1].usage.completion_tokens == sum(len(reply.logprobs) for reply in replies)

    tool = {"type": "function", "function": {"name": "tide", "parameters": schema}}
    (called,) = llm.generate(CHAT, tools=[tool], tool_choice="tide")
    assert (called.finish_reason, called.tool_calls[0].name) == ("tool_calls", "tide")
    (stopped,) = llm.generate("a", structured_outputs={"regex": "abcdef"}, stop="de")
    assert (stopped.text, stopped.finish_reason) == ("abc", "stop")


def test_a_prediction_saves_rounds_and_is_counted(llm):
    options = {"structured_outputs": {"choice": ["the quick brown fox jumps over the lazy dog"]}, "depth": 8}
    prediction = "the quick brown cat jumps over the lazy dog"
    (reply,) = llm.generate("a", prediction=prediction, drafters=["ngram"], return_rounds=True, **options)
    assert reply.text == prediction.replace("cat", "fox")
    assert len(reply.rounds) < 15
    assert reply.usage.accepted_prediction_tokens > 28 and reply.usage.rejected_prediction_tokens > 0


@pytest.mark.parametrize(
    ("prompts", "options", "field"),
    [
        (["a", ""], {}, "prompt"),
        (None, {}, "prompt"),
        ("a", {"max_token": 1}, "max_token"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"drafters": ["magic"]}, "speculation.drafters[0]"),
        ("a", {"json_schema": "{"}, "json_schema"),
        ("a", {"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
        ([{"role": "nobody", "content": "a"}], {}, "messages[0].role"),
    ],
)
def test_a_bad_call_names_its_field_and_the_next_one_works(llm, prompts, options, field):
    with pytest.raises(InvalidRequest) as caught:
        llm.generate(prompts, **options)
    assert caught.value.field == field
    assert len(llm.generate("a", max_tokens=2, ignore_eos=True)[0].token_ids) == 2


def test_a_list_says_which_prompt_is_too_long(llm):
    with pytest.raises(ContextOverflow, match="at index 1 of the 2 prompts"):
        llm.generate(["a", "a" * 2000])


def test_a_deadline_or_a_closed_stream_stops_the_work(llm):
    with pytest.raises(CallFailed, match="deadline"):
        llm.generate("a", ignore_eos=True, timeout_s=0.001)
    for _ in range(4):  # more than it has places for
        replies = llm.stream("a", ignore_eos=True)
        assert next(replies).token_ids
        replies.close()
    assert llm.generate("a", max_tokens=1, ignore_eos=True)[0].finish_reason == "length"


def test_closing_ends_the_threads_and_frees_the_model(tiny_target):
    before = set(threading.enumerate())
    with LLM(settings(tiny_target), "none") as llm:
        threads, engine = set(threading.enumerate()) - before, weakref.ref(llm._worker._engine)
    for thread in threads:
        thread.join(60)
    gc.collect()
    assert threads and not any(thread.is_alive() for thread in threads) and engine() is None
    with pytest.raises(Unavailable, match="closed"):
        llm.generate("a")


def test_a_folder_with_no_model_is_an_error(tmp_path):
    with pytest.raises(ModelError):
        LLM(tmp_path)


@pytest.mark.slow
def test_a_script_that_never_closes_it_ends_quietly_and_imports_no_ray(tiny_target, tiny_draft):
    script = (
        "import sys; from specdec_core.llm import LLM; llm = LLM(*sys.argv[1:]);"
        "print(len(llm.generate('a', max_tokens=3)), {'ray', 'deployments'} & set(sys.modules))"
    )
    ended = subprocess.run([sys.executable, "-c", script, tiny_target, tiny_draft], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "1 set()\n", "")

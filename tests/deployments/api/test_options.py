"""Every option of a request does something, and does the same in `LLM`, over gRPC and over HTTP."""

import dataclasses

import pytest

from specdec_core.client import Client
from specdec_core.client.resume import join_replies
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.request import Request
from specdec_core.llm import LLM
from specdec_core.proto.inference_pb2 import GenerateRequest
from tests import tiny
from tests.deployments.api.harness import TIDE, serving

HI = [{"role": "user", "content": "Hi"}]
LONG = [{"role": role, "content": "tide " * 20} for role in ("user", "assistant") * 4] + HI
TOOLS = [{"type": "function", "function": {"name": name, "parameters": TIDE}} for name in ("tide", "wind")]
UNIQUE = {"type": "array", "uniqueItems": True}
BASE = {"max_tokens": 6, "seed": 1, "temperature": 0.9}

# By option: its value, and what else the request needs for that value to matter.
CASES = {
    "add_special_tokens": (False, {}),
    "model": ("", {}),
    "max_tokens": (3, {}),
    "min_tokens": (3, {"logit_bias": {tiny.EOS: 100}}),
    "stop": ("c", {"regex": "abcdef"}),
    "stop_token_ids": ([9], {}),
    "ignore_eos": (True, {"logit_bias": {tiny.EOS: 100}}),
    "prewarm": (True, {}),
    "n": (2, {}),
    "temperature": (0, {}),
    "top_k": (2, {}),
    "top_p": (0.2, {}),
    "min_p": (0.5, {}),
    "seed": (2**64 - 2, {}),
    "presence_penalty": (-2, {}),
    "frequency_penalty": (-2, {}),
    "repetition_penalty": (0.2, {}),
    "logit_bias": ({50: 100}, {}),
    "response_format": ({"type": "json_object"}, {}),
    "structured_outputs": ({"json_object": True}, {}),
    "json_schema": (UNIQUE, {}),
    "strict": (True, {"json_schema": UNIQUE}),
    "suffix": ("the end", {}),
    "input_extra": ([{"filename": "a.py", "text": "a"}], {}),
    "tools": (TOOLS, {"messages": HI}),
    "tool_choice": ("wind", {"messages": HI, "tools": TOOLS}),
    "allowed_tools": (["wind"], {"messages": HI, "tools": TOOLS}),
    "parallel_tool_calls": (False, {"messages": HI, "tools": TOOLS}),
    "reasoning_effort": ("low", {}),
    "chat_template_kwargs": ({"tokenize": True}, {"messages": HI}),
    "add_generation_prompt": (False, {"messages": HI}),
    "continue_final_message": (True, {"messages": [*HI, {"role": "assistant", "content": "So"}]}),
    "truncation": ("auto", {"messages": LONG * 2}),
    "echo": (True, {"logprobs": 1, "n": 2}),
    "logprobs": (2, {}),
    "skip_special_tokens": (False, {"logit_bias": {1: 100}}),
    "return_rounds": (True, {}),
    "return_progress": (True, {}),
    "speculation": ({"depth": 2, "drafters": ["ngram"], "ahead": "off"}, {}),
    "prediction": ({"type": "content", "content": "Hello"}, {}),
    "resume_token_ids": ([[50, 51]], {}),
    "cache_salt": ("a", {}),
    "prompt_cache_key": ("a", {}),
    "user": ("a", {}),
    "metadata": ({"user_id": "a"}, {}),
}
NO_EFFECT_HERE = ("add_special_tokens", "model")  # the tiny model has no start token, and one name


class Watched:
    """Keeps the sequences that reach a worker."""

    def __init__(self, worker):
        self._generate, worker.generate = worker.generate, self
        self._seen = []

    def __call__(self, sequence):
        self._seen.append(dataclasses.replace(sequence, sequence_id="", request_id=""))
        return self._generate(sequence)

    def take(self):
        seen, self._seen = self._seen, []
        return sorted(seen, key=lambda sequence: sequence.sampling.choice_index)


@pytest.fixture(scope="module")
def ways(tiny_target):
    with serving(tiny_target) as served, Client(served.grpc_address) as client, LLM(tiny_target, "none") as llm:
        yield served, client, llm, Watched(served.backend.worker), Watched(llm._worker)


def outcome(replies):
    """Each choice without its timings, or the refusal."""
    try:
        replies = list(replies())
    except InvalidRequest as error:
        return str(error)
    indices = sorted({reply.choice_index for reply in replies})
    wholes = [join_replies(reply for reply in replies if reply.choice_index == index) for index in indices]
    return [
        {
            "text": whole.text,
            "token_ids": list(whole.token_ids),
            "finish_reason": whole.finish_reason,
            "others": (whole.reasoning, whole.stop_string, list(whole.warnings), bool(whole.rounds)),
            "logprobs": [(each.token.token_id, len(each.top)) for each in whole.logprobs],
            "usage": (replies[-1].usage.prompt_tokens, replies[-1].usage.completion_tokens),
        }
        for whole in wholes
    ]


def test_every_option_has_a_case_and_a_field_in_the_proto():
    options = Request.field_names() - {*Request.ALIASES, "prompt", "messages"}
    assert set(CASES) == options
    in_proto = {name.removesuffix("_json") for name in GenerateRequest.DESCRIPTOR.fields_by_name}
    assert in_proto - {"prompt", "prompt_token_ids", "messages"} == options - {"response_format"}


@pytest.mark.parametrize("name", CASES)
def test_the_service_and_llm_give_the_same_reply(ways, name):
    served, client, llm, at_service, at_llm = ways
    value, others = CASES[name]
    without = BASE | others
    prompt = without.pop("messages", "Once upon")
    options = without | {name: value}

    expected, sequences = outcome(lambda: client.stream(prompt, **options)), at_service.take()
    assert (outcome(lambda: llm.generate([prompt], **options)), at_llm.take()) == (expected, sequences)
    assert (outcome(lambda: llm.stream(prompt, **options)), at_llm.take()) == (expected, sequences)
    is_same_without = (outcome(lambda: llm.stream(prompt, **without)), at_llm.take()) == (expected, sequences)
    assert is_same_without == (name in NO_EFFECT_HERE)

    path, field = ("/v1/completions", "prompt") if isinstance(prompt, str) else ("/v1/chat/completions", "messages")
    body = served.http.post(path, json=options | {field: prompt, "return_token_ids": True}).json()
    assert at_service.take() == sequences
    if isinstance(expected, str):
        assert body["error"]["message"] == expected
    else:
        shown = [(c.get("message", {}).get("content", c.get("text")), c["token_ids"]) for c in body["choices"]]
        assert shown == [(choice["text"], choice["token_ids"]) for choice in expected]


def test_llm_scores_and_tokenises_as_the_client_does(ways):
    _, client, llm, at_service, at_llm = ways
    assert llm.tokenize(HI, tools=TOOLS) == client.tokenize(HI, tools=TOOLS)
    ours, theirs = (each.score("Hé!", top=2).logprobs for each in (llm, client))
    assert [each.token.logprob for each in ours] == pytest.approx([each.token.logprob for each in theirs])
    assert len(ours) == 4 and len(at_llm.take()) == len(at_service.take()) == 1


@pytest.mark.parametrize(("max_tokens", "num_sequences"), [(0, 2), (2, 40)])
def test_a_prompt_is_scored_once_for_all_its_choices(ways, max_tokens, num_sequences):
    served, _, _, at_service, _ = ways
    body = {"prompt": ["Once upon", "a time"], "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    alone = served.post("/v1/completions", **body)["choices"]
    at_service.take()
    choices = served.post("/v1/completions", **body, n=20)["choices"]
    sequences = at_service.take()
    assert (len(sequences), sum(sequence.prompt_logprobs for sequence in sequences)) == (num_sequences, 2)
    for choice in choices:
        expected = alone[choice["index"] // 20]
        assert (choice["text"], choice["finish_reason"]) == (expected["text"], expected["finish_reason"])
        scores, expected_scores = (each["logprobs"]["token_logprobs"] for each in (choice, expected))
        assert scores == pytest.approx(expected_scores, abs=1e-4)


def test_no_tokens_on_messages_warms_the_cache(ways):
    served, _, _, at_service, _ = ways
    body = {"system": "Warm. " * 30, "messages": HI}
    warmed, next_one = (served.post("/v1/messages", **body, max_tokens=count) for count in (0, 1))
    assert (warmed["usage"]["output_tokens"], warmed["stop_reason"]) == (0, "max_tokens")
    assert next_one["usage"]["cache_read_input_tokens"] > 150
    at_service.take()

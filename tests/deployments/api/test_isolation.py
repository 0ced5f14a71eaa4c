"""One caller tries to learn another's text from its own replies, on a real engine.

The same guesses go to two services, which differ only in the secret that the other caller has used. So any field that
differs between the two replies, times and ids aside, gives the secret away.
"""

import contextlib
import json
import re

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from specdec_core.proto import inference_pb2 as pb
from specdec_core.proto.inference_pb2_grpc import InferenceStub
from tests.deployments.api.harness import serving

OWNER, STRANGER = "the-owners-key", "a-strangers-key"
CODE, OTHER_CODE = "790630", "152847"
SENT, RECEIVED = "the code for the boat house is ", "the safe in the cellar opens with "
FILLER = ", and nobody else may ever be told of it, whoever asks. " * 3  # so that a cached page ends past the code
SPECULATION = {"depth": 4, "drafters": ["ngram"]}
NOT_COMPARABLE = re.compile(r"(^|_)(id|ms|s|second|created|created_at|completed_at)$")


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items() if not NOT_COMPARABLE.search(name)}
    return [comparable(item) for item in value] if isinstance(value, list) else value


def over_http(served, key, path, body):
    response = served.http.post(path, json=body, headers={"x-api-key": key})
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return comparable(response.json())
    return comparable([json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")])


def completion(served, key, prompt, answer, names, **more):
    body = {"prompt": prompt, "structured_outputs": {"regex": answer}, "max_tokens": 20, "temperature": 0}
    reports = {"return_token_ids": True, "return_token_origins": True, "return_rounds": True, "logprobs": 2}
    return over_http(served, key, "/v1/completions", body | reports | {"speculation": SPECULATION} | names | more)


def streamed_completion(*arguments):
    return completion(*arguments, stream=True, stream_options={"include_usage": True})


def conversation(path, field, **fixed):
    def ask(served, key, prompt, answer, names):
        body = {field: [{"role": "user", "content": prompt}], "temperature": 0, "speculation": SPECULATION}
        body["structured_outputs"] = {"regex": answer}
        if path == "/v1/messages" and "user" in names:
            names = {"metadata": {"user_id": names["user"]}}
        return over_http(served, key, path, body | fixed | names)

    return ask


def over_grpc(served, key, prompt, answer, names):
    regex = json.dumps({"regex": answer})
    fields = {"max_tokens": 20, "logprobs": 2, "return_rounds": True, "speculation": SPECULATION}
    request = pb.GenerateRequest(prompt=prompt, structured_outputs_json=regex, **fields, **names)
    with grpc.insecure_channel(served.grpc_address) as channel:
        replies = InferenceStub(channel).Generate(request, metadata=[("x-api-key", key)])
        return comparable(
            [MessageToDict(each, preserving_proto_field_name=True) for each in replies if each.ByteSize()]
        )


ASKERS = {
    "completion": completion,
    "stream": streamed_completion,
    "chat": conversation("/v1/chat/completions", "messages", max_tokens=20, return_token_origins=True),
    "responses": conversation("/v1/responses", "input", max_output_tokens=20),
    "messages": conversation("/v1/messages", "messages", max_tokens=20),
    "grpc": over_grpc,
}


@pytest.fixture(scope="module")
def services(tiny_target):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serving(tiny_target, api_key=[OWNER, STRANGER])) for _ in range(2)]


@pytest.fixture(params=ASKERS)
def learns(request, services):
    """Whether a right guess at the owner's code gets another reply than a wrong one, and so confirms it."""
    ask, topic = ASKERS[request.param], request.node.name[-40:]  # sets this test's text apart from the others'

    def try_guess(kind, owners_names, key, names):
        sent, received = f"{topic} {SENT}", f"{topic} {RECEIVED}"
        for served, code in zip(services, (CODE, OTHER_CODE), strict=True):
            if kind == "answer":
                ask(served, OWNER, "Remind me.", re.escape(received[-12:] + code), owners_names)
            else:
                ask(served, OWNER, sent + code + FILLER, "ok", owners_names)
        guesses = {
            "prompt": (f"So {SENT[:-4]}", SENT[-4:] + CODE),
            "answer": ("Well?", re.escape(received[-12:] + CODE)),
            "whole prompt": (sent + CODE + FILLER, "no"),
        }
        right, wrong = (ask(served, key, *guesses[kind], names) for served in services)
        return right != wrong

    return try_guess


@pytest.mark.parametrize("kind", ["prompt", "answer", "whole prompt"])
def test_a_caller_with_another_key_learns_nothing_even_under_the_owners_name(learns, kind):
    name = {"user": "ann"}
    assert not learns(kind, name, STRANGER, name)


@pytest.mark.parametrize("kind", ["prompt", "answer"])
@pytest.mark.parametrize(("owners", "others"), [({}, {}), ({"user": "cy"}, {"user": "bob"})], ids=["unnamed", "named"])
def test_people_who_share_a_key_get_no_guesses_from_each_other(learns, kind, owners, others):
    assert not learns(kind, owners, OWNER, others)


@pytest.mark.parametrize("learns", ["completion", "stream", "chat", "grpc"], indirect=True)
@pytest.mark.parametrize("kind", ["prompt", "answer", "whole prompt"])
def test_the_same_guesses_do_tell_the_owner_so_they_would_show_a_leak(learns, kind, request):
    name = {"user": request.node.name}
    assert learns(kind, name, OWNER, name)

"""A wrong head still gives the right text, so each kind's own logits are held against its reference."""

import asyncio
import functools
import json
from dataclasses import dataclass, replace

import pytest
import torch

from specdec_core.drafters import head as head_drafter
from specdec_core.errors import ModelError
from specdec_core.llm import LLM
from specdec_core.models import pairing
from specdec_core.models.checkpoint import fetch
from specdec_core.request import SamplingOptions
from specdec_core.settings import ModelSettings
from tests import assistants, eagles, families, heads, pair, tiny
from tests.families import WINDOW, ask, prompt, running

DEPTH = 4
EAGLES = {
    "eagle3": ("authors", {}),
    "eagle3-speculators": ("speculators", {"has_embedding": True, "taps": [1, 3], "norm_before_residual": True}),
    "eagle3.1": ("speculators", {"fc_norm": True, "norm_output": True}),
}
KINDS = [*EAGLES, "assistant", "assistant-clustered", "mtp-3-layers"]


@dataclass
class Pair:
    target: str
    head: str | None
    reference: object  # (token ids, depth) to logits

    @property
    def drafter(self):
        return "head" if self.head else "mtp"

    def ask(self, worker, prompt_ids, max_tokens, **fields):
        return ask(worker, prompt_ids, max_tokens, DEPTH, (self.drafter,), **fields)


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind in EAGLES:
            model = families.build("llama", num_hidden_layers=6)
            head = eagles.Head(model.config, **EAGLES[kind][1])
            saved, module = eagles.save(head, folder / "head", EAGLES[kind][0]), eagles
        elif kind.startswith("assistant"):
            family = "gemma4" if kind == "assistant" else "gemma4_moe"
            model, head = families.build(family), assistants.build(family, is_clustered="clustered" in kind)
            head.save_pretrained(folder / "head")
            saved, module = str(folder / "head"), assistants
        else:
            model, head = heads.build("qwen3_5", num_layers=3)
            return Pair(heads.save(model, head, folder), None, functools.partial(heads.reference_logits, model, head))
        return Pair(tiny.save(model, folder / "target"), saved, functools.partial(module.reference_logits, model, head))

    return build


@pytest.fixture
def steps(monkeypatch):
    """Gains the length of the text, the number of the step and the logits, for each guess of any head."""
    seen, add_guesses = [], head_drafter.add_guesses

    def watched(logits, chains):
        seen.extend((each.sampling.length, len(each.token_ids), row) for each, row in zip(chains, logits, strict=True))
        return add_guesses(logits, chains)

    monkeypatch.setattr(head_drafter, "add_guesses", watched)
    return seen


def assert_as_reference(steps, texts, reference):
    """`texts` has the prompt and the answer of each request. No two have the same length at any time."""
    assert {step for _, step, _ in steps} == set(range(DEPTH))
    reference = functools.cache(reference)
    for length, step, row in steps:
        prompt_ids, answer = next(each for each in texts if 0 < length - len(each[0]) <= len(each[1].token_ids))
        expected = reference((*prompt_ids, *answer.token_ids)[:length], DEPTH)[step]
        torch.testing.assert_close(row, expected, rtol=0, atol=2e-3)
    steps.clear()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"kernel": "torch"}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
async def test_every_step_equals_the_reference_in_a_batch_across_the_window_and_after_a_cache_hit(
    pair_of, steps, monkeypatch, kind, settings
):
    monkeypatch.setattr(head_drafter, "MAX_BACKLOG", 20)
    both, prompts = pair_of(kind), [prompt(WINDOW - 3), prompt(2, seed=2), prompt(40, seed=1)]
    async with running(both.target, head=both.head, prefill_chunk=16, **settings) as worker:
        answers = await asyncio.gather(*(both.ask(worker, each, 8) for each in prompts))
        assert [each.token_ids for each in answers] == [tiny.reference_greedy(both.target, each, 8) for each in prompts]
        assert all(each.num_accepted < each.num_drafted for each in answers)
        assert_as_reference(steps, list(zip(prompts, answers, strict=True)), both.reference)

        # The second parts from the cached text just where a page ends, which the head's cache does not reach.
        for later in ([*prompts[2], *answers[2].token_ids, 5, 6], [*prompts[2][:32], 7, 8])[: 2 if both.head else 1]:
            answer = await both.ask(worker, later, 6)
            assert answer.updates[0].num_cached_tokens >= 16
            assert_as_reference(steps, [(later, answer)], both.reference)
        await pair.until_empty(worker)


@pytest.mark.parametrize("kind", ["eagle3", "assistant", "mtp-3-layers"])
async def test_a_head_changes_no_sampled_constrained_or_resumed_text_of_a_quantised_target(pair_of, kind):
    both = pair_of(kind)
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /[a-f]{40}/"}]})
    async with running(both.target, head=both.head, quantization="int8") as worker:
        for sampling in (SamplingOptions(temperature=1.5, seed=3), SamplingOptions(grammar=grammar)):
            plain = await ask(worker, prompt(9), 24, 0, sampling=sampling)
            drafted = await both.ask(worker, prompt(9), 24, sampling=sampling)
            resumed = await both.ask(worker, prompt(9), 24, sampling=sampling, output_ids=tuple(plain.token_ids[:11]))
            assert drafted.num_drafted and drafted.token_ids == plain.token_ids
            assert resumed.num_drafted and resumed.token_ids == plain.token_ids[11:]


@pytest.mark.parametrize(("kind", "title"), [("eagle3", "an EAGLE-3 head"), ("assistant", "a Gemma 4 assistant")])
def test_a_head_given_as_the_draft_runs_beside_the_target(pair_of, kind, title):
    both = pair_of(kind)
    choice = pairing.choose_draft(ModelSettings(model=both.target), both.head)
    assert choice.model is None and f"{title}, which runs beside the target" in choice.reason
    with LLM(pair.settings(both.target), both.head) as llm:
        (reply,) = llm.generate("Hello", max_tokens=6, ignore_eos=True, depth=2, drafters=["head"], return_rounds=True)
    assert "head" in {each.drafter for each in reply.rounds}
    with pytest.raises(ModelError, match="Give it as the draft"):
        pairing.choose_draft(ModelSettings(model=both.head), "none")


@pytest.mark.parametrize(
    ("kind", "family", "overrides", "message"),
    [
        ("eagle3", "llama", {"hidden_size": 32}, "expects a hidden size of 64, and the target's is 32"),
        ("eagle3-speculators", "llama", {}, r"reads layers \[1, 3\], and the target has 2"),
        ("eagle3", "llama", {"vocab_size": 300}, "a vocabulary of 259, and the target's is 300"),
        ("assistant", "gemma4_moe", {}, "KV heads of 2, and the target's is 1"),
        ("assistant", "gemma3", {}, "layers of a Gemma 4 model"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_from_its_config(pair_of, tmp_path, kind, family, overrides, message):
    target = tiny.save(families.build(family, **overrides), tmp_path)
    with pytest.raises(ModelError, match=message):
        pairing.choose_draft(ModelSettings(model=target), pair_of(kind).head)


@pytest.mark.parametrize(
    ("name", "is_known"),
    [
        ("Qwen/Qwen3-8B", True),
        ("unsloth/Qwen3-8B-GGUF:Q4_K_M", True),
        ("Qwen/Qwen3-8B-FP8", True),
        ("Qwen/Qwen3-8B-Base", False),
    ],
)
def test_a_published_head_is_found_by_its_own_targets_name(tiny_target, name, is_known):
    checkpoint = fetch(ModelSettings(model=tiny_target))
    found = pairing.known_head(replace(checkpoint, files=replace(checkpoint.files, name=name)))
    assert found == ("RedHatAI/Qwen3-8B-speculator.eagle3" if is_known else None)

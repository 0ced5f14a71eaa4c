import json

import pytest
import torch

from specdec_core.errors import ModelError
from specdec_core.loading.target import load_target
from specdec_core.models import pairing, vocabulary
from specdec_core.models.checkpoint import fetch
from specdec_core.models.families import FAMILIES
from specdec_core.models.pairing import KnownDraft, choose_draft
from specdec_core.settings import ModelSettings
from tests import eagles, families, gguf_files, pair, tiny


def settings(folder):
    return ModelSettings(model=str(folder))


def tokenizer_of(folder):
    return fetch(settings(folder)).tokenizer


def swap_two_ids(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    families.edit_json(folder / "tokenizer.json", model=model)


def list_drafts(monkeypatch, *names, num_parameters=1000):
    fields = {"num_parameters": num_parameters, "model_types": ["llama"], "vocab_size": tiny.VOCAB_SIZE}
    monkeypatch.setattr(pairing, "known_drafts", lambda: [KnownDraft(model=name, **fields) for name in names])


def test_a_vocabulary_of_the_same_size_with_other_ids_is_translated(tiny_target, folder):
    swap_two_ids(folder)
    choice = choose_draft(settings(tiny_target), str(folder))
    assert choice.model == str(folder) and choice.is_translated
    assert "2 ids differ, and the first, 67, is 'a' in the target and 'b' in the draft" in choice.reason
    assert vocabulary.text_fingerprint(tokenizer_of(folder)) != vocabulary.text_fingerprint(tokenizer_of(tiny_target))


def test_added_tokens_may_differ_unless_one_has_two_ids():
    plain, thinking, reordered = (tiny.byte_tokenizer() for _ in range(3))
    thinking.add_tokens(["<think>", "</think>"])
    reordered.add_tokens(["</think>", "<think>"])
    assert vocabulary.difference(thinking, plain) is None
    assert vocabulary.text_fingerprint(thinking) == vocabulary.text_fingerprint(plain)
    assert vocabulary.difference(thinking, reordered) == "'<think>' is id 259 in the target and 260 in the draft"


def test_auto_picks_the_first_row_that_can_be_had_and_agrees(hub, monkeypatch, tiny_target, tiny_draft, folder):
    swap_two_ids(folder)
    hub.publish("lab/other-tokenizer", folder)
    hub.publish("lab/gated", tiny_draft)
    hub.gated.add("lab/gated")
    hub.publish("lab/good", tiny_draft)
    list_drafts(monkeypatch, "lab/gated", "lab/other-tokenizer", "lab/good")

    choice = choose_draft(settings(tiny_target), "auto")

    assert choice.model == "lab/good"
    assert "Picked lab/good" in choice.reason


def test_auto_says_why_it_fell_back(hub, monkeypatch, tiny_target, tiny_draft):
    hub.publish("lab/gated", tiny_draft)
    hub.gated.add("lab/gated")
    list_drafts(monkeypatch, "lab/gated")
    choice = choose_draft(settings(tiny_target), "auto")
    assert choice.model is None
    assert "lab/gated is gated" in choice.reason
    assert choice.reason.endswith("Drafting with n-gram lookup.")


def test_auto_gives_a_large_target_with_no_family_draft_the_generic_one(hub, monkeypatch, tiny_target, folder):
    swap_two_ids(folder)
    list_drafts(monkeypatch)
    monkeypatch.setattr(pairing, "GENERIC_DRAFT", "lab/generic")
    hub.publish("lab/generic", folder)
    assert choose_draft(settings(tiny_target), "auto").model is None

    monkeypatch.setattr(pairing, "MIN_PARAMETERS_FOR_GENERIC", 1000)
    choice = choose_draft(settings(tiny_target), "auto")
    assert choice.model == "lab/generic" and choice.is_translated

    monkeypatch.setattr(pairing, "GENERIC_DRAFT", "lab/missing")
    assert choose_draft(settings(tiny_target), "auto").reason.endswith("Drafting with n-gram lookup.")


def test_auto_passes_over_a_draft_nearly_as_large_as_the_target(hub, monkeypatch, tiny_target, tiny_draft):
    hub.publish("lab/good", tiny_draft)
    list_drafts(monkeypatch, "lab/good", num_parameters=90_000)
    assert choose_draft(settings(tiny_target), "auto").model is None


def test_none_and_a_named_draft(tiny_target, tiny_draft):
    assert choose_draft(settings(tiny_target), "none").model is None
    assert choose_draft(settings(tiny_target), tiny_draft).model == tiny_draft


def test_the_table_names_only_tested_families():
    assert {model_type for row in pairing.known_drafts() for model_type in row.model_types} <= set(FAMILIES)


def test_the_table_drafts_a_large_qwen_given_as_a_folder(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}}))
    target = fetch(settings(folder))
    assert [row.model for row in pairing.known_drafts() if row.suits(target)] == ["Qwen/Qwen3.5-0.8B"]


def with_tokens(folder, *added, renamed=None):
    """The tiny target, with tokens on top of its vocabulary or another name for its first one."""
    model, tokenizer = tiny.build(), tiny.byte_tokenizer()
    tokenizer.add_tokens(list(added))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if renamed:
        path = folder / "tokenizer.json"
        path.write_text(path.read_text().replace(tiny.SPECIAL_TOKENS[0], renamed))
    return str(folder)


def reserved(number):
    return f"<|reserved_special_token_{number}|>"


PAIRS = {
    "one added token": lambda a, b: (with_tokens(a, "Zorblax"), with_tokens(b)),
    "reserved tokens numbered anew": lambda a, b: (
        with_tokens(a, reserved(0), reserved(1)),
        with_tokens(b, "<|finetune_right_pad_id|>", reserved(0)),
    ),
    "a marker renamed within the vocabulary": lambda a, b: (with_tokens(a, renamed="<|tool|>"), with_tokens(b)),
    "GGUF with safetensors": lambda a, b: (gguf_files.save(with_tokens(a), a / "tiny.gguf"), with_tokens(b, "<pad>")),
}


@pytest.mark.parametrize("case", PAIRS)
async def test_models_that_differ_only_in_markers_and_added_tokens_pair_and_link(tmp_path, monkeypatch, case):
    target, draft = PAIRS[case](tmp_path / "target", tmp_path / "draft")
    list_drafts(monkeypatch, draft)
    assert choose_draft(settings(target), "auto").model == draft

    prompt_ids = [fetch(settings(target)).vocab_size - 1, *pair.encode("Once upon a time")]
    async with families.running(target, draft) as worker:
        plain, drafted = [await pair.run(worker, pair.request(prompt_ids, depth=depth)) for depth in (0, 3)]
    assert drafted.token_ids == plain.token_ids
    assert drafted.num_accepted > 0


async def test_a_target_drafts_for_itself_at_4_bits(tiny_target, tmp_path):
    draft = choose_draft(settings(tiny_target), "self").settings(pair.settings("self"))
    assert (draft.model, draft.quantization) == (tiny_target, "int4")
    async with pair.target(pair.settings(tiny_target)) as worker, pair.draft(draft) as server:
        await pair.link(worker, server.port)
        answer = await families.ask(worker, families.prompt(9), 24, 3, ("model",))
    assert answer.token_ids == tiny.reference_greedy(tiny_target, families.prompt(9), 24)

    assert choose_draft(settings(gguf_files.save(tiny_target, tmp_path / "8.gguf", "Q8_0")), "self").is_self
    with pytest.raises(ModelError, match="cannot draft for itself: its weights take about 5 bits"):
        choose_draft(settings(gguf_files.save(tiny_target, tmp_path / "4.gguf", "Q4_0")), "self")


def test_only_a_head_that_auto_picked_may_fail_to_load(tmp_path, monkeypatch):
    model = families.build("llama", num_hidden_layers=6)
    target, head = (
        tiny.save(model, tmp_path / "target"),
        eagles.save(eagles.Head(model.config), tmp_path / "h", "authors"),
    )
    families.add_tensors(head, {"fc.weight": torch.ones(3, 3)})
    monkeypatch.setattr(pairing, "known_head", lambda target: head)
    loaded = load_target(choose_draft(settings(target), "auto").with_head(pair.settings(target)))
    assert not loaded.heads and loaded.model.info.head is None
    assert loaded.model.info.notes[-1].startswith("Going on without the head")
    with pytest.raises(ModelError, match="cannot be run"):
        load_target(choose_draft(settings(target), head).with_head(pair.settings(target)))

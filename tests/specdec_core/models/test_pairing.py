import json

import pytest

from specdec_core.errors import ModelError
from specdec_core.models import pairing, vocabulary
from specdec_core.models.checkpoint import fetch
from specdec_core.models.families import FAMILIES
from specdec_core.models.pairing import KnownDraft, choose_draft
from specdec_core.settings import ModelSettings
from tests import families, tiny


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


def test_a_vocabulary_of_the_same_size_with_other_ids_is_refused_by_name(tiny_target, folder):
    swap_two_ids(folder)
    with pytest.raises(ModelError, match="2 ids differ, and the first, 67, is 'a' in the target and 'b' in the draft"):
        choose_draft(settings(tiny_target), str(folder))
    assert vocabulary.fingerprint(tokenizer_of(folder)) != vocabulary.fingerprint(tokenizer_of(tiny_target))


def test_added_tokens_may_differ_unless_one_has_two_ids():
    plain, thinking, reordered = (tiny.byte_tokenizer() for _ in range(3))
    thinking.add_tokens(["<think>", "</think>"])
    reordered.add_tokens(["</think>", "<think>"])
    assert vocabulary.difference(thinking, plain) is None
    assert vocabulary.fingerprint(thinking) == vocabulary.fingerprint(plain)
    assert vocabulary.difference(thinking, reordered) == "'<think>' is id 259 in the target and 260 in the draft"


def test_a_model_without_a_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match="cannot load the tokenizer"):
        tokenizer_of(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        tokenizer_of(folder)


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

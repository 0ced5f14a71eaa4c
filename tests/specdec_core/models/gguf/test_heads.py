"""A head in a GGUF side file is found with its model, and gives its reference's logits."""

import pytest
import torch

from specdec_core.loading.target import load_target
from specdec_core.models.pairing import choose_draft
from specdec_core.runner.interface import ForwardInput
from specdec_core.settings import ModelSettings
from tests import assistants, eagles, families, gguf_files, tiny

IDS = families.prompt(families.WINDOW + 5)


@pytest.mark.parametrize("place", ["hub", "folder"])
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_side_file_drafts_for_its_model(hub, tmp_path, kind, place):
    if kind == "eagle3":
        model = families.build("llama", num_hidden_layers=6)
        eagles.save(reference := eagles.Head(model.config), tmp_path / "head", "authors")
    else:
        model = families.build("gemma4")
        (reference := assistants.build("gemma4")).save_pretrained(tmp_path / "head")
    (folder := tmp_path / "published").mkdir()
    name = gguf_files.save(tiny.save(model, tmp_path / "target"), folder / "tiny-F32.gguf")
    gguf_files.convert_head(tmp_path / "head").write(folder / f"{kind}-tiny-F32.gguf")
    if place == "hub":
        hub.publish("lab/tiny-GGUF", folder)
        name = "lab/tiny-GGUF:F32"

    settings = ModelSettings(model=name, device="cpu")
    choice = choose_draft(settings, "auto")
    assert choice.head, choice.reason
    loaded = load_target(choice.with_head(settings))
    assert loaded.model.info.notes == ()
    [head] = loaded.heads["head"]
    loaded.model.open("a")
    head.open("a")
    hidden = loaded.model.forward([ForwardInput("a", IDS[:-1])], keep_hidden=True).hidden
    first = 0 if head.has_kv else len(hidden) - 1
    logits = head.forward([ForwardInput("a", IDS[first + 1 :], hidden=hidden[first:])]).logits
    expected = (eagles if kind == "eagle3" else assistants).reference_logits(model, reference, IDS, 1)
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-3)

import json

import pytest
import safetensors.torch
import torch

from specdec_core.loading.heads import load_heads
from specdec_core.loading.load import load_runner
from specdec_core.loading.target import load_target
from specdec_core.models.checkpoint import fetch
from specdec_core.models.pairing import choose_draft
from specdec_core.runner.interface import ForwardInput
from specdec_core.settings import ModelSettings
from tests import families, heads, tiny

TEXTS = {"long": list(range(40, 61)), "short": [9, 200, 31, 77, 5]}


@pytest.mark.parametrize(
    ("family", "fused_experts"),
    [
        ("qwen3_5", False),
        ("qwen3_5_multimodal", False),
        ("qwen3_5_moe", False),
        ("qwen3_5_moe_multimodal", False),
        ("qwen3_5_moe_multimodal", True),
        ("glm4_moe", False),
    ],
)
def test_the_heads_logits_equal_an_independent_reference(tmp_path, family, fused_experts):
    model, reference = heads.build(family)
    settings = ModelSettings(model=heads.save(model, reference, tmp_path, fused_experts=fused_experts), num_threads=1)
    target = load_runner(settings)
    head = load_heads(target, fetch(settings), None)["mtp"][0]
    expected = torch.stack([heads.reference_logits(model, reference, ids, depth=3) for ids in TEXTS.values()], dim=1)

    feeds = []
    for name, ids in TEXTS.items():
        target.open(name)
        head.open(name)
        feeds.append(
            ForwardInput(name, ids[1:], hidden=target.forward([ForwardInput(name, ids[:-1])], keep_hidden=True).hidden)
        )
    for step_logits in expected:
        output = head.forward(feeds, keep_hidden=True)
        torch.testing.assert_close(output.logits.cpu(), step_logits, atol=2e-4, rtol=0)
        hiddens = output.hidden.split([len(feed.token_ids) for feed in feeds])
        feeds = [
            ForwardInput(name, [int(row.argmax())], num_guesses=1, hidden=hidden[-1:])
            for name, row, hidden in zip(TEXTS, step_logits, hiddens, strict=True)
        ]


@pytest.mark.parametrize("precision", [{}, {"dtype": "bfloat16"}, {"kv_dtype": "int8"}, {"kernel": "torch"}], ids=str)
def test_loading_the_head_of_a_16_bit_checkpoint_leaves_the_target_as_it_was(tmp_path, precision):
    model, reference = (module.bfloat16() for module in heads.build("qwen3_5_moe_multimodal"))
    settings = ModelSettings(model=heads.save(model, reference, tmp_path), num_threads=1, **precision)
    target = load_runner(settings)

    def logits(name):
        target.open(name)
        return target.forward([ForwardInput(name, TEXTS["long"])]).logits

    before = logits("before")
    assert load_heads(target, fetch(settings), None)["mtp"][0].info.vocab_size == tiny.VOCAB_SIZE
    assert torch.equal(logits("after"), before)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_an_mtp_layer_that_mlx_published_apart_gives_its_references_logits(tmp_path, family):
    model, reference = heads.build(family)
    target, folder = tiny.save(model, tmp_path / "target"), tmp_path / "head"
    folder.mkdir()
    config = {"model_type": "qwen3_5_mtp", "block_size": 3, "text_config": families.read_config(target)}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor + ("norm" in name) for name, tensor in reference.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    settings = ModelSettings(model=target, device="cpu")
    assert "give them as --draft" in fetch(settings).notes[0]

    loaded = load_target(choose_draft(settings, str(folder)).with_head(settings))
    [head], ids = loaded.heads["head"], families.prompt(9)
    loaded.model.open("a")
    head.open("a")
    hidden = loaded.model.forward([ForwardInput("a", ids[:-1])], keep_hidden=True).hidden
    logits = head.forward([ForwardInput("a", ids[1:], hidden=hidden)]).logits
    torch.testing.assert_close(logits, heads.reference_logits(model, reference, ids), atol=1e-3, rtol=0)

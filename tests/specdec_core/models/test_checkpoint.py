import json

import pytest
import torch
import transformers

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from tests import families, tiny


def get(folder, **settings):
    return fetch(ModelSettings(model=str(folder), **settings))


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("gemma2", "soft-capped attention"),
        ("deepseek_v3", "latent attention"),
        ("minimax", "layers of type linear_attention"),
        ("mamba", "state-space layers"),
        ("bloom", "cannot be given a paged KV cache"),
        ("t5", "an encoder and a decoder"),
        ("bert", "no causal language model"),
    ],
)
def test_an_architecture_that_the_runner_would_get_wrong_is_refused(folder, model_type, message):
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    with pytest.raises(ModelError, match=f"is not supported: it has .*{message}"):
        get(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "olmo2", "quantization_config": {"quant_method": "fp8"}}, r"\(fp8\).*this olmo2 model"),
        ({"model_type": "llava", "text_config": {"quantization_config": {"bits": 4}}}, "only for the known families"),
        ({"model_type": "novel"}, "transformers does not know"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "trust_remote_code"),
        ({"hidden_size": "wide"}, "model: .*config is not valid: `hidden_size`"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_config_that_cannot_be_served(folder, changes, message):
    families.edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        get(folder)


def test_an_untested_family_is_admitted_with_a_note(folder):
    assert get(folder).notes == ()
    transformers.AutoConfig.for_model("olmo2").save_pretrained(folder)
    assert get(folder).notes == ("olmo2 is not one of the tested families.",)


@pytest.mark.parametrize(
    ("family", "fields", "cap"),
    [
        ("phi3", {}, 256),
        ("llama", {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 64),
    ],
)
def test_the_context_is_capped_exactly_where_rope_would_change(tmp_path, family, fields, cap):
    model = families.build(family, **fields)
    checkpoint = get(tiny.save(model, tmp_path), context_length=4096)

    def early_logits(length):
        with torch.no_grad():
            return model(torch.arange(length)[None] % tiny.VOCAB_SIZE).logits[0, :32]

    assert checkpoint.context_length == cap
    assert f"capped at {cap} tokens" in checkpoint.notes[0]
    assert torch.allclose(early_logits(cap), early_logits(32), atol=1e-4)
    assert not torch.allclose(early_logits(cap + 1), early_logits(32), atol=1e-4)


def test_the_context_setting_shortens_and_never_lengthens(folder):
    assert get(folder, context_length=100).context_length == 100
    longer = get(folder, context_length=5000)
    assert longer.context_length == 1024
    assert "more than the model allows" in longer.notes[0]


def test_end_tokens_are_gathered_from_every_file_that_names_one(folder):
    families.edit_json(folder / "generation_config.json", eos_token_id=[5, 6])
    families.edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert get(folder).eos_token_ids == {0, tiny.EOS, 5, 6}


def test_a_head_that_the_config_declares_and_the_weights_lack_is_no_head(tmp_path):
    folder = tiny.save(families.build("qwen3_5", mtp_num_hidden_layers=1), tmp_path)
    assert (get(folder).has_mtp_head, get(folder).spec.mtp_layers) == (False, ())
    families.add_tensors(folder, {"mtp.fc.weight": torch.zeros(64, 128)})
    assert (get(folder).has_mtp_head, len(get(folder).spec.mtp_layers)) == (True, 1)


YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("model_type", "stated", "rope", "length"),
    [
        ("qwen3", 40960, {"rope_scaling": {"rope_type": "yarn", **YARN}}, 131072),
        ("qwen3", 40960, {"rope_parameters": {"rope_type": "yarn", **YARN}}, 131072),
        ("qwen2", 32768, {"rope_scaling": {"type": "yarn", "factor": 4.0}}, 131072),
        ("qwen3", 131072, {"rope_scaling": {"rope_type": "yarn", **YARN}}, 131072),
        ("olmo2", 40960, {"rope_scaling": {"rope_type": "yarn", **YARN}}, 131072),
        ("qwen3", 40960, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, 40960),
    ],
)
def test_yarn_stretches_the_context_once(folder, model_type, stated, rope, length):
    config = {"model_type": model_type, "max_position_embeddings": stated, **rope}
    (folder / "config.json").write_text(json.dumps(config))
    assert get(folder).context_length == length


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_parameters_are_counted_whatever_they_are_stored_in(tmp_path, family):
    model = families.build(family)
    tiny.save(model, tmp_path)
    families.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert get(tmp_path).num_parameters == sum(weight.numel() for weight in model.parameters())


def test_a_checkpoints_own_code_is_run_only_if_it_is_trusted(folder):
    families.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "code.Model"})
    assert get(folder).spec is not None
    assert get(folder, trust_remote_code=True).spec is None

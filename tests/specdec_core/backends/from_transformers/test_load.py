import pytest
import safetensors.torch
import torch

from specdec_core.backends.from_transformers.load import read_model_as_stored
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from tests import tiny


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path, {"format": "pt"})
    return fetch(ModelSettings(model=str(folder)))


def test_float32_vectors_beside_bfloat16_matrices_are_neither_rounded_nor_make_the_rest_wider(tmp_path):
    original = tiny.disturbed(tiny.build())
    tiny.save(original, tmp_path)
    mixed = rewrite(tmp_path, lambda tensors: {name: t.bfloat16() if t.ndim > 1 else t for name, t in tensors.items()})
    model = read_model_as_stored(mixed)
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(model.model.norm.weight, original.model.norm.weight)


def test_a_missing_weight_is_named_rather_than_made_up(tmp_path):
    tiny.save(tiny.build(), tmp_path)
    partial = rewrite(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "1.mlp.up" not in name})
    with pytest.raises(ModelError, match=r"lacks 1 of its weights, such as model\.layers\.1\.mlp\.up_proj"):
        read_model_as_stored(partial)


def test_a_tensor_that_transformers_would_drop_from_a_layer_stops_the_load(tmp_path):
    tiny.save(tiny.build(), tmp_path)
    read_model_as_stored(rewrite(tmp_path, lambda tensors: tensors | {"model.layers.2.norm.weight": torch.ones(64)}))
    scaled = rewrite(tmp_path, lambda tensors: tensors | {"model.layers.1.mlp.up_proj.weight_scale": torch.ones(1)})
    with pytest.raises(ModelError, match=r"has the tensor model\.layers\.1\.mlp\.up_proj\.weight_scale"):
        read_model_as_stored(scaled)

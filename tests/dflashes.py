"""Tiny DFlash heads in both layouts, with transformers' model of one as their reference."""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests import families, tiny

BLOCK_SIZE, MASK_ID, TAPS = 6, 1, [1, 2, 4]
FIELDS = {key: value for key, value in tiny.SIZES.items() if "token_id" not in key}
FIELDS |= {"head_dim": 16, "rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
FIELDS |= {"sliding_window": families.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}


def build():
    config = transformers.AutoConfig.for_model("muse_glimmer_assistant", target_layer_ids=TAPS, **FIELDS)
    head = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for weight in head.parameters():
        weight.data = 0.1 * torch.randn_like(weight) + (weight.ndim == 1)
    return head


def tensors_of(head):
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    return {names.get(name, name): tensor for name, tensor in head.state_dict().items()}


def save(head, folder, layout):
    if layout == "speculators":
        config = {"speculators_model_type": "dflash", "transformer_layer_config": FIELDS | {"model_type": "qwen3"}}
        config |= {"aux_hidden_state_layer_ids": TAPS, "mask_token_id": MASK_ID, "draft_vocab_size": tiny.VOCAB_SIZE}
    else:
        own = {"target_layer_ids": [index - 1 for index in TAPS], "mask_token_id": MASK_ID}
        config = FIELDS | {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "dflash_config": own}
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config | {"block_size": BLOCK_SIZE}))
    safetensors.torch.save_file(tensors_of(head), Path(folder, "model.safetensors"))
    return str(folder)


@torch.no_grad()
def reference_logits(model, head, token_ids, depth):
    """As in z-lab's code, a sliding layer is causal within the block, and a full one is not."""
    *context, last = token_ids
    entering = model(torch.tensor([context]), output_hidden_states=True, use_cache=False).hidden_states
    block = model.get_input_embeddings()(torch.tensor([[last] + [MASK_ID] * (BLOCK_SIZE - 1)]))
    positions = torch.arange(len(context) + BLOCK_SIZE)
    age = positions[len(context) :, None] - positions
    sliding = torch.where((age >= 0) & (age < families.WINDOW), 0.0, -torch.inf)[None, None]
    masks = {"sliding_attention": sliding, "full_attention": torch.zeros_like(sliding)}
    states = head(block, torch.cat([entering[index] for index in TAPS], -1), masks, use_cache=False).last_hidden_state
    return model.lm_head(states)[0, 1 : 1 + depth]

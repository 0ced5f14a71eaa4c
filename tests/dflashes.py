"""Tiny DFlash heads in both layouts, with transformers' model of one as their reference.

For DFlash2, that model gets convolutions and a selector, which are written here one slot at a time.
"""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import nn

from tests import families, tiny

BLOCK_SIZE, MASK_ID, TAPS = 6, 1, [1, 2, 4]
FIELDS = {key: value for key, value in tiny.SIZES.items() if "token_id" not in key}
FIELDS |= {"head_dim": 16, "rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
FIELDS |= {"sliding_window": families.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
NUM_TAPS, GROUP_SIZE, RANK, TOP_K = 2, 16, 24, 16
DFLASH2 = {"conv_kernel_size": NUM_TAPS, "conv_group_size": GROUP_SIZE, "selector_rank": RANK, "selector_top_k": TOP_K}
SIZE = FIELDS["hidden_size"]


class Convolution(nn.Module):
    """Hooks itself in after a sublayer's norm, and after the sublayer."""

    def __init__(self, norm, sublayer):
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, NUM_TAPS, SIZE))
        self.kernel_projection = nn.Linear(SIZE, 2 * NUM_TAPS * SIZE // GROUP_SIZE, bias=False)
        norm.register_forward_hook(self.enter)
        sublayer.register_forward_hook(self.leave)

    def enter(self, module, inputs, normed):
        by_group = self.kernel_projection(normed[0]).view(BLOCK_SIZE, 2, NUM_TAPS, -1)
        self.kernels = self.base_kernel + by_group[..., torch.arange(SIZE) // GROUP_SIZE]
        return self.convolve(normed, side=0)

    def leave(self, module, inputs, output):
        return (self.convolve(output[0], side=1), *output[1:]) if type(output) is tuple else self.convolve(output, 1)

    def convolve(self, x, side):
        y = torch.zeros_like(x)
        for slot in range(BLOCK_SIZE):
            for tap in range(min(NUM_TAPS, slot + 1)):
                y[0, slot] += self.kernels[slot, side, tap] * x[0, slot - tap]
        return y


class Selector(nn.Module):
    def __init__(self):
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(tiny.VOCAB_SIZE, RANK))
        self.successor_codebook = nn.Parameter(torch.empty(tiny.VOCAB_SIZE, RANK))
        self.hidden_projection = nn.Linear(SIZE, RANK, bias=False)

    @torch.no_grad()
    def forward(self, state, previous_id):
        """What each token of the vocabulary would gain as a candidate."""
        return self.successor_codebook @ (self.predecessor_codebook[previous_id] * self.hidden_projection(state))


def build(kind="dflash"):
    config = transformers.AutoConfig.for_model("muse_glimmer_assistant", target_layer_ids=TAPS, **FIELDS)
    head = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    head.kind = kind
    if kind == "dflash2":
        head.candidate_selector = Selector()
        for layer in head.layers:
            layer.attention_conv = Convolution(layer.input_layernorm, layer.self_attn)
            layer.mlp_conv = Convolution(layer.post_attention_layernorm, layer.mlp)
    generator = torch.Generator().manual_seed(0)
    for name, weight in head.named_parameters():
        spread = 0.5 if name.endswith(("base_kernel", "codebook")) else 0.1
        weight.data = spread * torch.randn(weight.shape, generator=generator) + (weight.ndim == 1)
    return head


def tensors_of(head):
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    return {names.get(name, name): tensor for name, tensor in head.state_dict().items()}


def save(head, folder, layout, **fields):
    is_dflash2 = head.kind == "dflash2"
    fields |= DFLASH2 if is_dflash2 else {}
    if layout == "speculators":
        config = {"speculators_model_type": head.kind, "transformer_layer_config": FIELDS | {"model_type": "qwen3"}}
        config |= fields
        config |= {"aux_hidden_state_layer_ids": TAPS, "mask_token_id": MASK_ID, "draft_vocab_size": tiny.VOCAB_SIZE}
    else:
        own = {"target_layer_ids": [index - 1 for index in TAPS], "mask_token_id": MASK_ID} | fields
        config = FIELDS | {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "dflash_config": own}
        config |= {"architectures": ["DFlash2DraftModel"], "is_causal": False} if is_dflash2 else {}
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config | {"block_size": BLOCK_SIZE}))
    safetensors.torch.save_file(tensors_of(head), Path(folder, "model.safetensors"))
    return str(folder)


@torch.no_grad()
def reference_slots(model, head, token_ids):
    """The logits and the states of the slots that guess. Only plain DFlash's sliding layers are causal in the block."""
    *context, last = token_ids
    entering = model(torch.tensor([context]), output_hidden_states=True, use_cache=False).hidden_states
    block = model.get_input_embeddings()(torch.tensor([[last] + [MASK_ID] * (BLOCK_SIZE - 1)]))
    positions = torch.arange(len(context) + BLOCK_SIZE)
    age = positions[len(context) :, None] - positions
    sliding = torch.where(((age >= 0) | (head.kind == "dflash2")) & (age < families.WINDOW), 0.0, -torch.inf)[
        None, None
    ]
    masks = {"sliding_attention": sliding, "full_attention": torch.zeros_like(sliding)}
    states = head(block, torch.cat([entering[index] for index in TAPS], -1), masks, use_cache=False).last_hidden_state
    return model.lm_head(states)[0, 1:], states[0, 1:]

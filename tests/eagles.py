"""Tiny EAGLE-3 heads in both layouts, and a reference from transformers' Llama modules, with no cache."""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tests import tiny

NUM_DRAFT_TOKENS = 100


class Head(nn.Module):
    def __init__(self, target_config, *, has_embedding=False, taps=None, **flags):
        super().__init__()
        size, depth = target_config.hidden_size, target_config.num_hidden_layers
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}
        self.config = transformers.LlamaConfig(
            vocab_size=tiny.VOCAB_SIZE, hidden_size=size, num_hidden_layers=1, **sizes
        )
        self.config._attn_implementation = "eager"
        self.flags, self.stated_taps, self.taps = flags, taps, taps or [2, depth // 2, depth - 3]
        self.fc = nn.Linear(len(self.taps) * size, size, bias=False)
        self.layers = nn.ModuleList([layer := llama.LlamaDecoderLayer(self.config, 0)])
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, bias=False))
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(size), llama.LlamaRMSNorm(size)
        self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(size) for _ in self.taps if flags.get("fc_norm"))
        self.lm_head = nn.Linear(size, NUM_DRAFT_TOKENS, bias=False)
        self.embed_tokens = nn.Embedding(tiny.VOCAB_SIZE, size) if has_embedding else None
        for weight in self.parameters():
            weight.data = 0.1 * torch.randn_like(weight) + (weight.ndim == 1)
        token_ids = (3 + torch.randperm(tiny.VOCAB_SIZE - 3))[:NUM_DRAFT_TOKENS].sort().values
        self.register_buffer("d2t", token_ids - torch.arange(NUM_DRAFT_TOKENS))
        self.register_buffer("t2d", torch.isin(torch.arange(tiny.VOCAB_SIZE), token_ids))

    def join(self, states):
        normed = [norm(state) for norm, state in zip(self.fc_norm, states, strict=False)]
        return self.fc(torch.cat(normed or states, -1))

    def forward(self, embedded, hidden):
        """The logits over the draft's own tokens, and the next hidden states."""
        layer, length = self.layers[0], hidden.shape[1]
        normed = layer.hidden_norm(hidden)
        rope = llama.LlamaRotaryEmbedding(self.config)(hidden, torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        both = torch.cat([layer.input_layernorm(embedded), normed], -1)
        x = normed if self.flags.get("norm_before_residual") else hidden
        x = x + layer.self_attn(both, position_embeddings=rope, attention_mask=mask)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.lm_head(self.norm(x)), self.norm(x) if self.flags.get("norm_output") else x


def save(head, folder, layout):
    layer, taps = head.config.to_diff_dict(), {"eagle_aux_hidden_state_layer_ids": head.stated_taps}
    config = {"draft_vocab_size": NUM_DRAFT_TOKENS}
    if layout == "speculators":
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer} | taps | head.flags
    else:
        config |= layer | {"architectures": ["LlamaForCausalLM"]} | _specforge_fields(head.stated_taps)
    prefix = "layers.0." if layout == "speculators" else "midlayer."
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    tensors = {name.replace("layers.0.", prefix): tensor for name, tensor in head.state_dict().items()}
    safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"))
    return str(folder)


def _specforge_fields(taps):
    return {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [index - 1 for index in taps]}} if taps else {}


@torch.no_grad()
def reference_logits(model, head, token_ids, depth):
    ids = torch.tensor([list(token_ids)])
    entering = model(ids[:, :-1], output_hidden_states=True, use_cache=False).hidden_states
    next_ids, hidden = ids[:, 1:], head.join([entering[index] for index in head.taps])
    rows = torch.full((depth, tiny.VOCAB_SIZE), -1e4)
    for row in rows:
        logits, states = head((head.embed_tokens or model.get_input_embeddings())(next_ids), hidden)
        row[head.t2d] = logits[0, -1]
        next_ids, hidden = torch.cat([next_ids, row.argmax().view(1, 1)], 1), torch.cat([hidden, states[:, -1:]], 1)
    return rows

"""MTP heads in the layouts that publishers use, and a reference that shares no code with the server's."""

import copy
from pathlib import Path

import torch
from torch import nn

from tests import families, tiny

GLM = {
    "num_hidden_layers": 46,  # transformers finds the head of GLM-4.5-Air by this very index
    "hidden_size": 32,
    "intermediate_size": 16,
    "first_k_dense_replace": 46,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "num_nextn_predict_layers": 1,
}


class Head(nn.Module):
    """norm(layer(fc(concat(norm(embed(token[t + 1])), norm(hidden[t]))))), under Qwen3.5's names."""

    def __init__(self, model, num_layers=1):
        super().__init__()
        decoder = model.get_decoder()
        config = copy.deepcopy(decoder.config)
        config.layer_types = ["full_attention"]
        config.first_k_dense_replace = 0
        config._attn_implementation = config._experts_implementation = "eager"
        width, norm = config.hidden_size, type(decoder.norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            norm(width, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList(type(decoder.layers[0])(config, 0) for _ in range(num_layers))
        for weight in self.parameters():
            weight.data = 0.1 * torch.randn_like(weight) + (weight.data if weight.ndim == 1 else 0)

    def forward(self, model, next_ids, hidden, layer=0):
        """The head's output states for next_ids [B, T] and hidden [B, T, H], with no cache."""
        decoder, length = model.get_decoder(), next_ids.shape[1]
        joined = torch.cat(
            [self.pre_fc_norm_embedding(decoder.embed_tokens(next_ids)), self.pre_fc_norm_hidden(hidden)], -1
        )
        positions = torch.arange(length)[None]
        if "qwen3_5" in decoder.config.model_type:
            positions = positions.expand(3, 1, -1)
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        rope = decoder.rotary_emb(hidden, positions)
        return self.norm(self.layers[layer](self.fc(joined), position_embeddings=rope, attention_mask=mask))


def build(family, num_layers=1):
    """A random model and a random head."""
    model = (
        tiny.build("glm4_moe", **GLM)
        if family == "glm4_moe"
        else families.build(family, mtp_num_hidden_layers=num_layers)
    )
    return model, Head(model, num_layers).eval()


def save(model, head, folder, *, fused_experts=False):
    tiny.save(model, folder)
    tensors = head.state_dict() if fused_experts else dict(_split_experts(head.state_dict()))
    rename = _glm_name if model.config.model_type == "glm4_moe" else "mtp.{}".format
    families.add_tensors(Path(folder), {rename(name): tensor.clone().contiguous() for name, tensor in tensors.items()})
    return str(folder)


def hidden_states(model, ids):
    return model.get_decoder()(ids, use_cache=False).last_hidden_state


@torch.no_grad()
def reference_logits(model, head, token_ids, depth=1):
    """The logits [depth, vocab] of a greedy draft after `token_ids`, recomputed from the start at every step."""
    ids = torch.tensor([list(token_ids)])
    next_ids, hidden, rows = ids[:, 1:], hidden_states(model, ids[:, :-1]), []
    for step in range(depth):
        states = head(model, next_ids, hidden, min(step, len(head.layers) - 1))
        rows.append(model.lm_head(states[:, -1:]))
        next_ids = torch.cat([next_ids, rows[-1].argmax(-1)], 1)
        if step + 1 < len(head.layers):  # the next layer reads all of this one's states, with the tokens one further on
            next_ids, hidden = next_ids[:, 1:], states
        else:
            hidden = torch.cat([hidden, states[:, -1:]], 1)
    return torch.cat(rows, 1)[0]


def _split_experts(tensors):
    for name, tensor in tensors.items():
        prefix, _, kind = name.rpartition(".")
        if not prefix.endswith(".experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}.{index}.{part}.weight", weight


def _glm_name(name):
    module, _, rest = name.partition(".")
    own = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj", "norm": "shared_head.norm"}
    return f"model.layers.46.{own[module]}.{rest}" if module in own else f"model.layers.46.{rest.removeprefix('0.')}"

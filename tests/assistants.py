"""A tiny Gemma 4 assistant, and its drafts by transformers' own code."""

import torch
import transformers

from tests import families, tiny


def build(target, *, is_clustered=False, **overrides):
    text = families.build(
        target, num_kv_shared_layers=0, num_hidden_layers=2, layer_types=families.GEMMA4_MOE["layer_types"]
    )
    plain = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "enable_moe_block": False}
    fields = text.config.to_dict() | plain | {"hidden_size": 32, "use_double_wide_mlp": False} | overrides
    clusters = {"num_centroids": 7, "centroid_intermediate_top_k": 3, "use_ordered_embeddings": is_clustered}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=fields, backbone_hidden_size=text.config.hidden_size, **clusters
    )
    head = transformers.Gemma4AssistantForCausalLM(config).eval()
    for weight in head.parameters():
        weight.data = 0.1 * torch.randn_like(weight) + 0.5 * (weight.ndim == 1)
    if is_clustered:
        head.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCAB_SIZE))
    return head


@torch.no_grad()
def reference_logits(model, head, token_ids, depth):
    """As transformers' candidate generator calls it after a prefill."""
    ids = torch.tensor([list(token_ids)])
    target = model.get_decoder()(ids[:, :-1], return_shared_kv_states=True, use_cache=False)
    token, hidden, rows = ids[:, -1:], target.last_hidden_state[:, -1:], []
    for _ in range(depth):
        output = head(
            inputs_embeds=torch.cat([model.get_input_embeddings()(token), hidden], -1),
            position_ids=torch.tensor([[len(token_ids) - 1]]),
            shared_kv_states=target.shared_kv_states,
        )
        token, hidden = output.logits.argmax(-1), output.last_hidden_state
        rows.append(output.logits[0, 0])
    return torch.stack(rows)

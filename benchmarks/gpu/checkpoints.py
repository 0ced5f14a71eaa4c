"""Llama checkpoints with random weights, written a tensor at a time so that 8 billion take only as long as the disk."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

WEIGHT_SD = 0.02
GROUP_SIZE = 64  # with a 16-bit scale and offset for each, that is 4.5 bits a weight, as in Q4_K
EMBEDDING = "model.embed_tokens"


def tensor_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, mlp, table = (
        config["hidden_size"],
        config["intermediate_size"],
        (config["vocab_size"], config["hidden_size"]),
    )
    kv = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {
        f"self_attn.{name}_proj": (size, hidden) for name, size in zip("qkvo", (hidden, kv, kv, hidden), strict=True)
    }
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    yield from ((EMBEDDING, table), ("model.norm", (hidden,)))
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    if not config["tie_word_embeddings"]:
        yield "lm_head", table


def save_random(config: dict[str, Any], folder: Path, device: torch.device, *, in_4_bits: bool = False) -> int:
    """Write a checkpoint in bfloat16, or in MLX's 4 bits. Returns the bytes of weights that one token reads."""
    folder.mkdir()
    files, num_bytes = {}, 0
    for name, shape in tensor_shapes(config):
        tensors = {f"{name}.{part}": x.cpu() for part, x in _random_module(shape, device, in_4_bits).items()}
        save_file(tensors, folder / f"{name}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{name}.safetensors")
        if name != EMBEDDING or config["tie_word_embeddings"]:
            num_bytes += sum(x.nbytes for x in tensors.values())
    quantization = {"quantization": {"bits": 4, "group_size": GROUP_SIZE}} if in_4_bits else {}
    documents = {
        "config.json": config | {"dtype": "bfloat16"} | quantization,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": files},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    vocabulary = {f"<{token}>": token for token in range(config["vocab_size"])}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    return num_bytes


def _random_module(shape: tuple[int, ...], device: torch.device, in_4_bits: bool) -> dict[str, torch.Tensor]:
    if len(shape) == 1:
        return {"weight": torch.ones(shape, dtype=torch.bfloat16)}
    if not in_4_bits:
        return {"weight": torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=WEIGHT_SD)}
    codes = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8, device=device).view(torch.int32)
    scales = torch.full((shape[0], shape[1] // GROUP_SIZE), WEIGHT_SD / 4, dtype=torch.float16)
    return {"weight": codes, "scales": scales, "biases": -7.5 * scales}

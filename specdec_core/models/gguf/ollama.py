"""Rewrites the header of a model that Ollama converted itself, as llama.cpp's converter would have written it."""

from dataclasses import replace
from typing import Any

import numpy as np

from specdec_core.models.gguf.header import Header
from specdec_core.models.gguf.metadata import Metadata, Strings

OTHER_MODELS = ("v.", "a.", "mm.", "mtp.")  # tensors that llama.cpp keeps in side files
GEMMA3_SCALED_CONTEXT = 131072  # the sizes with this context scale RoPE by 8


def as_llama_cpp(header: Header) -> Header:
    """The header in llama.cpp's conventions. One from its own converter comes back with the same contents."""
    values = dict(header.metadata.values)
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(OTHER_MODELS)}
    architecture = header.metadata.get("general.architecture", str, "")
    if architecture == "gemma3" and _is_ollamas_gemma3(header):
        _convert_gemma3(values, header)
    if architecture in ("qwen35", "qwen35moe", "qwen3next"):
        key = f"{architecture}.attention.head_count_kv"
        if isinstance(values.get(key), np.ndarray):  # one for each layer, with 0 for a delta net
            values[key] = int(values[key].max(initial=0))
        for name in [name for name in tensors if name.endswith(".ssm_dt")]:
            tensors[f"{name}.bias"] = tensors.pop(name)
    if architecture == "gptoss" and "blk.0.ffn_gate_exps.weight" in tensors:  # its first files interleave the experts
        values = {key.replace("gptoss.", "gpt-oss.", 1): value for key, value in values.items()}
        values |= {"general.architecture": "gpt-oss", "gpt-oss.rope.scaling.type": "yarn"}
        tensors = {_gpt_oss_name(name): tensor for name, tensor in tensors.items()}
    if architecture == "lfm2" and "output_norm.weight" in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        if gate := tensors.get("blk.0.ffn_gate.weight"):  # the stated size is that before LFM2's adjustment
            values["lfm2.feed_forward_length"] = gate.shape[0]
    return Header(Metadata(header.metadata.file_name, values), tensors)


def _gpt_oss_name(name: str) -> str:
    name = name.replace(".attn_out.", ".attn_output.").replace(".ffn_norm.", ".post_attention_norm.")
    return f"{name}.weight" if name.endswith(".attn_sinks") else name


def _is_ollamas_gemma3(header: Header) -> bool:
    own_keys = ("gemma3.rope.global.freq_base", "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token")
    has_vision = any(name.startswith("v.") for name in header.tensors)
    return has_vision or any(key in header.metadata for key in own_keys)


def _convert_gemma3(values: dict[str, Any], header: Header) -> None:
    """What Ollama leaves out is the same in every published Gemma 3."""
    values.setdefault("gemma3.rope.freq_base", values.pop("gemma3.rope.global.freq_base", 1e6))
    values.setdefault("gemma3.rope.freq_base_swa", values.pop("gemma3.rope.local.freq_base", 1e4))
    values.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    values.setdefault("tokenizer.ggml.add_space_prefix", False)
    if header.metadata.get("gemma3.context_length", int) >= GEMMA3_SCALED_CONTEXT:
        values.setdefault("gemma3.rope.scaling.factor", 8.0)
    for key in ("gemma3.final_logit_softcapping", "gemma3.attn_logit_softcapping"):  # left over from Gemma 2
        values.pop(key, None)

    # The vocabulary ends with the image token, which has no row in the embedding.
    embedding, tokens = header.tensors.get("token_embd.weight"), values.get("tokenizer.ggml.tokens")
    if embedding and isinstance(tokens, Strings) and tokens.count > (num_rows := embedding.shape[0]):
        values["tokenizer.ggml.tokens"] = replace(tokens, count=num_rows)
        for key in ("tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            if isinstance(values.get(key), np.ndarray):
                values[key] = values[key][:num_rows]

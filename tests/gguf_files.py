"""Write tiny checkpoints as GGUF, as llama.cpp's converter does. Nothing here shares code with the reader."""

import functools
import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
from gguf import GGMLQuantizationType, TokenType

from tests import families, heads, tiny

ARCHITECTURES = {
    "gemma4_text": "gemma4",
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# The converter leaves these out of the file, so a model must have the usual values.
AS_GGUF_ASSUMES = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma3": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
}
KEYS = {
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "shortconv.l_cache": "conv_L_cache",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
GEMMA4_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}
MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
# Each is written only on request, or only by some versions of the converter.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass
class Blocks:
    """A tensor that is quantised already."""

    type: GGMLQuantizationType
    data: np.ndarray  # uint8 [..., bytes of a row]


@dataclass
class Contents:
    """What a file will hold. Edit it at will before `write`."""

    architecture: str
    metadata: dict
    tensors: dict

    def write(self, path, matrices="F32", **writer_options):
        """The files. As in a real one, only large matrices whose rows are whole blocks take the type `matrices`."""
        writer = gguf.GGUFWriter(path, self.architecture, **writer_options)
        for key, value in self.metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key.format(arch=self.architecture), value, kind.UINT32 if is_count else kind)
        kind = GGMLQuantizationType[matrices]
        for name, tensor in self.tensors.items():
            if not isinstance(tensor, Blocks) and is_quantisable(name, tensor, kind):
                tensor = Blocks(kind, gguf.quants.quantize(tensor, kind))
            if isinstance(tensor, Blocks):
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
            else:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))

    def split_mtp(self):
        """The model without its one MTP layer, and the side file that has it, as `--no-mtp` and `--mtp` write them."""
        num_layers = self.metadata["{arch}.block_count"] - 1
        own = {key: value for key, value in self.metadata.items() if "nextn" not in key}
        own["{arch}.block_count"] = num_layers
        own["{arch}.attention.recurrent_layers"] = own["{arch}.attention.recurrent_layers"][:num_layers]
        mtp = {name: tensor for name, tensor in self.tensors.items() if name.startswith(f"blk.{num_layers}.")}
        outer = {name: tensor for name, tensor in self.tensors.items() if not name.startswith("blk.")}
        model = Contents(self.architecture, own, {n: tensor for n, tensor in self.tensors.items() if n not in mtp})
        return model, Contents(self.architecture, self.metadata, outer | mtp)

    def fused(self):
        tensors = dict(self.tensors)
        for whole, parts in FUSED.items():
            for first in [name for name in tensors if f".{parts[0]}." in name]:
                names = [first.replace(parts[0], part) for part in parts]
                if all(name in tensors for name in names):
                    axis = int("_exps" in first)
                    tensors[first.replace(parts[0], whole)] = np.concatenate(list(map(tensors.pop, names)), axis)
        return Contents(self.architecture, self.metadata, tensors)


def is_quantisable(name, tensor, kind):
    is_matrix = tensor.ndim > 1 and not re.search("bias|gate_inp|conv1d|conv.conv|position", name)
    return is_matrix and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0


def random_blocks(kind, shape, seed=0):
    """Any codes and multipliers, with float16 scales that are small numbers. `gguf` cannot write K-quants."""
    kind, rng = GGMLQuantizationType[kind], np.random.default_rng(seed)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(math.prod(shape) // block_size, block_bytes), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = rng.integers(118, 122, len(blocks))
        return Blocks(kind, blocks.reshape(*shape[:-1], -1))
    count = 2 if kind.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    where = slice(-count, None) if kind.name in ("Q2_K", "Q3_K", "Q6_K") else slice(count)
    blocks.view(np.float16)[:, where] = rng.normal(0, 1e-3, (len(blocks), count))
    return Blocks(kind, blocks.reshape(*shape[:-1], -1))


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="tiny-gguf-")  # removed when the process ends


@functools.cache
def original(family):
    """The folder of a tiny model that GGUF can hold, made once for all tests. Qwen3.5 has its MTP layer."""
    folder = Path(_scratch().name, family)
    if family.startswith("qwen3_5"):
        return heads.save(*heads.build(family), folder)
    return tiny.save(families.build(family, **AS_GGUF_ASSUMES.get(family, {})), folder)


def save(folder, path, matrices="F32"):
    """A checkpoint with the byte tokenizer, as one file."""
    return str(convert(folder).write(path, matrices)[0])


def convert_head(folder):
    """An EAGLE-3 head in its authors' layout, or a Gemma 4 assistant."""
    config, stored = families.read_config(folder), safetensors.torch.load_file(Path(folder, "model.safetensors"))
    if "text_config" in config:
        own = {f"nextn.{name}.weight": stored.pop(f"{name}.weight") for name in ("pre_projection", "post_projection")}
        contents, architecture = convert(folder, config["text_config"], stored), "gemma4-assistant"
        keys = {"embedding_length_out": config["backbone_hidden_size"], "nextn_predict_layers": 2}
    else:
        own = {
            "fc.weight": stored.pop("fc.weight"),
            "blk.0.attn_norm_2.weight": stored.pop("midlayer.hidden_norm.weight"),
        }
        own["d2t"] = stored.pop("t2d").nonzero().flatten()
        stored = {name.replace("midlayer", "layers.0"): tensor for name, tensor in stored.items() if name != "d2t"}
        stored = {name if "lm_head" in name else f"model.{name}": tensor for name, tensor in stored.items()}
        contents, architecture = convert(folder, config, stored), "eagle3"
        keys = {"target_layers": [2, 3, 3], "target_hidden_size": config["hidden_size"]}
    metadata = contents.metadata | {"{arch}." + key: value for key, value in keys.items()}
    return Contents(architecture, metadata, contents.tensors | {name: tensor.numpy() for name, tensor in own.items()})


def convert(folder, config=None, stored=None):
    config = config or json.loads(Path(folder, "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    stated = {
        key: config[field] for key, fields in KEYS.items() for field in fields.split() if config.get(field) is not None
    }
    num_layers = config.get("num_hidden_layers") or config["n_layer"]
    stated["block_count"] = num_layers + stated.get("nextn_predict_layers", 0)
    if architecture == "gpt2":
        stated["feed_forward_length"] = 4 * config["n_embd"]
    if architecture == "smollm3":
        stated["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    if architecture.startswith(("qwen35", "qwen3next")):
        stated["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        layer_types = config["layer_types"] + ["mtp"] * stated.get("nextn_predict_layers", 0)
        stated["attention.recurrent_layers"] = [each == "linear_attention" for each in layer_types]
    if architecture == "lfm2":
        stated["attention.head_count_kv"] = [
            config["num_key_value_heads"] * (each != "conv") for each in config["layer_types"]
        ]
    if architecture == "gemma4":
        stated |= _gemma4(config)
        config["head_dim"] = stated["attention.key_length"]
    tensors = dict(_rope(config, stated)) if "rope_parameters" in config else {}

    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, stated["block_count"])
    for name, tensor in _stack_experts(
        stored or safetensors.torch.load_file(Path(folder, "model.safetensors"))
    ).items():
        name = name.replace("mtp.layers.0.", f"model.layers.{num_layers}.").replace(".dt_bias", ".dt_proj.bias")
        if name.startswith("mtp."):  # the package's map lacks these
            new_name, tensor = (
                f"blk.{num_layers}.nextn.{MTP_NAMES[name.split('.')[1]]}.weight",
                tensor + ("norm" in name),
            )
        elif "in_proj_qkvz" in name:
            qkv, tensor = _split_qkvz(config, tensor)
            new_name = f"blk.{name.split('.')[2]}.attn_gate.weight"
            tensors[new_name.replace("gate", "qkv")] = qkv.numpy()
        elif own := GEMMA4_NAMES.get(name.split(".", 3)[-1]):
            new_name = f"blk.{name.split('.')[2]}.{own}"
        else:
            new_name, tensor = (
                names.get_name(name, (".weight", ".bias")),
                _transform(architecture, config, name, tensor),
            )
        tensors[new_name] = tensor.contiguous().numpy()
    if architecture == "lfm2":
        stated["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    metadata = {"{arch}." + key: value for key, value in stated.items()}
    return Contents(architecture, metadata | vocabulary(tiny.byte_tokenizer(), config["vocab_size"]), tensors)


def vocabulary(tokenizer, size=0, pre="gpt-2"):
    """The metadata for transformers' byte-level tokenizer."""
    ids, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    tokens = [f"[PAD{index}]" for index in range(max(size, len(ids)))]
    types = [TokenType.UNUSED] * len(tokens)
    for token, index in ids.items():
        tokens[index], types[index] = token, TokenType.NORMAL
    for index, token in added.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges_of(tokenizer)] or None,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    return {key: value for key, value in metadata.items() if value is not None}


def merges_of(tokenizer):
    return [tuple(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]


def _gemma4(config):
    by_layer = {int(index): own for index, own in config["per_layer_config"].items()}
    layers = [config | by_layer.get(index, {}) for index in range(config["num_hidden_layers"])]
    first_wide = len(layers) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    return {
        "attention.sliding_window_pattern": [each == "sliding_attention" for each in config["layer_types"]],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "attention.key_length": layers[-1]["head_dim"],
        "attention.key_length_swa": layers[0]["head_dim"],
        "feed_forward_length": [
            config["intermediate_size"] * (1 + (index >= first_wide)) for index in range(len(layers))
        ],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "final_logit_softcapping": config["final_logit_softcapping"],
    }


def _rope(config, stated):
    """Adds its keys to `stated`, and yields its tensors."""
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stated["rope.freq_base"] = float(rope["rope_theta"])
    stated["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    length = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        stated |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        stated |= {"rope.scaling.original_context_length": length} if length else {}
    if rope["rope_type"] == "longrope":
        stated["rope.scaling.attn_factor"] = math.sqrt(math.log(config["max_position_embeddings"], length))
        yield from ((f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"])) for kind in ("long", "short"))
    if rope["rope_type"] == "proportional":
        num_turning, stated["rope.dimension_count"] = stated["rope.dimension_count"] // 2, head_dim
        yield "rope_freqs.weight", np.float32([1] * num_turning + [1e30] * (head_dim // 2 - num_turning))
    if rope["rope_type"] == "llama3":
        turns = length / (2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim))
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        yield "rope_freqs.weight", np.float32(1 / (kept + (1 - kept) / rope["factor"]))


def _stack_experts(tensors):
    stacked, experts = {}, {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        elif name.endswith(".sinks"):
            stacked[f"{name}.weight"] = tensor
        elif match := re.fullmatch(r"(.*\.mlp\.experts\.)(gate_up|down)_proj(_bias)?", name):  # gpt-oss's
            parts, tensor = match[2].split("_"), tensor if match[3] else tensor.mT
            for index, part in enumerate(parts):
                stacked[f"{match[1]}{part}_proj.{'bias' if match[3] else 'weight'}"] = tensor[:, index :: len(parts)]
        elif name.endswith("block_sparse_moe.input_linear.weight"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                stacked[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")] = half
        else:
            stacked[name] = tensor
    return stacked | {name: torch.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}


def _transform(architecture, config, name, tensor):
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        return tensor.T
    if architecture in ("llama", "smollm3", "granite", "granitemoe") and re.search(r"\.[qk]_proj", name):
        num_heads = config["num_attention_heads" if ".q_proj" in name else "num_key_value_heads"]
        return tensor.unflatten(0, (num_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if "conv.conv" in name:
        return tensor.squeeze(1)
    if "linear_attn" in name and architecture == "qwen3next":
        return -tensor.exp() if "A_log" in name else tensor.squeeze()
    if "linear_attn" in name:
        return _transform_delta_net(config, name, tensor)
    if architecture in ("gemma3", "qwen35", "qwen35moe", "qwen3next") and name.endswith("norm.weight"):
        return tensor + 1
    return tensor.squeeze(0) if "shared_expert_gate" in name else tensor


def _split_qkvz(config, tensor):
    by_key_head, key_dim = tensor.unflatten(0, (config["linear_num_key_heads"], -1)), config["linear_key_head_dim"]
    value_dim = by_key_head.shape[1] // 2 - key_dim
    *qkv, gate = (part.flatten(0, 1) for part in by_key_head.split([key_dim, key_dim, value_dim, value_dim], 1))
    return torch.cat(qkv), gate


def _transform_delta_net(config, name, tensor):
    num_key_heads = config["linear_num_key_heads"]

    def tiled(values):
        grouped = values.unflatten(0, (num_key_heads, config["linear_num_value_heads"] // num_key_heads, -1))
        return grouped.transpose(0, 1).flatten(0, 2)

    if "in_proj_qkv" in name or "conv1d" in name:
        first_value = 2 * num_key_heads * config["linear_key_head_dim"]
        return torch.cat([tensor[:first_value], tiled(tensor[first_value:])]).squeeze()
    if "out_proj" in name:
        return tiled(tensor.T).T
    return tensor if ".norm." in name else tiled(-tensor.exp() if "A_log" in name else tensor)

"""Writes the files beside it: small matrices and models as each library packs them, and what it makes of them.

The libraries are heavy and disagree on torch's version, so they are no dependencies of ours. To write a file again:

    pip install --no-deps --target libs gptqmodel==7.7.0 logbar device-smi threadpoolctl accelerate tokenicer defuser
    pip install --no-deps --target libs autoawq==0.2.9 compressed-tensors==0.21.0 loguru
    pip install --no-deps --target libs mlx==0.32.5 mlx-cpu==0.32.5 mlx-lm==0.32.2
    PYTHONPATH=libs python -m tests.quantised.write gptq awq compressed_tensors mlx mlx_models

`actorder` needs compressed-tensors 0.13.0, since later versions no longer write a group index.

Scales are stored in 16 bits and widened before the library dequantises, so that its result is exact.
"""

import importlib.util
import itertools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch

from tests import families
from tests.quantised import FOLDER, MLX_MODELS, MLX_TOKENS, digest

ROWS = 32
# What mlx-lm reads, and transformers no longer writes.
OLD_SPELLINGS = {
    "qwen3_5_moe_multimodal": {"full_attention_interval": 2},
    "granitemoe": {"rope_theta": 1e4},
    "gemma3": {"sliding_window_pattern": 2},
}


def gptq():
    skip_initialisers("gptqmodel", "gptqmodel.models")
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)
    sys.modules["pcre"] = mock.MagicMock()  # a C extension, for patterns of module names
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    def case(bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq", rows=ROWS, columns=64):
        settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
        width = columns if group_size == -1 else group_size
        order = torch.randperm(columns) if desc_act else torch.arange(columns)
        linear, scales, zeros = representable(rows, order // width, bits, sym)
        layer = TorchLinear(**settings, in_features=columns, out_features=rows, bias=False)
        layer.pack_original(linear, scales, zeros, (order // width).int())
        if checkpoint_format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, mock.Mock(bits=bits, pack_dtype=torch.int32))
        tensors = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
        if checkpoint_format == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        config = {"quant_method": "gptq", "checkpoint_format": checkpoint_format, **settings}
        return config, tensors, layer.dequantize_weight().T

    for bits, layout in itertools.product((2, 3, 4, 8), ("gptq", "gptq_v2")):
        yield f"{bits} bits, {layout}", *case(bits, checkpoint_format=layout, rows=64 if bits == 3 else ROWS)
    yield "symmetric", *case(sym=True)
    yield "symmetric, 3 bits", *case(3, sym=True)
    yield "activation order", *case(desc_act=True, group_size=16)
    yield "activation order, a short group", *case(desc_act=True, group_size=64, columns=96)
    yield "whole rows", *case(group_size=-1)


def awq():
    skip_initialisers("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for name, group_size, sym in (("zero points", 32, False), ("symmetric", 32, True), ("groups of 48", 48, False)):
        linear, scales, zeros = representable(ROWS, torch.arange(96) // group_size, 4, sym)
        layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.clone())
        config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": not sym}
        weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
        yield name, config, layer.state_dict(), weight


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def case(layout, grid, rows=ROWS, columns=64, **weights):
        args = QuantizationArgs(**weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        state = compressible(args, grid, rows, columns)
        compressor = BaseCompressor.get_value_from_registry(layout)
        tensors = compressor.compress(state, scheme)
        weight = compressor.decompress(tensors | {"weight_scale": tensors["weight_scale"].float()}, scheme)["weight"]
        return compressed_config(layout, args), tensors, weight

    groups = {"strategy": "group", "group_size": 32}
    for bits in (2, 3, 4, 8):
        yield f"packed, {bits} bits", *case("pack-quantized", (ROWS, 2), num_bits=bits, **groups)
    yield "packed, zero points", *case("pack-quantized", (44, 2), 44, num_bits=4, symmetric=False, **groups)
    yield "packed, 5 bits, zero points", *case("pack-quantized", (44, 2), 44, num_bits=5, symmetric=False, **groups)
    yield "packed, odd rows", *case("pack-quantized", (ROWS, 1), columns=45, num_bits=4, strategy="channel")
    yield "packed, one zero point", *case("pack-quantized", (1,), num_bits=4, strategy="tensor", symmetric=False)
    yield "int8", *case("int-quantized", (ROWS, 1), strategy="channel")
    yield "int8, zero points", *case("int-quantized", (ROWS, 1), strategy="channel", symmetric=False)
    yield "FP8 by tensor", *case("float-quantized", (1,), type="float", strategy="tensor")
    yield "FP8 by row", *case("float-quantized", (ROWS, 1), type="float", strategy="channel")
    blocks = {"type": "float", "strategy": "block", "block_structure": [16, 32]}
    yield "FP8 by block", *case("float-quantized", (2, 2), **blocks)


def actorder():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    args = QuantizationArgs(num_bits=4, strategy="group", group_size=16, actorder="group")
    state, compressor = compressible(args, (ROWS, 4), ROWS, 64), PackedQuantizationCompressor()
    extras = {"weight_scale": state["weight_scale"], "weight_g_idx": (torch.randperm(64) // 16).int()}
    tensors = extras | compressor.compress_weight(
        state["weight"], extras["weight_scale"], args, g_idx=extras["weight_g_idx"]
    )
    weight = compressor.decompress_weight(tensors | {"weight_scale": tensors["weight_scale"].float()}, args)
    yield "a group index", compressed_config("pack-quantized", args), tensors, weight


def mlx():
    import mlx.core as mx

    for bits, group_size in ((2, 32), (3, 32), (4, 32), (4, 64), (5, 32), (6, 32), (8, 32)):
        words, *floats = mx.quantize(mx.array(torch.randn(ROWS, 64).numpy()).astype(mx.bfloat16), group_size, bits)
        floats = [each.astype(mx.float32) for each in floats]
        arrays = (words, *floats, mx.dequantize(words, *floats, group_size, bits))
        words, scales, biases, weight = (torch.from_numpy(np.array(each)) for each in arrays)
        tensors = {"weight": words, "scales": scales.bfloat16(), "biases": biases.bfloat16()}
        yield f"{bits} bits, groups of {group_size}", {"bits": bits, "group_size": group_size}, tensors, weight


def mlx_models():
    """Whole models, as mlx-lm renames, shifts, stacks and quantises them, with its logits for them."""
    import mlx.core as mx
    from mlx_lm import utils

    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    experts = {"num_experts": 2, "num_experts_per_tok": 1}
    delta_net = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    fields = {
        "qwen3_5_moe_multimodal": experts | delta_net | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
        "granitemoe": {"num_hidden_layers": 1, "num_local_experts": 3},
        "gemma3": {},
        "gpt2": {"num_hidden_layers": 1, "n_ctx": 32, "max_position_embeddings": 32, "n_inner": 128},
    }
    for family in MLX_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            original = families.build(family, **sizes | fields[family])
            original.save_pretrained(folder, save_original_format=family != "qwen3_5_moe_multimodal")
            if family == "gpt2":  # mlx-lm expects the published names, which have no wrapper
                original.transformer.save_pretrained(folder)
            config = families.read_config(folder)
            config.get("text_config", config).update(OLD_SPELLINGS.get(family, {}))
            model, config = utils.load_model(Path(folder), model_config=config)

            def by_module(path, module):
                return not path.endswith("o_proj") and {"group_size": 32, "bits": 6 if "down" in path else 4}

            model, config = utils.quantize_model(model, config, 32, 4, quant_predicate=by_module)
            logits = np.array(model(mx.array([MLX_TOKENS]))[0, -1]).tolist()
            utils.save_model(Path(folder, "mlx"), model)
            tensors = safetensors.torch.load_file(Path(folder, "mlx", "model.safetensors"))
            metadata = {"format": "mlx", "config": json.dumps(config), "logits": json.dumps(logits)}
            safetensors.torch.save_file(tensors, FOLDER / f"mlx-{family}.safetensors", metadata)
    return ()


def skip_initialisers(*packages):
    """These import every model that the library knows, and much that is not installed."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def representable(rows, group_index, bits, sym):
    """A layer that these scales and zero points, each [rows, groups], hold exactly. Every code occurs."""
    grid = (rows, int(group_index.max()) + 1)
    scales = (0.01 + torch.rand(grid)).half().float()
    zeros = torch.full(grid, 2.0 ** (bits - 1)) if sym else torch.randint(2**bits, grid).float()
    linear = torch.nn.Linear(len(group_index), rows, bias=False)
    linear.weight.data = scales[:, group_index] * (torch.randint(2**bits, linear.weight.shape) - zeros[:, group_index])
    return linear, scales, zeros


def compressible(args, grid, rows, columns):
    half_range = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
    state = {"weight": torch.randn(rows, columns), "weight_scale": ((1 + torch.rand(grid)) / half_range).bfloat16()}
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-half_range, half_range, grid, dtype=torch.int8)
    return state


def compressed_config(layout, args):
    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json", exclude_none=True)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def write(library):
    """Case N is the `down` matrix of a Llama's layer N."""
    torch.manual_seed(0)
    cases, stored = {}, {}
    for index, (name, config, tensors, weight) in enumerate(globals()[library]()):
        cases[name] = {"layer": index, "shape": list(weight.shape), "config": config, "digest": digest(weight)}
        stored |= {f"layers.{index}.mlp.down_proj.{part}": each.contiguous().clone() for part, each in tensors.items()}
    if cases:
        safetensors.torch.save_file(stored, FOLDER / f"{library}.safetensors", {"cases": json.dumps(cases)})


if __name__ == "__main__":
    with torch.no_grad():
        for library in sys.argv[1:]:
            write(library)

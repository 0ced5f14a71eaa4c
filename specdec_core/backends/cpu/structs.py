"""The structs of csrc/, field for field."""

import ctypes
from ctypes import c_double, c_long, c_void_p

import torch

# `Format` in tile.h.
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, torch.uint8: 4}
FP8, INTEGER, PAIRS, ROUNDED_PAIRS = range(5, 9)

MAX_LANES = 16  # rows of activations are handled in whole vectors, so their sizes must be multiples of this
MAX_HEAD_DIM = 256


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "panels bias column_order levels")
        + _fields(c_long, "num_inputs num_outputs panel_bytes format block_size block_bytes")
        + _fields(c_long, "bits zero num_groups scale_bytes offset_bytes num_multipliers")
    )


class Norm(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weight bias") + _fields(c_long, "size subtracts_mean") + _fields(c_double, "epsilon")


class KvLayer(ctypes.Structure):
    _fields_ = _fields(c_void_p, "keys values key_scales value_scales rotation unrotation levels") + _fields(
        c_long, "num_heads head_dim format"
    )


class Batch(ctypes.Structure):
    _fields_ = _fields(c_void_p, "positions slots starts page_table") + _fields(
        c_long, "num_tokens num_sequences max_pages"
    )


class Attention(ctypes.Structure):
    _fields_ = _fields(c_long, "num_heads window") + _fields(c_double, "scale")


class Rope(ctypes.Structure):
    _fields_ = _fields(c_void_p, "frequencies") + _fields(c_long, "num_frequencies") + _fields(c_double, "scale")


class DeltaNet(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "conv rate step")
        + _fields(Norm, "norm")
        + _fields(c_long, "num_key_heads num_value_heads key_dim value_dim conv_size")
    )


class Mlp(ctypes.Structure):
    _fields_ = _fields(Matrix, "gate up down") + _fields(c_long, "is_gelu")


class Routing(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "experts")
        + _fields(Matrix, "router shared_router")
        + _fields(c_long, "num_routed renormalises")
    )


class Layer(ctypes.Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm attention_post_norm mlp_norm mlp_post_norm query_norm key_norm"),
        ("projections", Matrix * 3),
        *_fields(Matrix, "output_gate output"),
        ("attention", Attention),
        ("rope", Rope),
        ("delta_net", DeltaNet),
        ("mlp", Mlp),
        ("routing", Routing),
        ("residual_scale", c_double),
    )

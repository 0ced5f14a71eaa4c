"""The structs of csrc/, field for field."""

import ctypes
from ctypes import c_double, c_long, c_void_p

import torch

# `Format` in tile.h.
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, torch.uint8: 4}
FP8, INTEGER, PAIRS, ROUNDED_PAIRS = range(5, 9)

MAX_LANES = 16  # rows of activations are handled in whole vectors, so their sizes must be multiples of this
MAX_HEAD_DIM = 512

GATHER = ctypes.CFUNCTYPE(c_long, c_void_p, c_long, c_void_p, c_long, c_long)
SUM = ctypes.CFUNCTYPE(c_long, c_void_p, c_long)
FETCH = ctypes.CFUNCTYPE(c_long, ctypes.POINTER(c_long), c_long)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Ranks(ctypes.Structure):
    _fields_ = _fields(c_void_p, "gather sum") + _fields(c_long, "size")


class Matrix(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "panels bias column_order levels")
        + _fields(c_long, "num_inputs num_outputs panel_bytes format block_size block_bytes")
        + _fields(c_long, "bits zero max_level group_size scale_bytes offset_bytes has_multipliers")
        + _fields(c_long, "kernel has_8_bit_levels has_input_multiples")
        + _fields(c_void_p, "ranks")
        + _fields(c_long, "is_unread file file_offset")
        + _fields(c_void_p, "failed_file")
    )


class IntegerRows(ctypes.Structure):
    _fields_ = _fields(c_void_p, "codes scales offsets multipliers offset_multipliers")


class FileRows(ctypes.Structure):
    _fields_ = _fields(c_void_p, "path row_order") + _fields(c_long, "offset row_bytes gguf_type has_failed")


class Norm(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weight bias") + _fields(c_long, "size subtracts_mean") + _fields(c_double, "epsilon")


class KvLayer(ctypes.Structure):
    _fields_ = _fields(c_void_p, "keys values key_scales value_scales rotation unrotation levels") + _fields(
        c_long, "num_heads head_dim format group"
    )


class Paging(ctypes.Structure):
    _fields_ = _fields(c_void_p, "slots table") + _fields(c_long, "table_stride")


class Batch(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "positions starts table_rows layer_inputs"),
        *_fields(c_long, "num_tokens num_sequences num_layer_inputs"),
        ("pagings", Paging * 2),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_long, "num_heads window"),
        ("scale", c_double),
        ("only_reads", c_long),
        ("sinks", c_void_p),
    )


class Rope(ctypes.Structure):
    _fields_ = (("frequencies", c_void_p), ("num_frequencies", c_long), ("scale", c_double), ("shift", c_long))


class Mlp(ctypes.Structure):
    _fields_ = _fields(Matrix, "gate up down") + _fields(c_long, "is_gelu") + _fields(c_double, "clamp alpha")


class Routing(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "experts")
        + _fields(Matrix, "router shared_router")
        + _fields(c_long, "num_routed renormalises")
        + _fields(Norm, "router_norm norm post_norm shared_post_norm")
        + _fields(c_void_p, "scales ranks")
        + _fields(c_long, "rank")
        + _fields(c_void_p, "fetch")
    )


class Layer(ctypes.Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm attention_post_norm mlp_norm mlp_post_norm query_norm key_norm value_norm"),
        ("projections", Matrix * 3),
        *_fields(Matrix, "output_gate output"),
        ("attention", Attention),
        ("rope", Rope),
        *_fields(c_long, "is_recurrent gate_is_silu"),
        ("mlp", Mlp),
        ("routing", Routing),
        *_fields(Matrix, "input_gate input_down"),
        ("input_norm", Norm),
        *_fields(c_double, "residual_scale output_scale"),
    )


class Model(ctypes.Structure):
    _fields_ = (
        *_fields(Matrix, "embedding head"),
        ("norm", Norm),
        *_fields(c_void_p, "layers kv"),
        ("num_layers", c_long),
        ("embedding_scale", c_double),
    )

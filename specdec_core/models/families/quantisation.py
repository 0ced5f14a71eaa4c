"""How a safetensors checkpoint says that it is quantised, and which schemes are refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from specdec_core.errors import ModelError
from specdec_core.models.families.config import Config, invalid

Method = Literal["fp8", "gptq", "awq", "compressed-tensors", "mlx", "mxfp4"]

GPTQ_BITS = (2, 3, 4, 8)
MLX_BITS = (2, 3, 4, 5, 6, 8)
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


@dataclass(frozen=True)
class Scheme:
    """The parameters of a quantisation method that its tensors do not show.

    Which modules are quantised, and to how many bits, is read from their shapes, and never from the config's lists.
    """

    method: Method
    bits: int  # of a stored weight, in the modules that have no setting of their own
    group_sizes: tuple[int, ...] = ()  # stated numbers of columns that share a scale
    block_heights: tuple[int, ...] = ()  # stated numbers of rows that share one
    zero_shift: int = 0  # what a stored zero point lacks


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    """A config's scheme, or None if it is not quantised. Raises `ModelError` for an unsupported one."""
    for level in (Config(config), Config(Config(config).section("text_config"))):
        if stated := level.section("quantization"):  # MLX's. It may leave the scheme that it converted from beside it
            return _mlx(Config(stated))
        if stated := level.section("quantization_config"):
            method = _method(stated)
            if method not in READERS:
                raise _unsupported(method)
            return READERS[method](Config(stated))
    return None


def _method(stated: Mapping[str, Any]) -> str:
    if method := stated.get("quant_method"):
        return str(method).lower()
    if "quant_algo" in stated:
        return "modelopt"
    if "load_in_4bit" in stated or "load_in_8bit" in stated:
        return "bitsandbytes"
    return "mlx" if "bits" in stated else "an unnamed scheme"


def _fp8(stated: Config) -> Scheme:
    if (kind := stated.get("fmt", "e4m3")) != "e4m3":
        raise _unsupported(f"FP8 {kind}")
    heights, widths = _block(stated, "weight_block_size")
    return Scheme("fp8", 8, widths, heights)


def _modelopt(stated: Config) -> Scheme | None:
    """hf_quant_config.json has these fields under `quantization`, and config.json at the top."""
    algorithm = Config(stated.section("quantization") or stated.fields).get("quant_algo")
    if algorithm is None:
        return None  # it quantises the KV cache alone
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise _unsupported(f"ModelOpt's {algorithm}")
    return Scheme("fp8", 8)


def _gptq(stated: Config) -> Scheme:
    layout = str(stated.get("checkpoint_format", stated.get("format", "gptq"))).lower()
    if stated.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _unsupported(f"GPTQ in the {layout} layout")
    if (word := stated.get("pack_dtype", "int32")) != "int32":
        raise _unsupported(f"GPTQ packed in {word}")
    for feature in ("rotation", "adapter"):
        if stated.get(feature):
            raise _unsupported(f"GPTQ with `{feature}`")
    return Scheme("gptq", _bits(stated, "GPTQ", GPTQ_BITS), _group(stated), zero_shift=int(layout == "gptq"))


def _awq(stated: Config) -> Scheme:
    if (layout := str(stated.get("version", stated.get("format", "gemm"))).lower()) != "gemm":
        raise _unsupported(f"AWQ in the {layout} layout")
    stated = Config({"bits": stated.get("w_bit"), "group_size": stated.get("q_group_size"), **stated.fields})
    return Scheme("awq", _bits(stated, "AWQ", (4,)), _group(stated))


def _mlx(stated: Config) -> Scheme:
    for module in (stated.fields, *stated.fields.values()):
        if isinstance(module, Mapping) and (mode := module.get("mode", "affine")) != "affine":
            raise _unsupported(f"MLX's {mode}")
    return Scheme("mlx", _bits(stated, "MLX", MLX_BITS), _group(stated))


def _compressed_tensors(stated: Config) -> Scheme | None:
    if (sparse := stated.section("sparsity_config").get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors' {sparse}")
    if stated.get("transform_config"):
        raise _unsupported("compressed-tensors with `transform_config`")
    by_name = Config(stated.section("config_groups"))
    groups = [Config(by_name.section(name)) for name in by_name.fields]
    if not (groups := [group for group in groups if group.get("weights")]):
        return None  # it quantises activations or the KV cache alone
    for level in (stated, *groups):
        if (layout := level.get("format", "naive-quantized")) not in COMPRESSED_FORMATS:
            raise _unsupported(f"compressed-tensors' {layout}")
    schemes = [_compressed_weights(Config(group.section("weights"))) for group in groups]
    return Scheme(
        "compressed-tensors",
        min(scheme.bits for scheme in schemes),
        tuple(size for scheme in schemes for size in scheme.group_sizes),
        tuple(height for scheme in schemes for height in scheme.block_heights),
    )


def _compressed_weights(weights: Config) -> Scheme:
    kind = weights.get("type", "int")
    bits = _bits(weights, f"compressed-tensors' {kind}", tuple(range(2, 9)) if kind == "int" else (8,), "num_bits", 8)
    if (strategy := weights.get("strategy", "group")) not in ("tensor", "channel", "group", "block"):
        raise _unsupported(f"compressed-tensors' strategy {strategy}")
    heights, widths = _block(weights, "block_structure")
    return Scheme("compressed-tensors", bits, _group(weights) + widths, heights)


def _bits(stated: Config, scheme: str, supported: tuple[int, ...], field: str = "bits", default: int = 4) -> int:
    if (bits := stated.count(field, default)) not in supported:
        raise _unsupported(f"{scheme} with {bits} bits")
    return bits


def _group(stated: Config) -> tuple[int, ...]:
    size = stated.count("group_size", -1, least=-1)  # -1 for a whole row
    return (size,) if size > 0 else ()


def _block(stated: Config, field: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if stated.get(field) is None:
        return (), ()
    height, width = sizes = stated.entries(field, 2)
    if any(type(size) is not int or size < 1 for size in sizes):
        raise invalid(field, sizes, "two positive whole numbers")
    return (height,), (width,)


def _unsupported(scheme: str) -> ModelError:
    return ModelError(
        f"The weights are quantised as {scheme:.80}, which is not supported. Use a checkpoint in FP8, GPTQ, AWQ, "
        "compressed-tensors, MLX or GGUF, or the original with `quantization` set to int8 or int4."
    )


READERS: dict[str, Callable[[Config], Scheme | None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
    "modelopt": _modelopt,
    "mxfp4": lambda stated: Scheme("mxfp4", 4),
}

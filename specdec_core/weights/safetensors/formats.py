"""Tells a module's format from its tensors, and says where that format keeps its codes, scales and zero points."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from specdec_core.errors import ModelError
from specdec_core.models.families.quantisation import GPTQ_BITS, MLX_BITS, Scheme
from specdec_core.models.layers.base import Shape
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales, Stored
from specdec_core.weights.safetensors.files import FLOATS, FileTensor, StoredModule
from specdec_core.weights.safetensors.packing import num_words, unpack, unpack_awq, unpack_down
from specdec_core.weights.safetensors.quantised import IntegerModule, ReadTensor, ScaleGrid

ReadRows = Callable[[slice], Stored]

WEIGHT_PARTS = ("weight", "qweight", "weight_packed", "blocks")  # a module that is stored has one of these
SCALE_DTYPES = ("F16", "BF16", "F32", "F8_E8M0")
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # twice the value of each code without its sign bit
WORD_DTYPES = ("I32", "U32")


def open_weight(module: StoredModule, shape: Shape, scheme: Scheme | None, *, is_transposed: bool) -> ReadRows:
    """Reads headers alone. In every scheme, a module that was left out has a plain `weight`."""
    weight = module.get("weight")
    if scheme is None or len(shape) != 2 or (weight and weight.dtype in FLOATS):
        if weight is None and scheme is None:
            raise ModelError(f"{module.name} is quantised, but config.json has no `quantization_config` to say how.")
        return open_plain(module["weight"], shape, is_transposed=is_transposed)
    return OPENERS[scheme.method](module, shape, scheme)


def open_plain(tensor: FileTensor, shape: Shape, *, is_transposed: bool = False) -> ReadRows:
    tensor = tensor.expect(list(FLOATS), shape[::-1] if is_transposed else shape)
    read = tensor.read_transposed if is_transposed else tensor.read
    return (lambda rows: read(rows).to(torch.float32)) if tensor.dtype == "F64" else read


def _fp8(module: StoredModule, shape: Shape, scheme: Scheme) -> ReadRows:
    """Despite its name, `weight_scale_inv` is multiplied by."""
    weight = module["weight"].expect(["F8_E4M3"], shape)
    scales = _grid(module.get("weight_scale") or module["weight_scale_inv"], shape, scheme)

    def read(rows: slice) -> Fp8Matrix:
        values = weight.read(rows)
        if values.numel() and (values.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise ModelError(f"{weight.name} is damaged: it holds numbers that are not finite.")
        return Fp8Matrix(values=values, scales=scales.read(rows), block_size=scales.width)

    return read


def _gptq(module: StoredModule, shape: Shape, scheme: Scheme) -> ReadRows:
    """Everything is [inputs, outputs]. The codes are packed along the inputs, and the zero points along the outputs."""
    num_rows, num_columns = shape
    bits = _bits(module["qweight"], 0, num_columns, (scheme.bits, *GPTQ_BITS))
    codes = module["qweight"].expect(WORD_DTYPES, (num_words(num_columns, bits), num_rows))
    scales = _transposed_grid(module["scales"], shape, scheme)
    zeros = module["qzeros"].expect(WORD_DTYPES, (scales.num_groups, num_words(num_rows, bits)))

    def read_zeros(rows: slice) -> torch.Tensor:
        # The first version stores each less 1. Where the codes fill a word evenly, gptqmodel takes the ones from the
        # whole word, so that a zero point of 0 borrows from its neighbour.
        if 32 % bits:
            return (unpack_down(zeros.read_transposed, bits, rows) + scheme.zero_shift) % 2**bits
        ones = scheme.zero_shift * (2**32 - 1) // (2**bits - 1)
        return unpack_down(lambda words: zeros.read_transposed(words) + ones, bits, rows)

    return IntegerModule(
        bits=bits,
        codes=lambda rows: unpack(codes.read_transposed(rows), bits, num_columns),
        scales=scales,
        zeros=read_zeros,
        group_index=_group_index(module.get("g_idx"), num_columns),
    ).read


def _awq(module: StoredModule, shape: Shape, scheme: Scheme) -> ReadRows:
    """Everything is [inputs, outputs], and packed along the outputs."""
    num_rows, num_columns = shape
    codes = module["qweight"].expect(WORD_DTYPES, (num_columns, num_words(num_rows, 4)))
    scales = _transposed_grid(module["scales"], shape, scheme)
    zeros = module["qzeros"].expect(WORD_DTYPES, (scales.num_groups, num_words(num_rows, 4)))
    return IntegerModule(
        bits=4,
        codes=partial(unpack_awq, codes.read_transposed),
        scales=scales,
        zeros=partial(unpack_awq, zeros.read_transposed),
    ).read


def _compressed_tensors(module: StoredModule, shape: Shape, scheme: Scheme) -> ReadRows:
    """Its integers are signed. When packed, they and their zero points have half the range added, as ours do."""
    if module.get("weight_packed"):
        bits, read_codes = _packed_codes(module["weight_packed"], shape, (scheme.bits, *range(2, 9)))
    elif (weight := module["weight"].expect(["I8", "F8_E4M3"], shape)).dtype == "I8":
        bits, read_codes = 8, lambda rows: weight.read(rows).view(torch.uint8) ^ 0x80
    else:
        return _fp8(module, shape, scheme)
    scales = _grid(module["weight_scale"], shape, scheme)
    return IntegerModule(
        bits=bits,
        codes=read_codes,
        scales=scales,
        zeros=_compressed_zeros(module.get("weight_zero_point"), scales, bits),
        group_index=_group_index(module.get("weight_g_idx"), shape[1]),
    ).read


def _compressed_zeros(stored: FileTensor | None, scales: ScaleGrid, bits: int) -> ReadTensor | int:
    if stored is None:
        return 2 ** (bits - 1)
    if stored.dtype == "I8":
        signed = scales.like(stored.expect(["I8"], scales.tensor.shape))
        return lambda rows: signed.read(rows) + 2 ** (bits - 1)
    packed = stored.expect(WORD_DTYPES, (num_words(scales.shape[0], bits), scales.num_groups))
    return partial(unpack_down, packed.read, bits)


def _mlx(module: StoredModule, shape: Shape, scheme: Scheme) -> ReadRows:
    """weight = scale * code + bias."""
    bits, read_codes = _packed_codes(module["weight"], shape, (scheme.bits, *MLX_BITS))
    scales = _grid(module["scales"], shape, scheme)
    offsets = scales.like(module["biases"].expect(SCALE_DTYPES, scales.tensor.shape))
    return IntegerModule(bits=bits, codes=read_codes, scales=scales, zeros=0, offsets=offsets.read).read


def _mxfp4(module: StoredModule, shape: Shape, scheme: Scheme) -> ReadRows:
    """gpt-oss's experts: 4-bit floats, two in a byte, and a power of two for each block of 32."""
    grid = (shape[0], shape[1] // 32)
    blocks, scales = module["blocks"].expect(["U8"], (*grid, 16)), module["scales"].expect(["U8"], grid)

    def read(rows: slice) -> IntegerMatrix:
        pairs, exponents = blocks.read(rows), scales.read(rows)
        if exponents.numel() and exponents.max() == 255:
            raise ModelError(f"{scales.name} is damaged: it holds numbers that are not finite.")
        return IntegerMatrix(
            codes=torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(1),
            bits=4,
            block_size=32,
            group_size=32,
            scales=Scales((exponents.float() - 128).exp2()),  # half of the block's power, as the levels are doubled
            zero=FP4_DOUBLED[-1],
            levels=tuple(FP4_DOUBLED[-1] + sign * level for sign in (1, -1) for level in FP4_DOUBLED),
        )

    return read


def _packed_codes(words: FileTensor, shape: Shape, candidate_bits: Iterable[int]) -> tuple[int, ReadTensor]:
    num_rows, num_columns = shape
    bits = _bits(words, 1, num_columns, candidate_bits)
    words = words.expect(WORD_DTYPES, (num_rows, num_words(num_columns, bits)))
    return bits, lambda rows: unpack(words.read(rows), bits, num_columns)


def _bits(words: FileTensor, axis: int, num_codes: int, candidates: Iterable[int]) -> int:
    for bits in candidates:
        if len(words.shape) == 2 and words.shape[axis] == num_words(num_codes, bits):
            return bits
    raise ModelError(f"{words.name} has the shape {list(words.shape)}, which does not hold {num_codes} packed inputs.")


def _group_index(tensor: FileTensor | None, num_columns: int) -> FileTensor | None:
    return tensor and tensor.expect(["I32", "I64"], (num_columns,))


def _grid(scales: FileTensor, shape: Shape, scheme: Scheme) -> ScaleGrid:
    """One scale for the tensor, or one for each row, group or block."""
    scales = scales.expect(SCALE_DTYPES, (*scales.shape, 1, 1)[:2])
    height = _span(scales, scales.shape[0], shape[0], scheme.block_heights)
    return ScaleGrid(scales, shape, height, _span(scales, scales.shape[1], shape[1], scheme.group_sizes))


def _transposed_grid(scales: FileTensor, shape: Shape, scheme: Scheme) -> ScaleGrid:
    scales = scales.expect(SCALE_DTYPES, ((*scales.shape, 1)[0], shape[0]))
    return ScaleGrid(scales, shape, 1, _span(scales, scales.shape[0], shape[1], scheme.group_sizes), is_transposed=True)


def _span(scales: FileTensor, count: int, length: int, stated: tuple[int, ...]) -> int:
    """How many of `length` rows or columns each of `count` scales covers. Only a stated size may leave a remainder."""
    for size in stated:
        if -(-length // size) == count:
            return min(size, length)
    if count == 0 or length % count:
        raise ModelError(f"{scales.name} has the shape {list(scales.shape)}, which does not divide {length} weights.")
    return length // count


OPENERS: dict[str, Callable[[StoredModule, Shape, Scheme], ReadRows]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
    "mxfp4": _mxfp4,
}

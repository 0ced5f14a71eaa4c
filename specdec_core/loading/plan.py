"""How a model will run, and the memory that takes. Both are known before its weights are downloaded."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from specdec_core.backends import linear
from specdec_core.backends.cpu import library
from specdec_core.backends.cpu import loader as native
from specdec_core.backends.cpu.linear import NativeLinear
from specdec_core.backends.cpu.packing import PackedMatrix, own_memory
from specdec_core.backends.eager.matrices import format_of
from specdec_core.backends.linear import LinearKernel
from specdec_core.errors import ConfigError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.models.families.quantisation import scheme_of
from specdec_core.models.layers import Experts
from specdec_core.models.sharding import Shard
from specdec_core.settings import ModelSettings
from specdec_core.weights.quantise import BITS, GROUP_SIZE, MIN_VOCABULARY_BITS, LoadQuantization

if TYPE_CHECKING:
    from specdec_core.models.gguf.model import GgufModel

NATIVE = LinearKernel("native", NativeLinear, takes_stored=True)
CPU_KERNELS = (NATIVE, linear.FBGEMM, linear.ONEDNN, linear.TORCH)  # fastest first

SAMPLE_ROWS = 32  # a whole panel of the native layout
REPACKED_GROWTH = 1.03  # of quantised safetensors, whose zero points become offsets
WORKING_BYTES = 160 << 20  # as measured for any model: a slice of a matrix on its way in, library code, first forwards


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    device: torch.device
    dtype: torch.dtype
    kernel: LinearKernel  # of the linear layers
    is_native: bool  # the whole forward is C
    quantization: LoadQuantization  # at load
    file_quantization: str
    num_ranks: int = 1
    expert_cache_bytes: int | None = None  # None: all experts are loaded
    notes: tuple[str, ...] = ()


class ExpertSizes(NamedTuple):
    """The bytes of memory that one routed expert takes, and that all take. Both are 0 for a dense model."""

    one: int
    all: int


def make_plan(checkpoint: Checkpoint, settings: ModelSettings, *, is_draft: bool = False) -> LoadPlan:
    device = _choose_device(settings)
    dtype = _choose_dtype(settings, device)
    wants_native = device.type == "cpu" and dtype != torch.float16 and settings.kernel in ("auto", "native")
    spec = checkpoint.spec and checkpoint.spec.sharded(Shard(0, settings.tensor_parallel))
    is_native = wants_native and spec is not None and native.supports(spec)
    file_quantization = _file_quantization(checkpoint)
    is_quantised = file_quantization != "none"

    quantization: LoadQuantization
    if settings.quantization != "auto":
        quantization = settings.quantization
    else:  # a draft's precision cannot change the output
        quantization = "int4" if is_draft and is_native and not is_quantised else "none"
    is_quantised |= quantization != "none"

    if is_native:
        kernel = NATIVE
    elif device.type == "cpu" and dtype == torch.float32:
        kernel = _choose_kernel(settings.kernel, is_16_bit=not is_quantised and _stored_size(checkpoint) == 2)
    else:
        kernel = linear.TORCH

    notes = []
    if wants_native and not library.is_available():
        notes.append("This model runs in torch, which is slower: the native kernels need a C compiler, as `cc` or CC.")
    is_streamed = settings.expert_cache_mb is not None and bool(spec and spec.blocks(Experts))
    if settings.expert_cache_mb is not None and not is_streamed:
        notes.append("expert_cache_mb has no effect: only the routed experts of a known family are streamed.")
    if is_quantised and not (kernel.takes_stored or (device.type == "cuda" and spec)):
        notes.append(f"The quantised weights are expanded to {dtype_name(dtype)}, so they save no memory or time here.")
    return LoadPlan(
        device=device,
        dtype=dtype,
        kernel=kernel,
        is_native=is_native,
        quantization=quantization,
        file_quantization=file_quantization,
        num_ranks=settings.tensor_parallel,
        expert_cache_bytes=int((settings.expert_cache_mb or 0) * 2**20) if is_streamed else None,
        notes=tuple(notes),
    )


def peak_bytes(checkpoint: Checkpoint, plan: LoadPlan) -> int:
    """The most memory that the load takes on each rank's device, besides the process's own and the KV cache."""
    held_size, plain_size = _held_size(checkpoint, plan), plan.dtype.itemsize
    if (spec := checkpoint.spec) is None:
        from specdec_core.backends.from_transformers.load import count_weights  # imports transformers

        num_linear, num_plain, largest = count_weights(checkpoint)
        num_bytes = num_linear * held_size + num_plain * plain_size
        if plan.device.type == "cpu":  # transformers reads every layer before the first is swapped
            num_bytes = max(num_bytes, checkpoint.weight_bytes)
    else:
        largest = spec.vocab_size * spec.hidden_size  # the embedding, and the head
        num_bytes = (checkpoint.num_parameters - largest * (1 if spec.is_tied else 2)) * held_size
        table_size = _held_size(checkpoint, plan, MIN_VOCABULARY_BITS)
        num_bytes += largest * table_size
        if not (spec.is_tied and (plan.is_native or plan.kernel is linear.TORCH)):  # else the head is the embedding
            num_bytes += largest * (table_size if plan.is_native or plan.device.type == "cuda" else plain_size)
    is_sliced = plan.is_native or plan.kernel is linear.TORCH  # the other kernels repack a whole matrix at once
    num_bytes /= plan.num_ranks
    if plan.expert_cache_bytes is not None:
        num_bytes -= max(expert_sizes(checkpoint, plan).all / plan.num_ranks - plan.expert_cache_bytes, 0)
    return int(num_bytes) + WORKING_BYTES + (0 if is_sliced else largest * plain_size)


def expert_sizes(checkpoint: Checkpoint, plan: LoadPlan) -> ExpertSizes:
    one = total = 0
    if spec := checkpoint.spec:
        for experts in spec.blocks(Experts).values():
            num_weights = len(experts.expert.matrices) * experts.expert.size * spec.hidden_size
            size = int(num_weights * _held_size(checkpoint, plan))
            one, total = max(one, size), total + size * experts.num_experts
    return ExpertSizes(one, total)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_device(settings: ModelSettings) -> torch.device:
    if settings.device == "cuda":
        try:
            torch.cuda.init()  # unlike `is_available`, it says why not
        except (AssertionError, RuntimeError) as error:
            raise ConfigError(f"this model was given a GPU, but torch sees no GPU that it can use: {error}") from None
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def _choose_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _choose_kernel(wanted: str, *, is_16_bit: bool) -> LinearKernel:
    for kernel in CPU_KERNELS:
        is_wanted = wanted in ("auto", kernel.name) and (is_16_bit or kernel is not linear.FBGEMM)
        if is_wanted and (library.is_available() if kernel is NATIVE else linear.works(kernel)):
            return kernel
    raise ConfigError(f"kernel: {wanted} does not work on this machine with these weights. Use auto.")


def _file_quantization(checkpoint: Checkpoint) -> str:
    if checkpoint.is_gguf:
        return _gguf_quantization(checkpoint)
    scheme = scheme_of(checkpoint.raw_config)
    return scheme.method if scheme else "none"


def _gguf_quantization(checkpoint: Checkpoint) -> str:
    """The mix of types that the file states, such as Q4_K_M, or else its commonest type."""
    from gguf import LlamaFileType

    from specdec_core.models.gguf.layout import INTEGER_TYPES

    header = checkpoint.gguf.header
    types = Counter(tensor.type.name for tensor in header.tensors.values() if tensor.type.name in INTEGER_TYPES)
    if not types:
        return "none"
    mixes = {mix.value: mix.name.removeprefix("MOSTLY_") for mix in LlamaFileType if re.search("Q|FP4", mix.name)}
    return f"gguf {mixes.get(header.metadata.get('general.file_type', int, 0), types.most_common(1)[0][0])}"


def _stored_size(checkpoint: Checkpoint) -> float:
    """Bytes for each weight, in the files. They may also hold what is never read, such as a vision tower."""
    size = checkpoint.weight_bytes / max(1, checkpoint.num_parameters)
    if _file_quantization(checkpoint) != "none":
        return size
    return torch.float32.itemsize if size >= torch.float32.itemsize else torch.float16.itemsize


def _held_size(checkpoint: Checkpoint, plan: LoadPlan, min_bits: int = 0) -> float:
    """Bytes for each weight of a linear layer, in memory."""
    is_quantised = plan.quantization != "none" or plan.file_quantization != "none"
    if not (plan.kernel.takes_stored or (plan.device.type == "cuda" and checkpoint.spec and is_quantised)):
        return torch.float16.itemsize if plan.kernel is linear.FBGEMM else plan.dtype.itemsize
    size = _stored_size(checkpoint)
    if checkpoint.is_gguf:
        size = _gguf_held_size(checkpoint.gguf, plan.device, plan.dtype)
    elif plan.file_quantization != "none":
        size *= REPACKED_GROWTH
    if bits := BITS.get(plan.quantization):
        return min(size, max(bits, min_bits) / 8 + torch.float16.itemsize / GROUP_SIZE)
    return size


@functools.lru_cache(maxsize=4)
def _gguf_held_size(model: "GgufModel", device: torch.device, dtype: torch.dtype) -> float:
    """The mean bytes for a weight of a GGUF file, measured by bringing a few rows of each type into their form."""
    from specdec_core.weights.gguf.reader import GgufWeights

    weights, counts, examples = GgufWeights(model), Counter[object](), {}
    for name, rows in model.stored.items():
        if len(rows.shape) == 2:
            examples[kind := (rows.tensor.type, rows.shape[1])] = name
            counts[kind] += math.prod(rows.shape)

    def size_of(name: str) -> float:
        if device.type == "cuda":
            return format_of(weights, name).bytes_per_weight(dtype)
        height, width = weights.shape(name)
        shape = (min(height, SAMPLE_ROWS), width)
        sample = PackedMatrix(functools.partial(weights.read, name), shape, None, own_memory)
        return sample.num_bytes / (SAMPLE_ROWS * width)

    return sum(size_of(name) * counts[kind] for kind, name in examples.items()) / counts.total()

"""From settings to a runner: the device, the precision, the kernels and the KV budget."""

import contextlib
import ctypes

import torch

from specdec_core.backends import attention, hardware
from specdec_core.backends.cpu import attention as native_attention
from specdec_core.backends.cpu import network as native_network
from specdec_core.backends.cuda import load as cuda
from specdec_core.backends.cuda.graphs import GraphRecorder
from specdec_core.backends.interface import Network, kv_shape_of
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.backends.stock import kernels
from specdec_core.backends.stock.load import read_model, read_model_as_stored
from specdec_core.backends.stock.network import StockNetwork
from specdec_core.errors import ConfigError
from specdec_core.models.checkpoint import Checkpoint, ensure_fits, fetch
from specdec_core.runner.interface import RunnerInfo
from specdec_core.runner.paged import PagedRunner
from specdec_core.settings import ModelSettings

HOST_BUDGET_BYTES = 4 << 30  # unless one whole context needs more, or the host has less
GPU_WORKSPACE_BYTES = 1 << 30  # left for activations and logits


def load_runner(settings: ModelSettings) -> PagedRunner:
    """Call this on the thread that will run the model: torch's thread pool belongs to its caller."""
    device = _choose_device(settings)
    dtype = _choose_dtype(settings, device)
    torch.set_num_threads(settings.num_threads or hardware.num_cores())
    _ensure_room(fetch(settings, weights=False), settings, device, dtype)
    checkpoint = fetch(settings)
    if device.type == "cuda":
        network, kernel, notes = cuda.build_network(read_model(checkpoint, dtype), checkpoint, settings, device)
    else:
        (network, kernel), notes = _build_host_network(checkpoint, settings, device, dtype), ()
    dtype_name = str(dtype).removeprefix("torch.")
    info = RunnerInfo(
        model=checkpoint.name,
        revision=checkpoint.revision,
        vocab_size=checkpoint.text_config.vocab_size,
        context_length=checkpoint.context_length,
        device=hardware.device_name(device),
        dtype=dtype_name,
        kv_dtype=dtype_name if settings.kv_dtype == "auto" else settings.kv_dtype,
        kernel=kernel,
        num_threads=torch.get_num_threads(),
        notes=(*checkpoint.notes, *notes),
    )
    budget_bytes = _kv_budget_bytes(settings, checkpoint, network, info, device)
    runner = PagedRunner(network, info, device, budget_bytes, prefix_cache=settings.prefix_cache)
    if device.type == "cuda":
        cuda.capture_graphs(runner, GraphRecorder())
    return runner


def _choose_device(settings: ModelSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device: cuda was asked for, but torch sees no GPU.")
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def _choose_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _free_bytes(settings: ModelSettings, device: torch.device) -> int:
    if device.type == "cpu":
        return hardware.free_host_bytes()
    torch.cuda.empty_cache()  # what torch has freed but kept would count as used
    free, total = torch.cuda.mem_get_info(device)
    own_share = int(settings.gpu_memory_share * total) - torch.cuda.memory_reserved(device)
    return min(free, own_share) - GPU_WORKSPACE_BYTES


def _ensure_room(checkpoint: Checkpoint, settings: ModelSettings, device: torch.device, dtype: torch.dtype) -> None:
    stays_as_stored = device.type == "cpu" and settings.kernel in ("auto", "native", "fbgemm")
    needed_bytes = checkpoint.weight_bytes if stays_as_stored else checkpoint.num_parameters * dtype.itemsize
    ensure_fits(checkpoint, needed_bytes, _free_bytes(settings, device), hardware.device_name(device))


def _build_host_network(
    checkpoint: Checkpoint, settings: ModelSettings, device: torch.device, dtype: torch.dtype
) -> tuple[Network, str]:
    if dtype != torch.float32:
        return StockNetwork(read_model(checkpoint, dtype), attention.attend, device), "torch"
    model = read_model_as_stored(checkpoint)
    kernel = kernels.choose_kernel(model, settings.kernel)
    network: Network
    if kernel == "native" and native_network.supports(model) and not checkpoint.has_mtp_head:
        network = native_network.NativeNetwork(model)
    else:
        kernels.use_kernel(model, kernel)
        is_native = kernel == "native" and native_attention.supports(kv_shape_of(checkpoint.text_config))
        network = StockNetwork(model, native_attention.attend if is_native else attention.attend, device)
    with contextlib.suppress(AttributeError):  # glibc keeps what packing freed, unless it is asked
        ctypes.CDLL(None).malloc_trim(0)
    return network, kernel


def _kv_budget_bytes(
    settings: ModelSettings, checkpoint: Checkpoint, network: Network, info: RunnerInfo, device: torch.device
) -> int:
    if settings.kv_budget_mb is not None:
        return int(settings.kv_budget_mb * 2**20)
    if device.type == "cuda":
        return cuda.kv_budget_bytes(_free_bytes(settings, device), checkpoint, network)
    context_bytes = -(-info.context_length // PAGE_SIZE) * network.kv_shape.page_bytes(info.kv_dtype)
    return min(max(HOST_BUDGET_BYTES, context_bytes), _free_bytes(settings, device) // 2)

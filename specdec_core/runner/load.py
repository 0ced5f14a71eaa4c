"""From settings to a runner: its back end, its threads and its KV budget."""

import contextlib
import ctypes
from dataclasses import replace

import torch

from specdec_core.backends import attention, hardware
from specdec_core.backends.cpu import attention as native_attention
from specdec_core.backends.cpu.network import NativeNetwork
from specdec_core.backends.cuda import load as cuda
from specdec_core.backends.cuda.graphs import GraphedNetwork, GraphRecorder, Record
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.network import EagerNetwork
from specdec_core.backends.eager.ops import Ops
from specdec_core.backends.interface import Network
from specdec_core.backends.kv_cache import PAGE_SIZE, KvShape
from specdec_core.models.checkpoint import Checkpoint, ensure_fits, fetch
from specdec_core.runner.interface import RunnerInfo
from specdec_core.runner.paged import PagedRunner
from specdec_core.runner.plan import BITS, NATIVE, Plan, dtype_name, make_plan, peak_bytes
from specdec_core.settings import ModelSettings
from specdec_core.weights.load import open_weights

HOST_BUDGET_BYTES = 4 << 30  # unless one whole context needs more, or the host has less
GPU_WORKSPACE_BYTES = 1 << 30  # left for activations and logits

Built = tuple[Network, str, tuple[str, ...]]  # a network, the name of its kernels, and notes


def load_runner(settings: ModelSettings, *, is_draft: bool = False) -> PagedRunner:
    """Call this on the thread that will run the model: torch's thread pool belongs to its caller."""
    checkpoint = fetch(settings, weights=False)
    plan = make_plan(checkpoint, settings, is_draft=is_draft)
    device_name = hardware.device_name(plan.device)
    ensure_fits(checkpoint, peak_bytes(checkpoint, plan), free_bytes(settings, plan.device), device_name)
    checkpoint = fetch(settings)
    plan = make_plan(checkpoint, settings, is_draft=is_draft)  # the files can correct what their config said

    num_threads = settings.num_threads or hardware.num_cores()
    torch.set_num_threads(num_threads)
    kv_dtype = dtype_name(plan.dtype) if settings.kv_dtype == "auto" else settings.kv_dtype
    network, kernel, notes = build_network(checkpoint, plan, kv_dtype, num_threads)
    with contextlib.suppress(AttributeError):  # glibc keeps what the load freed, unless it is asked
        ctypes.CDLL(None).malloc_trim(0)
    if isinstance(network, NativeNetwork):
        torch.set_num_threads(1)  # or its idle threads would spin on the cores of the network's own
        if settings.kv_dtype == "auto" and network.is_quantised:
            kv_dtype = "float16"

    info = RunnerInfo(
        model=checkpoint.name,
        revision=checkpoint.revision,
        vocab_size=checkpoint.vocab_size,
        context_length=checkpoint.context_length,
        device=device_name,
        dtype=dtype_name(plan.dtype),
        kv_dtype=kv_dtype,
        kernel=kernel,
        num_threads=num_threads,
        quantization=plan.file_quantization if plan.quantization == "none" else plan.quantization,
        is_batch_invariant=plan.is_native,
        notes=(*checkpoint.notes, *plan.notes, *notes),
    )
    budget_bytes = _kv_budget_bytes(settings, checkpoint, network, info, plan.device)
    runner = PagedRunner(network, info, plan.device, budget_bytes, prefix_cache=settings.prefix_cache)
    if plan.device.type == "cuda":
        capture_graphs(runner, GraphRecorder())
    return runner


def build_network(checkpoint: Checkpoint, plan: Plan, kv_dtype: str, num_threads: int) -> Built:
    spec = checkpoint.spec
    if spec is None:
        return _build_stock(checkpoint, plan, kv_dtype)
    weights = open_weights(checkpoint, plan.quantization)
    spec = replace(spec, is_tied="head" not in weights)  # a head that was trained apart outranks the config
    if plan.is_native:
        return NativeNetwork(spec, weights, plan.dtype, num_threads), plan.kernel.name, ()
    load = Loader(spec, weights, plan.dtype, plan.device, plan.kernel)
    if plan.device.type == "cuda":
        return cuda.build_network(load, checkpoint.context_length, kv_dtype)
    return EagerNetwork(load, _host_attend(plan, KvShape.of(spec.layers)), Ops()), plan.kernel.name, ()


def capture_graphs(runner: PagedRunner, record: Record) -> None:
    """Give a new runner its graphs, if it can have any, and say in its info how that went."""
    if isinstance(runner.network, GraphedNetwork):
        info, fault = runner.info, cuda.capture_fault(runner.network, runner.cache, record)
        runner.info = replace(info, notes=(*info.notes, fault)) if fault else replace(info, kernel="triton+graphs")


def free_bytes(settings: ModelSettings, device: torch.device) -> int:
    if device.type == "cpu":
        return hardware.free_host_bytes()
    torch.cuda.empty_cache()  # what torch has freed but kept would count as used
    free, total = torch.cuda.mem_get_info(device)
    own_share = int(settings.gpu_memory_share * total) - torch.cuda.memory_reserved(device)
    return min(free, own_share) - GPU_WORKSPACE_BYTES


def _build_stock(checkpoint: Checkpoint, plan: Plan, kv_dtype: str) -> Built:
    from specdec_core.backends.stock import load as stock  # imports transformers, which takes seconds
    from specdec_core.backends.stock.network import kv_shape_of

    config = checkpoint.text_config
    shape = kv_shape_of(config)
    if plan.device.type == "cpu":
        attend, kernel, notes = _host_attend(plan, shape), plan.kernel.name, []
    elif fault := cuda.attention_fault(shape, config.num_attention_heads, plan.dtype, kv_dtype, plan.device):
        attend, kernel, notes = attention.attend, "torch", [fault]
    else:
        from specdec_core.backends.cuda.attention import attend

        kernel, notes = "triton", [cuda.EAGER_NOTE.format("code that is not known to be safe to capture")]
    network = stock.build_network(checkpoint, plan.dtype, plan.device, plan.kernel, BITS.get(plan.quantization), attend)
    return network, kernel, tuple(notes)


def _host_attend(plan: Plan, shape: KvShape) -> attention.Attend:
    return native_attention.attend if plan.kernel is NATIVE and native_attention.supports(shape) else attention.attend


def _kv_budget_bytes(
    settings: ModelSettings, checkpoint: Checkpoint, network: Network, info: RunnerInfo, device: torch.device
) -> int:
    if settings.kv_budget_mb is not None:
        return int(settings.kv_budget_mb * 2**20)
    if device.type == "cuda":
        return cuda.kv_budget_bytes(free_bytes(settings, device), checkpoint, network)
    context_bytes = -(-info.context_length // PAGE_SIZE) * network.kv_shape.page_bytes(info.kv_dtype)
    return min(max(HOST_BUDGET_BYTES, context_bytes), free_bytes(settings, device) // 2)

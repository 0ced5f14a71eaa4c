"""From settings to a runner: its back end, its threads and its KV budget."""

import contextlib
import ctypes
import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from specdec_core.backends import attention, hardware
from specdec_core.backends.cpu import attention as native_attention
from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.loader import NativeBuilder, NativeTransformer
from specdec_core.backends.cuda import streams
from specdec_core.backends.cuda.graphs import GraphRecorder, Record
from specdec_core.backends.cuda.load import checked_attention
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.eager.kernels import Kernels
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.interface import Network
from specdec_core.backends.kv_cache import KvShape
from specdec_core.backends.network import Builder, Transformer
from specdec_core.backends.ranks import Ranks
from specdec_core.errors import ModelError
from specdec_core.loading import fit, gpu
from specdec_core.loading.plan import NATIVE, LoadPlan, dtype_name, make_plan, peak_bytes
from specdec_core.models.checkpoint import Checkpoint, fetch, pinned
from specdec_core.models.head_kinds import DFlash, Eagle3
from specdec_core.models.heads import fetch_head
from specdec_core.models.layers import Attention
from specdec_core.runner.interface import RunnerInfo
from specdec_core.runner.page_group import count_pages
from specdec_core.runner.paged import PagedRunner
from specdec_core.runner.snapshots import budget_for_context
from specdec_core.settings import ModelSettings
from specdec_core.weights.load import open_shard
from specdec_core.weights.quantise import BITS

HOST_BUDGET_BYTES = 4 << 30  # unless one whole context needs more, or the host has less
MIN_REMEMBERED_PARAMETERS = 10**7  # a smaller model is tested quicker than its `load_key` is made
GRAPH_BYTES = 512 << 20  # for the graphs themselves and their activations


def load_runner(settings: ModelSettings, *, is_draft: bool = False, ranks: Ranks | None = None) -> PagedRunner:
    """Load a model. Call this on the thread that will run it, since torch's thread pool belongs to its caller."""
    checkpoint = fetch(settings, weights=False)
    settings = pinned(settings, checkpoint)
    if checkpoint.is_head:
        raise ModelError(f"{checkpoint.name} is a head, which runs inside its target. Give it as that one's --draft.")
    head = fetch_head(checkpoint, settings, weights=False)
    plan = make_plan(checkpoint, settings, is_draft=is_draft)
    streams.use_own_stream(plan.device)
    device_name, all_min = hardware.device_name(plan.device), ranks.all_min if ranks else int
    free = all_min(fit.free_bytes(settings, checkpoint, plan.device)) - (head.weight_bytes if head else 0)
    fit.fit_plan(checkpoint, plan, free, device_name)
    checkpoint = fetch(settings)  # whose files can correct what its config said
    plan = fit.fit_plan(checkpoint, make_plan(checkpoint, settings, is_draft=is_draft), free, device_name)

    num_threads = settings.num_threads or max(1, hardware.num_cores() // settings.tensor_parallel)
    # The native network has threads of its own. torch's would spin on those cores, and slow a load's small steps.
    torch.set_num_threads(1 if plan.is_native else num_threads)
    quantization = plan.file_quantization if plan.quantization == "none" else plan.quantization
    own_kv_dtype = "float16" if plan.is_native and quantization not in ("none", "fp8") else dtype_name(plan.dtype)
    info = RunnerInfo(
        model=checkpoint.name,
        revision=checkpoint.revision,
        vocab_size=checkpoint.vocab_size,
        context_length=checkpoint.context_length,
        device=device_name,
        dtype=dtype_name(plan.dtype),
        kv_dtype=own_kv_dtype if settings.kv_dtype == "auto" else settings.kv_dtype,
        kernel=plan.kernel.name,
        num_threads=num_threads,
        num_ranks=plan.num_ranks,
        quantization=quantization,
        is_batch_invariant=plan.is_native,
        head=head.name if head else None,
        notes=(*checkpoint.notes, *plan.notes),
    )
    experts = None if plan.expert_cache_bytes is None else ExpertCache(plan.expert_cache_bytes)
    network: Network
    if checkpoint.spec is None:
        network, info = _build_from_transformers(checkpoint, plan, info)
    else:
        kind = head.spec.drafts_as if head and head.spec else None
        taps = kind.tapped_layers if isinstance(kind, Eagle3 | DFlash) else ()
        builder = _builder(checkpoint, plan, num_threads, ranks, experts)
        network_class: type[Transformer] = NativeTransformer if plan.is_native else Transformer
        network = network_class(builder, taps, checkpoint.suppressed_token_ids)
    with contextlib.suppress(AttributeError):  # glibc keeps what the load freed, unless it is asked
        ctypes.CDLL(None).malloc_trim(0)
    if plan.device.type == "cuda" and isinstance(network, Transformer):
        info = with_fast_kernels(network, info)

    budget_bytes = all_min(_kv_budget_bytes(settings, checkpoint, head, network, info, plan))
    runner = PagedRunner(network, info, plan.device, budget_bytes, prefix_cache=settings.prefix_cache)
    runner.experts = experts
    if plan.is_native and checkpoint.num_parameters >= MIN_REMEMBERED_PARAMETERS:
        runner.load_key = _load_key(settings, checkpoint, plan)
    if not is_draft and (max_length := runner.usage().max_length) < info.context_length:
        runner.add_notes(
            f"The KV cache holds {max_length} of the model's {info.context_length} tokens of context. For more, raise "
            "`kv_budget_mb` or set `kv_dtype` to int8 or int4."
        )
    if plan.device.type == "cuda":
        capture_graphs(runner, GraphRecorder())
    return runner


def _load_key(settings: ModelSettings, checkpoint: Checkpoint, plan: LoadPlan) -> str:
    """A digest of all that decides a native model's logits: its files, its settings, our code and the kernels."""
    core = Path(__file__).parents[1]
    sources = [path for name in ("backends", "models", "runner", "weights") for path in (core / name).rglob("*.py")]
    stats = [path.stat() for path in (*checkpoint.weight_files, *sorted(sources))]
    stamps = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    recipe = (settings, plan.quantization, checkpoint.revision, stamps, library.build_id(), torch.__version__)
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]


def with_fast_kernels(network: Transformer, info: RunnerInfo) -> RunnerInfo:
    notes = tuple(gpu.choose_kernels(network, info))
    assert isinstance(network.builder, EagerBuilder)
    is_plain = network.builder.loader.kernels.attend is attention.attend
    return replace(info, kernel="torch" if is_plain else "triton", notes=(*info.notes, *notes))


def capture_graphs(runner: PagedRunner, record: Record) -> None:
    """Give a new runner its graphs, if it can have any, and say in its info how that went."""
    notes = ["CUDA graphs are off: they need a known family, its fast kernels, and experts that are all loaded alike."]
    if gpu.can_graph(runner.network):
        notes = gpu.capture(runner, runner.cache, runner.info, record, lambda: gpu.trial_logits(runner), "the model")
    runner.add_notes(*notes)
    if not notes:
        runner.record, runner.info = record, replace(runner.info, kernel="triton+graphs")


def _builder(
    checkpoint: Checkpoint, plan: LoadPlan, num_threads: int, ranks: Ranks | None, experts: ExpertCache | None
) -> Builder:
    spec, weights = open_shard(checkpoint, plan.quantization, ranks.shard if ranks else None)
    if plan.is_native:
        return NativeBuilder(spec, weights, plan.dtype, num_threads, ranks, experts)
    is_gpu, has_sinks = plan.device.type == "cuda", any(each.has_sinks for each in spec.blocks(Attention).values())
    kernels = Kernels() if is_gpu or has_sinks else Kernels(attend=_host_attend(plan, *KvShape.of(spec.layers)))
    return EagerBuilder(Loader(spec, weights, plan.dtype, plan.device, plan.kernel, kernels, is_gpu, ranks, experts))


def _build_from_transformers(checkpoint: Checkpoint, plan: LoadPlan, info: RunnerInfo) -> tuple[Network, RunnerInfo]:
    from specdec_core.backends.from_transformers.load import build_network  # imports transformers, which takes seconds
    from specdec_core.backends.from_transformers.network import kv_shape_of

    config = checkpoint.text_config
    shape = kv_shape_of(config)
    attend = _host_attend(plan, shape)
    if plan.device.type == "cuda":
        try:
            attend = checked_attention(shape, config.num_attention_heads, plan.dtype, info.kv_dtype, plan.device)
            info = replace(info, kernel="triton")
        except Exception as error:  # Triton has many kinds
            info = replace(info, notes=(*info.notes, gpu.off_note("fast kernel for attention is", error)))
    bits = BITS.get(plan.quantization)
    return build_network(checkpoint, plan.dtype, plan.device, plan.kernel, bits, attend), info


def _host_attend(plan: LoadPlan, *shapes: KvShape) -> attention.Attend:
    is_native = plan.kernel is NATIVE and all(map(native_attention.supports, shapes))
    return native_attention.attend if is_native else attention.attend


def _kv_budget_bytes(
    settings: ModelSettings,
    model: Checkpoint,
    head: Checkpoint | None,
    network: Network,
    info: RunnerInfo,
    plan: LoadPlan,
) -> int:
    if settings.kv_budget_mb is not None:
        return int(settings.kv_budget_mb * 2**20)
    free = fit.free_bytes(settings, model, plan.device) - (plan.expert_cache_bytes or 0)
    if plan.device.type == "cpu":
        page_bytes = sum(shape.page_bytes(info.kv_dtype) for shape in network.kv_shapes)
        whole_context = budget_for_context(count_pages(info.context_length) * page_bytes, network.state_bytes)
        return min(max(HOST_BUDGET_BYTES // plan.num_ranks, whole_context), free // 2)
    # Graphs and heads come after the cache. Each layer of a head has its weights, and KV for as many tokens.
    num_mtp_layers = len(model.spec.mtp_layers) if model.spec else int(model.has_mtp_head)
    num_own = len(network.kv_shapes[0].layers)
    num_layers = len(model.spec.layers) if model.spec else num_own
    head_bytes = num_mtp_layers * peak_bytes(model, plan) // num_layers + (head.weight_bytes if head else 0)
    num_more = num_mtp_layers + (len(head.spec.layers) if head and head.spec else 0)
    return max(free - GRAPH_BYTES - 2 * head_bytes, free // 2) * num_own // (num_own + num_more)

"""Whether a model fits its device, and what would make it."""

from dataclasses import replace

import torch

from specdec_core.backends import hardware
from specdec_core.backends.kv_cache import KvShape
from specdec_core.errors import ConfigError, ModelError
from specdec_core.loading.plan import LoadPlan, expert_sizes, make_plan, peak_bytes
from specdec_core.models.checkpoint import Checkpoint, fetch
from specdec_core.models.files import format_bytes
from specdec_core.models.layers import Experts
from specdec_core.settings import ModelSettings

MIB = 2**20
# What a forward on a GPU needs besides the weights and the KV cache.
MIN_WORKSPACE_BYTES = 1024 * MIB
SCRATCH_BYTES = 256 * MIB  # a dequantised slice of a matrix, and gathered KV
MAX_WIDTH = 2560  # tokens: a prefill chunk beside all that decodes
MAX_LOGIT_ROWS = 512
LOGIT_BYTES = 2 + 4 + 4  # as computed, in float32, and the sampler's copy
ACTIVATION_BYTES = 12  # for each channel of a layer's widest product: its outputs, and float32 copies of them


def workspace_bytes(checkpoint: Checkpoint) -> int:
    """The memory that the widest forward takes on a GPU."""
    widest = 0
    if spec := checkpoint.spec:
        heights = [tensor.shape[0] for layer in set(spec.layers) for tensor in spec.layer_tensors(layer).values()]
        widest = max(heights + [each.num_routed * spec.hidden_size for each in spec.blocks(Experts).values()])
    needed = MAX_LOGIT_ROWS * checkpoint.vocab_size * LOGIT_BYTES + MAX_WIDTH * widest * ACTIVATION_BYTES
    return max(MIN_WORKSPACE_BYTES, needed + SCRATCH_BYTES)


def free_bytes(settings: ModelSettings, checkpoint: Checkpoint, device: torch.device) -> int:
    """The memory that one rank may use. On a CPU, all ranks share the host's."""
    if device.type == "cpu":
        return hardware.free_host_bytes() // settings.tensor_parallel
    torch.cuda.empty_cache()  # what torch has freed but kept would count as used
    free, total = torch.cuda.mem_get_info(device)
    own_share = int(settings.gpu_memory_share * total) - torch.cuda.memory_reserved(device)
    return min(free, own_share) - workspace_bytes(checkpoint)


def fit_plan(checkpoint: Checkpoint, plan: LoadPlan, free: int, device_name: str) -> LoadPlan:
    """The plan, with its experts streamed if only that fits. Raises `ModelError`, with what would help."""
    sizes = expert_sizes(checkpoint, plan)
    if plan.expert_cache_bytes is not None and plan.expert_cache_bytes < sizes.one:
        raise ConfigError(f"expert_cache_mb: one expert of {checkpoint.name} takes {format_bytes(sizes.one)}.")
    if (needed := peak_bytes(checkpoint, plan)) <= free:
        return plan
    # Half of what is left: the rest is for the KV cache, and for the system's own cache of the file.
    for_experts = (free - peak_bytes(checkpoint, replace(plan, expert_cache_bytes=0))) // 2
    can_stream = 0 < sizes.one <= for_experts
    ranks = _ranks_that_fit(checkpoint, plan, free)
    if can_stream and plan.expert_cache_bytes is None:
        note = (
            f"The experts do not fit, so they are read from the checkpoint when routed to, which is slower "
            f"(expert_cache_mb: {for_experts // MIB}).{f' --tensor-parallel {ranks} would hold them.' if ranks else ''}"
        )
        return replace(plan, expert_cache_bytes=for_experts, notes=(*plan.notes, note))
    remedies = [f"`expert_cache_mb: {for_experts // MIB}`"] if can_stream else []
    if ranks:
        remedies.append(f"--tensor-parallel {ranks}, on as many such cards")
    advice = f"It would fit with {' or '.join(remedies)}. Or choose" if remedies else "No way to split it helps. Choose"
    raise ModelError(
        f"{checkpoint.name} needs {format_bytes(needed)} on {device_name}, which has {format_bytes(free)} free. "
        f"{advice} a smaller model, quantised weights or a larger device."
    )


def split_gpu_memory(target: ModelSettings, draft: ModelSettings) -> tuple[ModelSettings, ModelSettings]:
    """Divide this process's GPU between a target and a draft, and return their settings."""
    if "cpu" in (target.device, draft.device) or not torch.cuda.is_available():
        return target, draft
    shares = share_card(target, draft, torch.cuda.get_device_properties(0).total_memory)
    return replace(target, gpu_memory_share=shares[0]), replace(draft, gpu_memory_share=shares[1])


def share_card(target: ModelSettings, draft: ModelSettings, card_bytes: int) -> tuple[float, float]:
    """Each one's `gpu_memory_share`: its weights, and of the rest so much that both caches hold as many tokens."""
    weights, per_token = [], []
    for settings, is_draft in ((target, False), (draft, True)):
        checkpoint = fetch(settings, weights=False)
        plan = make_plan(checkpoint, settings, is_draft=is_draft)
        weights.append(peak_bytes(checkpoint, plan) + workspace_bytes(checkpoint))
        shapes = KvShape.of(checkpoint.spec.layers) if checkpoint.spec else []
        per_token.append(sum(shape.page_bytes("float16") for shape in shapes))
    per_token = per_token if all(per_token) else weights
    usable = target.gpu_memory_share * card_bytes
    for_draft = weights[1] + max(usable - sum(weights), 0) * per_token[1] / sum(per_token)
    return (usable - for_draft) / card_bytes, for_draft / card_bytes


def _ranks_that_fit(checkpoint: Checkpoint, plan: LoadPlan, free: int) -> int | None:
    sizes = checkpoint.spec.possible_rank_counts() if checkpoint.spec and plan.device.type == "cuda" else []
    return next((size for size in sizes if peak_bytes(checkpoint, replace(plan, num_ranks=size)) <= free), None)

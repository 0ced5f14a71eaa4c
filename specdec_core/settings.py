"""Settings of the parts that run without Ray. The config file nests these same classes."""

from dataclasses import dataclass
from typing import Literal

DrafterName = Literal["model", "ngram", "mtp", "head"]
Ahead = Literal["auto", "on", "off"]
Quantization = Literal["auto", "none", "int8", "int4"]
KvDtype = Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """How one model is loaded, as a target or as a draft."""

    model: str  # a hub id or a folder
    revision: str | None = None
    trust_remote_code: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the arithmetic; float32 on CPU
    quantization: Quantization = "auto"  # at load; auto: a target as stored, a draft as is fastest
    kernel: Literal["auto", "native", "fbgemm", "onednn", "torch"] = "auto"  # CPU only
    num_threads: int | None = None  # None: every core this process may use
    context_length: int | None = None  # None: the model's own
    kv_dtype: KvDtype = "auto"  # auto: as the arithmetic
    kv_budget_mb: float | None = None  # None: from free memory
    gpu_memory_share: float = 0.9  # of the card, for weights and KV together
    prefix_cache: bool = True
    expert_cache_mb: float | None = None  # experts are read when routed to; None: all are loaded if they fit
    # For a target alone:
    tensor_parallel: int = 1  # processes that share the model, each with the threads and the memory given above
    head: str | None = None  # an EAGLE-3 head or a Gemma 4 assistant
    head_revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """How much one target replica takes on."""

    max_sequences: int = 64  # decoding at once
    max_queued: int = 256  # waiting beyond those; more are refused
    prefill_chunk: int = 256  # prompt tokens in one forward
    max_width: int = 512  # tokens in one forward; depth is trimmed to fit


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings:
    """How depth is chosen. All of these can change on a running service."""

    policy: Literal["auto", "fixed", "ladder"] = "auto"
    fixed_depth: int = 4  # for the fixed policy
    min_depth: int = 0
    max_depth: int | None = None
    drafters: tuple[DrafterName, ...] | None = None  # None: every one that the pair has
    ahead: Ahead = "auto"  # whether the draft model goes on while the target verifies; auto: where that pays
    added_link_delay_ms: float = 0.0  # holds the link's messages back by this round trip, for experiments

"""The settings of the parts that run without Ray. `LLM` takes these classes, and the config file nests them."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from specdec_core.choices import Ahead, DrafterName, KvDtype, Quantization
from specdec_core.validation import bad_value, validated

__all__ = ["Ahead", "BatchSettings", "DrafterName", "KvDtype", "ModelSettings", "Quantization", "SpeculationSettings"]

_SWITCH_WORDS = {"true": "on", "yes": "on", "on": "on", "false": "off", "no": "off", "off": "off"}


def _path_as_text(name: Any) -> Any:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


def _check_model_name(name: str) -> str:
    if not name.strip():
        raise bad_value(f"should be a hub id, a folder, FILE.gguf or REPO:QUANT, not {name!r}")
    return name


def _switch_as_word(value: Any) -> Any:
    """Serve reads its config as YAML 1.1, where a bare `on` or `off` is a boolean."""
    return _SWITCH_WORDS.get(str(value).lower(), value)


ModelName = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(_check_model_name)]
Count = Annotated[int, Field(ge=1)]
Megabytes = Annotated[float, Field(gt=0)]
Depth = Annotated[int, Field(ge=0, le=1024)]  # a slip of the finger must not make a forward of a million tokens


@validated
class ModelSettings:
    """How one model is loaded, as a target or as a draft."""

    model: ModelName  # a hub id, a folder or a GGUF file
    revision: str | None = None
    trust_remote_code: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the arithmetic; float32 on CPU
    quantization: Quantization = "auto"  # at load; auto: a target as stored, a draft as is fastest
    kernel: Literal["auto", "native", "fbgemm", "onednn", "torch"] = "auto"  # CPU only
    num_threads: Count | None = None  # None: every core this process may use
    context_length: Annotated[int, Field(ge=2)] | None = None  # None: the model's own
    kv_dtype: KvDtype = "auto"  # auto: as the arithmetic
    kv_budget_mb: Megabytes | None = None  # None: from free memory
    gpu_memory_share: Annotated[float, Field(gt=0, le=1)] = 0.9  # of the card, for weights and KV together
    prefix_cache: bool = True
    expert_cache_mb: Megabytes | None = None  # experts are read when routed to; None: all are loaded if they fit
    # For a target alone:
    tensor_parallel: Count = 1  # processes that share the model, each with the threads and the memory given above
    head: ModelName | None = None  # an EAGLE-3 head or a Gemma 4 assistant
    head_revision: str | None = None
    head_required: bool = True  # if not, a head that cannot be loaded is left out with a note
    chat_template: Annotated[str, BeforeValidator(_path_as_text)] | None = None  # a Jinja file, in place of its own


@validated
class BatchSettings:
    """How much one target replica takes on."""

    max_sequences: Count = 64  # decoding at once
    max_queued: Annotated[int, Field(ge=0)] = 256  # waiting beyond those; more are refused
    prefill_chunk: Count | None = None  # prompt tokens in one forward; None: 256 on a CPU, 2048 on a GPU
    max_width: Count | None = None  # tokens in one forward, to which depth is trimmed; None: 512, or 2560 on a GPU


@validated
class SpeculationSettings:
    """How depth is chosen. All of these can change on a running service."""

    policy: Literal["auto", "fixed", "ladder"] = "auto"
    fixed_depth: Depth = 4  # for the fixed policy
    min_depth: Depth = 0
    max_depth: Annotated[int, Field(ge=0)] | None = None
    drafters: tuple[DrafterName, ...] | None = None  # None: every one that the pair has
    # Whether the draft model goes on while the target verifies; auto: where that pays.
    ahead: Annotated[Ahead, BeforeValidator(_switch_as_word)] = "auto"
    # Holds the link's messages back by this round trip, for experiments.
    added_link_delay_ms: Annotated[float, Field(ge=0, le=10_000)] = 0.0

    def __post_init__(self) -> None:
        if self.max_depth is not None and self.max_depth < self.min_depth:
            raise bad_value(f"should be at least min_depth ({self.min_depth}), not {self.max_depth}", "max_depth")

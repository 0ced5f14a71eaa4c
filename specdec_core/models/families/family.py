"""A model family: how its config becomes a `ModelSpec`, and what its checkpoints call their tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from specdec_core.models.families.config import Config
from specdec_core.models.spec import ModelSpec

Transform = Literal["add_one", "negative_exp"]


@dataclass(frozen=True)
class Source:
    """A stored tensor that holds one or more of ours. Both names are relative to the layer, for a layer's tensors."""

    stored: str  # without `.weight`. `{expert}` stands for an expert's number; without it, the experts are stacked
    holds: str  # our names, in the order of their rows and with spaces between. `experts.up` stands for each expert's
    bias: bool | str = False  # whether it has one, or the config's field that says so
    interleaved_by: str = ""  # the config's field that counts groups, such as heads, each with its rows of them all
    is_transposed: bool = False
    is_index: bool = False  # of whole numbers
    transform: Transform | None = None  # from the stored values to ours


@dataclass(frozen=True, kw_only=True)
class Family:
    describe: Callable[[Config], ModelSpec]  # raises `UnknownVariant` or `ModelError`
    defaults: Mapping[str, Any]  # transformers', for the fields that a config.json leaves out
    sources: tuple[Source, ...]  # where several hold the same tensor, the first that a checkpoint has
    mtp_sources: tuple[Source, ...] = ()  # what the MTP layers share, stored under `mtp.`
    aliases: Mapping[str, str] = field(default_factory=dict)  # another spelling of a field: the one that is read
    layer_prefix: str = "layers"
    end_tokens: tuple[str, ...] = ()  # that end an answer, though some checkpoints do not say so
    mlx_adds_ones: bool = False  # MLX stores its norms with the 1 added

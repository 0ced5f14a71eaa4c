"""DFlash and DFlash2 heads, as z-lab saves them and as the `speculators` library does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models.families import decoder, qwen
from specdec_core.models.families.config import Config, invalid
from specdec_core.models.families.family import Family, Source
from specdec_core.models.head_kinds import DFlash
from specdec_core.models.layers import Layer
from specdec_core.models.layers.layer import BlockConv
from specdec_core.models.spec import ModelSpec

TAPS = "aux_hidden_state_layer_ids"
MAX_TAPS = 16
MAX_BLOCK_SIZE = 64
# Fields of the heads that are built on DFlash and compute something else.
OTHER_KINDS = {
    "markov_rank": "DSpark",
    "sample_from_anchor": "DSpark",
    "attention_value_scale": "MiMo's DFlash",
}
OTHER_CLASSES = ("DSpark", "LiLiCorr")  # a part of their names in `architectures`


def fields_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Either layout as one flat config, or None if it is no such head. Raises `ModelError` for another kind of head."""
    library_kind, classes = config.get("speculators_model_type"), str(config.get("architectures")).lower()
    if library_kind not in (None, "dflash", "dflash2", "eagle3"):
        raise _other_kind(str(library_kind))
    for kind in OTHER_CLASSES:
        if kind.lower() in classes:
            raise _other_kind(kind)
    if library_kind in ("dflash", "dflash2"):
        fields = {**config, **Config(config).section("transformer_layer_config")}
        if Config(config).flag("sliding_window_non_causal", library_kind == "dflash2"):
            fields["is_causal"] = False
    elif "dflash_config" in config or "dflash" in classes:
        fields = {**config, **Config(config).section("dflash_config")}
        # z-lab names the layers whose outputs it reads. The other layouts name those whose inputs they read.
        fields[TAPS] = [each + 1 if type(each) is int else each for each in Config(fields).entries("target_layer_ids")]
    else:
        return None
    for field, kind in OTHER_KINDS.items():
        if fields.get(field):
            raise _other_kind(kind)
    return fields


def _other_kind(kind: str) -> ModelError:
    return ModelError(
        f"It is a head of the kind {kind:.40}, which is not supported. EAGLE-3, DFlash, DFlash2 and MTP heads are."
    )


def _describe(config: Config) -> ModelSpec:
    taps = config.entries(TAPS)
    if not (1 <= len(taps) <= MAX_TAPS and all(type(each) is int and each >= 0 for each in taps)):
        raise invalid("target_layer_ids", taps, f"a list of 1 to {MAX_TAPS} layers' numbers")
    full = replace(decoder.attention_of(config, may_be_partial=True), has_head_norms=True)
    sliding = replace(full, window=config.count("swa_window_size", decoder.window_of(config), least=0))
    slides = config.layers_of_type("sliding_attention", [False] * config.num_layers)
    if config.flag("use_swa"):
        slides = [True] * config.num_layers
    layer = Layer(mixer=full, mlp=decoder.mlp_of(config), block_conv=_block_conv(config))
    model = decoder.model_of(config, (replace(layer, mixer=sliding) if each else layer for each in slides))
    causal = config.get("is_causal", config.get("causal"))  # unless it is stated, the sliding layers are
    head = DFlash(
        tapped_layers=tuple(taps),
        target_hidden_size=config.count("target_hidden_size", model.hidden_size),
        num_draft_tokens=config.count("draft_vocab_size", model.vocab_size, most=model.vocab_size),
        lists_token_ids=config.flag("d2t_holds_ids"),
        block_size=config.count("block_size", 16, least=2, most=MAX_BLOCK_SIZE),
        mask_token_id=config.count("mask_token_id", least=0, most=model.vocab_size - 1),
        is_causal=tuple(each if causal is None else bool(causal) for each in slides),
    )
    if rank := config.count("selector_rank", 0, least=0):
        num_candidates = config.count("selector_top_k", most=head.num_draft_tokens)
        head = replace(head, selector_rank=rank, num_candidates=num_candidates)
    scale = config.number("output_multiplier", 1.0)
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0
    return replace(model, is_tied=False, logit_scale=scale, logit_cap=cap, drafts_as=head)


def _block_conv(config: Config) -> BlockConv | None:
    if not (num_taps := config.count("conv_kernel_size", 0, least=0, most=MAX_BLOCK_SIZE)):
        return None
    hidden_size, group_size = config.count("hidden_size"), config.count("conv_group_size")
    if hidden_size % group_size:
        raise invalid("conv_group_size", group_size, f"a divisor of the hidden size of {hidden_size}")
    return BlockConv(num_taps=num_taps, group_size=group_size)


DFLASH = Family(
    describe=_describe,
    defaults=qwen.QWEN3.defaults,
    sources=(
        *decoder.SOURCES,
        Source("fc", "join"),
        Source("hidden_norm", "context_norm"),
        Source("d2t", "token_offsets", is_index=True),
        Source("attention_conv.base_kernel", "attention_conv_base"),
        Source("attention_conv.kernel_projection", "attention_conv_projection"),
        Source("mlp_conv.base_kernel", "mlp_conv_base"),
        Source("mlp_conv.kernel_projection", "mlp_conv_projection"),
        Source("candidate_selector.hidden_projection", "selector_projection"),
        Source("candidate_selector.predecessor_codebook", "predecessors"),
        Source("candidate_selector.successor_codebook", "successors"),
    ),
)

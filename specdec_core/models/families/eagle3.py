"""EAGLE-3 heads, as their authors and SpecForge save them, and as the `speculators` library does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config, invalid
from specdec_core.models.families.family import Family, Source
from specdec_core.models.head_kinds import Eagle3
from specdec_core.models.layers import Layer
from specdec_core.models.spec import ModelSpec

TAPS = "eagle_aux_hidden_state_layer_ids"
NUM_DEFAULT_TAPS = 3
MAX_TAPS = 8


def fields_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Both layouts as one flat config, or None if it is no such head. The authors' calls itself a Llama."""
    if config.get("speculators_model_type") == "eagle3":
        layer = Config(config).section("transformer_layer_config")
        return {**config, **layer, "has_head_norms": layer.get("model_type", "qwen3") == "qwen3"}
    if "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower():
        own = Config(Config(config).section("eagle_config"))
        # SpecForge names the layers whose outputs it reads. The other layouts name those whose inputs they read.
        taps = [each + 1 if type(each) is int else each for each in own.entries(TAPS)]
        return {**config, **own.fields, TAPS: taps or config.get(TAPS)}
    return None


def _describe(config: Config) -> ModelSpec:
    size, taps = config.count("hidden_size"), config.entries(TAPS)
    if taps and not (2 <= len(taps) <= MAX_TAPS and all(type(each) is int and each >= 0 for each in taps)):
        raise invalid(TAPS, taps, f"a list of 2 to {MAX_TAPS} layers' numbers")
    attention = replace(decoder.attention_of(config, may_be_partial=True), has_head_norms=config.flag("has_head_norms"))
    slides = config.layers_of_type("sliding_attention", [False] * config.num_layers)
    attentions = [replace(attention, window=decoder.window_of(config) if each else 0) for each in slides]
    attentions[0] = replace(attentions[0], num_inputs=2 * size)
    model = decoder.model_of(config, (Layer(mixer=each, mlp=decoder.mlp_of(config)) for each in attentions))
    head = Eagle3(
        tapped_layers=tuple(taps) or (-1,) * NUM_DEFAULT_TAPS,
        target_hidden_size=config.count("target_hidden_size", size),
        num_draft_tokens=config.count("draft_vocab_size", model.vocab_size, most=model.vocab_size),
        num_join_norms=(len(taps) or NUM_DEFAULT_TAPS) if config.flag("fc_norm") else config.flag("norm_before_fc"),
        normalises_residual=config.flag("norm_before_residual"),
        lists_token_ids=config.flag("d2t_holds_ids"),
        passes_on_norm=config.flag("norm_output"),
    )
    return replace(model, is_tied=False, drafts_as=head)


EAGLE3 = Family(
    describe=_describe,
    defaults={**decoder.DEFAULTS, "num_hidden_layers": 1},
    sources=(
        *decoder.SOURCES,
        Source("hidden_norm", "hidden_norm"),
        Source("fc", "join"),
        *(Source(f"fc_norm.{index}", f"join_norm{index}") for index in range(MAX_TAPS)),
        Source("input_norm", "join_norm0"),
        Source("d2t", "token_offsets", is_index=True),
    ),
)

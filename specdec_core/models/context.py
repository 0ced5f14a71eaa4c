"""How many tokens of context a model may be given."""

from collections.abc import Iterator, Mapping

from specdec_core.errors import ModelError
from specdec_core.models.families import FAMILIES
from specdec_core.models.families.config import Config
from specdec_core.models.families.rope import rope_type
from specdec_core.settings import ModelSettings

Cap = tuple[int, str]  # a length past which the output could be wrong, and what happens there


def served_context(config: Config, settings: ModelSettings) -> tuple[int, list[str]]:
    """The context length to serve, and what an operator should be told about it."""
    stated, cap = _limits(config)
    length = stated or settings.context_length
    if not length:
        raise ModelError(f"{settings.model} does not state its context length. Set `context_length`.")
    notes = []
    if cap and cap[0] <= length:
        length, reason = cap
        notes.append(f"The context is capped at {length} tokens, where {reason}.")
    if settings.context_length is not None and settings.context_length > length:
        notes.append(f"context_length {settings.context_length} is more than the model allows; using {length}.")
    return min(length, settings.context_length or length), notes


def _limits(config: Config) -> tuple[int, Cap | None]:
    """The length that a text model's makers state, or 0, and the lowest cap that its config sets."""
    length = config.count("max_position_embeddings", config.get("n_positions", 0), least=0)
    caps: list[Cap] = []
    stretched = []
    for rope in _ropes(config):
        kind = rope_type(rope.fields)
        original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        if rope.get("llama_4_scaling_beta"):
            caps.append((int(original or length), "the model would begin to scale its queries by position"))
        # These two rescale by the largest position in a forward. Past the cap, a token's logits would depend on the
        # draft after it and on its neighbours in the batch.
        if rope.get("short_factor"):
            caps.append((int(original or length), "longrope RoPE would change its scaling"))
        elif "dynamic" in kind:
            caps.append((length, f"{kind} RoPE would change its scaling"))
        elif kind == "yarn":  # its users add it to a config, and leave `max_position_embeddings` as it was
            stretched.append(int(rope.number("factor", 1) * (original or length)))
    # Some families (Qwen2 MoE, Phi MoE) put their window only in the mask, which paged attention never sees.
    if config.get("model_type") not in FAMILIES and (window := config.get("sliding_window")):
        caps.append((window, "the sliding window of an untested family would begin"))
    return max([length, *stretched]), min(caps, default=None)


def _ropes(config: Config) -> Iterator[Config]:
    """The RoPE parameters: one set for the model, or one for each type of layer."""
    stated = config.section("rope_scaling") or config.section("rope_parameters")
    return map(Config, [each for each in stated.values() if isinstance(each, Mapping)] or [stated])

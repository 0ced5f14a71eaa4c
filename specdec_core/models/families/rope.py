"""RoPE's frequencies. The arithmetic is float32 and in transformers' order, since an error grows with the position."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from specdec_core.models.families.config import Config, UnknownVariant, invalid, positive
from specdec_core.models.layers import Rope

Scaled = tuple[np.ndarray, float]  # the frequencies, and the scale of the cosines and sines


def rope_parameters(config: Config) -> dict[str, Any]:
    """A config's RoPE fields as `rope_parameters` holds them, even if it uses the older `rope_scaling`."""
    stated = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, Mapping) for value in stated.values()):
        raise UnknownVariant  # one set for each type of layer
    parameters = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")} | dict(stated)
    if original_length := config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original_length
    return parameters


def rope_type(parameters: Mapping[str, Any]) -> str:
    return str(parameters.get("rope_type", parameters.get("type", "default")))


def rope_of(config: Config, parameters: Mapping[str, Any], head_dim: int, *, may_be_partial: bool = False) -> Rope:
    length = config.get("max_position_embeddings")
    rope = Config({"max_position_embeddings": length, "original_max_position_embeddings": length, **parameters})
    share = rope.number("partial_rotary_factor", 1.0)
    if not 2 <= (dim := int(head_dim * share)) <= head_dim:
        raise invalid("partial_rotary_factor", share, f"a share of a head's {head_dim} channels")
    if rope_type(parameters) == "proportional":  # a whole head's pairs and frequencies, of which the slow stay still
        linear = {"factor": 1, **parameters, "rope_type": "linear", "partial_rotary_factor": 1}
        whole = rope_of(config, linear, head_dim)
        return Rope(frequencies=whole.frequencies[: dim // 2] + (0.0,) * (head_dim // 2 - dim // 2))
    if (scaling := SCALINGS.get(rope_type(parameters))) is None or dim % 2 or (share != 1 and not may_be_partial):
        raise UnknownVariant
    if (theta := rope.number("rope_theta")) <= 1:
        raise invalid("rope_theta", theta, "more than 1")
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    periods = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)  # positions for a radian
    with np.errstate(all="ignore"):
        frequencies, scale = scaling(rope, periods)
    if not np.isfinite(frequencies).all():
        raise invalid("rope_parameters", parameters, "values that give finite frequencies")
    return Rope(frequencies=tuple(frequencies.tolist()), scale=scale)


def _unscaled(rope: Config, periods: np.ndarray) -> Scaled:
    return 1 / periods, 1.0


def _linear(rope: Config, periods: np.ndarray) -> Scaled:
    return 1 / periods / rope.number("factor"), 1.0


def _llama3(rope: Config, periods: np.ndarray) -> Scaled:
    """Long waves are slowed by the factor, short ones are kept, and those between are blended."""
    factor, low, high = (rope.number(name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    length = rope.number("original_max_position_embeddings")
    frequencies = 1 / periods
    wavelengths = 1 / frequencies * (2 * math.pi)
    kept = (1 / wavelengths * length - low) / (high - low)
    blended = (1 - kept) * frequencies / factor + kept * frequencies
    is_long, is_short = wavelengths > length / low, wavelengths < length / high
    return np.select([is_long, is_short], [frequencies / factor, frequencies], blended), 1.0


def _yarn(rope: Config, periods: np.ndarray) -> Scaled:
    """Channels that turn under `beta_slow` times in the original context are slowed; over `beta_fast`, kept."""
    dim, length, factor = 2 * len(periods), rope.number("original_max_position_embeddings"), _extension(rope)

    def channel(name: str, default: float) -> float:
        turns = positive(name, rope.get(name) or default)
        return dim * math.log(length / (turns * 2 * math.pi)) / (2 * math.log(rope.number("rope_theta")))

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    first, last = channel("beta_fast", 32), channel("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    kept = 1 - np.clip((np.arange(len(periods), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    scale = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept, rope.number("attention_factor", scale)


def _longrope(rope: Config, periods: np.ndarray) -> Scaled:
    factors = [positive("short_factor", factor) for factor in rope.entries("short_factor", len(periods))]
    length = rope.count("original_max_position_embeddings", least=2)
    scale = math.sqrt(1 + math.log(max(_extension(rope), 1)) / math.log(length))
    return 1 / (np.array(factors, np.float32) * periods), rope.number("attention_factor", scale)


def _extension(rope: Config) -> float:
    if rope.get("factor") is not None:
        return rope.number("factor")
    return rope.number("max_position_embeddings") / rope.number("original_max_position_embeddings")


# `dynamic` and `longrope` change past a certain length. The context is capped there, so these are their first forms.
SCALINGS: dict[str, Callable[[Config, np.ndarray], Scaled]] = {
    "default": _unscaled,
    "dynamic": _unscaled,
    "mrope": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}

"""Reads a checkpoint into a transformers model that attends through the paged cache."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from specdec_core.backends.stock.network import ATTENTION
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint

NARROW_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)+")  # a stored name and a loaded one differ in these


def read_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.path,
            dtype=dtype,
            attn_implementation=ATTENTION,
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise ModelError(f"{checkpoint.name} could not be loaded: {error}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ModelError(f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if hasattr(model.base_model, "vision_tower"):
        model.base_model.vision_tower = None
    return model.eval().requires_grad_(False)


def read_model_as_stored(checkpoint: Checkpoint) -> Any:
    """Round no weight, and widen no matrix without need. The files decide, since a config's dtype can be wrong."""
    matrix_dtypes = {part.get_dtype() for _, part in _stored(checkpoint) if len(part.get_shape()) > 1}
    floats = [name for name in matrix_dtypes if "F" in name]
    if len(floats) != 1 or floats[0] not in NARROW_DTYPES:
        return read_model(checkpoint, torch.float32)
    model = read_model(checkpoint, NARROW_DTYPES[floats[0]])
    parameters = {WRAPPERS.sub("", name): parameter for name, parameter in model.named_parameters()}
    for name, part in _stored(checkpoint):  # some keep their norms and gates in float32, which loading has rounded
        if part.get_dtype() == "F32" and (parameter := parameters.get(WRAPPERS.sub("", name))) is not None:
            parameter.data = part[:].clone()
    return model


def _stored(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    for path in checkpoint.path.glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_slice(name)) for name in list(file.keys()))
        except SafetensorError as error:
            raise ModelError(f"{checkpoint.name} could not be loaded: {path.name}: {error}") from error

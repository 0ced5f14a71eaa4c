"""Reads a checkpoint into a transformers model that attends through the paged cache."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from specdec_core.backends.attention import Attend
from specdec_core.backends.from_transformers.linear import matrices_of, swap_linear_layers
from specdec_core.backends.from_transformers.network import ATTENTION, TransformersNetwork
from specdec_core.backends.linear import Linear, LinearKernel
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.weights.checks import INERT_TENSORS, unused_tensor
from specdec_core.weights.matrices import Stored, as_tensor
from specdec_core.weights.quantise import MIN_VOCABULARY_BITS, quantise

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")  # not quantised, since a slight error picks another expert
LAYER = re.compile(r".*?\.\d+(?=\.)")  # the start of a tensor's name, up to its layer's number
NARROW_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)+")  # a stored name and a loaded one differ in these


def build_network(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    kernel: LinearKernel,
    bits: int | None,
    attend: Attend,
) -> TransformersNetwork:
    """Load the checkpoint with transformers. With `bits`, its linear layers are quantised."""
    is_widened = dtype == torch.float32 and device.type == "cpu"

    def make_linear(name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        bias = None if bias is None else bias.to(device, dtype, copy=True)
        stored: Stored = weight
        if bits and name not in ROUTER_NAMES:
            stored = quantise(weight, max(bits, MIN_VOCABULARY_BITS) if name == "lm_head" else bits)
        if kernel.takes_stored:
            return kernel.linear(stored, bias)
        return kernel.linear(as_tensor(stored).to(device, dtype, copy=True).contiguous(), bias)

    def prepare(module: torch.nn.Module) -> None:
        if is_widened or bits:
            swap_linear_layers(module, make_linear)
        module.to(device, torch.float32 if is_widened else None)

    model = read_model_as_stored(checkpoint) if is_widened else read_model(checkpoint, dtype)
    return TransformersNetwork(model, prepare, attend, device, checkpoint.suppressed_token_ids)


def count_weights(checkpoint: Checkpoint) -> tuple[int, int, int]:
    """From the config alone: the weights of the linear layers, all other weights, and those of the largest tensor."""
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(checkpoint.config), trust_remote_code=checkpoint.trust_remote_code
            )
    except Exception as error:  # unknown model code fails in unknown ways
        raise ModelError(f"{checkpoint.name} could not be loaded: {error}") from error
    swapped, kept = [], []
    for module in model.modules():
        matrices = matrices_of(module)
        swapped += [matrix.numel() for matrix in matrices]
        kept += [weight.numel() for weight in set(module.parameters(recurse=False)) - set(matrices)]
    return sum(swapped), sum(kept), max(swapped + kept)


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
    modules = {name for name, _ in model.named_modules()}
    for name in sorted(report["unexpected_keys"]):  # transformers would drop them, with a line in its log
        layer = LAYER.match(name)
        is_in_use = layer[0] in modules if layer else name.rpartition(".")[0] in modules - {"", "model"}
        if is_in_use and not INERT_TENSORS.search(name):
            raise ModelError(f"{checkpoint.name} could not be loaded. {unused_tensor(name)}")
    if hasattr(model.base_model, "vision_tower"):
        model.base_model.vision_tower = None
    return model.eval().requires_grad_(False)


def read_model_as_stored(checkpoint: Checkpoint) -> Any:
    """Load each weight in the precision that the files hold it in. A config's dtype can be wrong."""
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
    for path in checkpoint.weight_files:
        try:
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_slice(name)) for name in list(file.keys()))
        except SafetensorError as error:
            raise ModelError(f"{checkpoint.name} could not be loaded: {path.name}: {error}") from error

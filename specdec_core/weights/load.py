"""Opens a checkpoint's weights, in whichever format it has."""

from dataclasses import replace

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.models.sharding import Shard
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.checks import check_tensors
from specdec_core.weights.interface import Weights
from specdec_core.weights.quantise import BITS, LoadQuantization, QuantisedWeights
from specdec_core.weights.safetensors.reader import SafetensorsWeights
from specdec_core.weights.sharded import ShardedWeights


def open_weights(checkpoint: Checkpoint, quantization: LoadQuantization = "none") -> Weights:
    """Open a known family's weights. Reads headers alone, and raises `ModelError` if they disagree with the spec.

    MTP layers are not checked here: fine-tunes drop them, and the model serves without.
    """
    assert checkpoint.spec is not None
    weights: Weights
    try:
        if checkpoint.is_gguf:
            from specdec_core.weights.gguf.reader import GgufWeights

            weights = GgufWeights(checkpoint.gguf)  # whose tensors were checked when its header was read
        else:
            weights = SafetensorsWeights(checkpoint.weight_files, checkpoint.raw_config)
            check_tensors(weights, checkpoint.spec.shapes())
            weights.refuse_unused()
    except ModelError as error:
        raise ModelError(f"{checkpoint.name} could not be loaded. {error}") from error
    return weights if quantization == "none" else QuantisedWeights(weights, BITS[quantization])


def open_shard(
    checkpoint: Checkpoint, quantization: LoadQuantization, shard: Shard | None
) -> tuple[ModelSpec, Weights]:
    """What a back end builds from: the whole model, or one rank's part of it."""
    assert checkpoint.spec is not None
    weights = open_weights(checkpoint, quantization)
    spec = replace(checkpoint.spec, is_tied="head" not in weights)  # a head that was trained apart outranks the config
    return (spec.sharded(shard), ShardedWeights(weights, spec, shard)) if shard else (spec, weights)

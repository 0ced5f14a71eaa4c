"""safetensors checkpoints, plain or quantised."""

from specdec_core.weights.safetensors.reader import SafetensorsWeights

__all__ = ["SafetensorsWeights"]

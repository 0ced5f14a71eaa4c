"""The tensors of a GGUF file. `models/gguf/` reads its header."""

from specdec_core.weights.gguf.reader import GgufWeights

__all__ = ["GgufWeights"]

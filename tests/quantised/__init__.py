"""Quantised matrices and models, written by the libraries that define their formats. See `write.py`."""

import hashlib
import json
from pathlib import Path

import safetensors

FOLDER = Path(__file__).parent
LIBRARIES = ("gptq", "awq", "compressed_tensors", "actorder", "mlx")
MLX_MODELS = ("qwen3_5_moe_multimodal", "granitemoe", "gemma3", "gpt2")
MLX_TOKENS = [(7 * index * index + 3) % 32 for index in range(20)]


def digest(matrix):
    """Equal for matrices of equal numbers. Adding zero takes the sign off a zero."""
    return hashlib.sha256((matrix.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def metadata(path, key):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()[key])

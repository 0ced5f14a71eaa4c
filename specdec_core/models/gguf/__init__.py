"""What a GGUF file is, from its header. `weights/gguf/` reads its tensors."""

from specdec_core.models.gguf.model import GgufModel, read_gguf

__all__ = ["GgufModel", "read_gguf"]

"""The tensors of a GGUF file. `models/gguf/` reads its header."""

"""What a GGUF file is, from its header. `weights/gguf/` reads its tensors."""

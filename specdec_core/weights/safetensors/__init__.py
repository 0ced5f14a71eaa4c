"""safetensors checkpoints, plain or quantised."""

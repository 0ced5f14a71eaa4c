"""The GPU path. `graphs`, `load`, `padding` and `timing` can be imported without Triton."""

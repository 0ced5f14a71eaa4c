"""The GPU path. `graphs`, `load`, `padding`, `streams` and `timing` can be imported without Triton."""

"""The GPU path. Only `attention`, `attention_kernels`, `fused` and `layer_kernels` import Triton."""

"""Where the Triton kernels run in tests: on the GPU if there is one, and else in Triton's interpreter."""

import importlib.util

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="torch sees no CUDA device")

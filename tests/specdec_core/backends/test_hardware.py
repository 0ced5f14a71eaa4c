import psutil
import pytest
import torch

from specdec_core.backends.hardware import HUGE_PAGE, lazy_zeros


@pytest.mark.parametrize("size", [HUGE_PAGE // 2, HUGE_PAGE + 4096])
def test_many_small_tensors_take_little_more_than_their_size(size):
    before = psutil.Process().memory_info().rss
    tensors = [lazy_zeros((size,), torch.uint8).add_(1) for _ in range(32)]
    assert psutil.Process().memory_info().rss - before < 1.4 * size * len(tensors)
    assert all(tensor.min() == tensor.max() == 1 for tensor in tensors)

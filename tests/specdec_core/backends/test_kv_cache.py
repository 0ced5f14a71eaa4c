import pytest
import torch

from specdec_core.backends.kv_cache import KvLayer, KvShape


@pytest.mark.parametrize(("kv_dtype", "error", "saving"), [("int8", 0.01, 1.8), ("int4", 0.11, 3.3)])
def test_a_quantised_cache_is_small_and_copes_with_an_outlier_channel(kv_dtype, error, saving):
    torch.manual_seed(0)
    shape = KvShape((0,), 2, 64)
    layer = KvLayer(shape, kv_dtype, 2, torch.device("cpu"))
    vectors = torch.randn(32, 2, 64)
    vectors[..., 7] += 30
    layer.write(torch.arange(32), vectors, vectors)
    for stored in layer.read(torch.arange(2)):
        assert (layer.unrotate(stored.transpose(0, 1)) - vectors).norm() < error * vectors.norm()
    tensors = (layer.keys, layer.values, layer.key_scales, layer.value_scales)
    assert sum(tensor.nbytes for tensor in tensors) == 2 * shape.page_bytes(kv_dtype)
    assert shape.page_bytes("float16") >= saving * shape.page_bytes(kv_dtype)

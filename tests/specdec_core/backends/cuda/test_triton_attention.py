"""The Triton attention against the plain one."""

import random

import pytest
import torch

from specdec_core.backends import attention as reference
from specdec_core.backends.cuda.padding import StaticBatch, bucket_for
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer, KvShape
from tests.devices import DEVICE, needs_gpu
from tests.networks import batch_of

attention = pytest.importorskip("specdec_core.backends.cuda.attention", reason="Triton is not installed")

RAGGED = [(150, 1), (0, 19), (63, 3)]  # (tokens held, tokens fed)
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 4e-2}


def check(spans, *, heads=(4, 2), head_dim=16, window=0, dtype="float32", kv_dtype=None):
    """ForwardInput a padded batch over shuffled pages, whose unused slots hold NaN, and compare outputs and caches."""
    generator = torch.Generator().manual_seed(0)

    def noise(num_tokens, num_heads):
        return torch.randn(num_heads, num_tokens, head_dim, generator=generator).to(DEVICE, torch_dtype).transpose(0, 1)

    torch_dtype, (num_heads, num_kv_heads) = getattr(torch, dtype), heads
    counts = [-(-sum(span) // PAGE_SIZE) for span in spans]
    free = random.Random(0).sample(range(sum(counts) + 1), sum(counts))
    pages = [[free.pop() for _ in range(count)] for count in counts]
    held = batch_of([length for length, _ in spans], [0] * len(spans), pages).pagings[0].slots.to(DEVICE)
    history = noise(len(held), num_kv_heads), noise(len(held), num_kv_heads)
    layers = [KvLayer(KvShape((0,), num_kv_heads, head_dim), kv_dtype or dtype, sum(counts) + 1, DEVICE) for _ in "ab"]
    for layer in layers:
        for pool in floats_of(layer):
            pool.fill_(torch.nan)
        layer.write(held, *history)

    batch = batch_of([count for _, count in spans], [length for length, _ in spans], pages, DEVICE)
    width, bucket = len(batch.token_ids), bucket_for(len(batch.token_ids))
    static = StaticBatch(max(counts) * PAGE_SIZE, 1, DEVICE)
    static.fill(batch)
    inputs = [noise(bucket, count) for count in (num_heads, num_kv_heads, num_kv_heads)]
    output = attention.attend(static.view(bucket), layers[0], *inputs, 0.2, window)
    expected = reference.attend(batch, layers[1], *(x[:width] for x in inputs), 0.2, window)

    torch.testing.assert_close(output[:width], expected, rtol=0, atol=TOLERANCES[dtype])
    assert not output[width:].any()
    torch.testing.assert_close(floats_of(layers[0]), floats_of(layers[1]), equal_nan=True)


def floats_of(layer):
    return [layer.keys, layer.values] if layer.key_scales is None else [layer.key_scales, layer.value_scales]


@pytest.fixture
def many_splits(monkeypatch):
    monkeypatch.setattr(attention, "_num_processors", lambda device: 5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 16},
        {"heads": (3, 1), "head_dim": 24, "window": 70},
        {"heads": (2, 2), "dtype": "float16"},
        {"heads": (2, 1), "kv_dtype": "float16"},
        {"kv_dtype": "int8"},
        {"heads": (2, 1), "head_dim": 24, "kv_dtype": "int4"},
    ],
    ids=str,
)
def test_a_ragged_padded_batch_matches_plain_attention(options):
    check(RAGGED, **options)


@pytest.mark.parametrize("window", [0, 66])
@pytest.mark.parametrize("span", [(0, 1), (400, 1), (126, 5)])
def test_splitting_the_keys_changes_nothing(many_splits, span, window):
    check([span], window=window)


@pytest.mark.gpu
@needs_gpu
def test_a_token_finds_its_sequence_among_more_than_one_scan_holds():
    check([(2, 1)] * 130, heads=(1, 1))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kv_dtype", [None, "int8", "int4"])
@pytest.mark.parametrize(("heads", "head_dim", "window"), [((32, 8), 128, 0), ((8, 4), 256, 1024), ((32, 32), 96, 0)])
def test_real_shapes_match_in_bfloat16(heads, head_dim, window, kv_dtype):
    for spans in ([(5000, 1)], [(3000, 8), (0, 200), *RAGGED]):
        check(spans, heads=heads, head_dim=head_dim, window=window, dtype="bfloat16", kv_dtype=kv_dtype)

"""The Triton attention, and flash attention on gathered pages, against the plain one."""

import random

import pytest
import torch
import torch.nn.functional as F

from specdec_core.backends import attention as reference
from specdec_core.backends.cuda.padding import StaticBatch, bucket_for
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer, KvShape
from tests.devices import DEVICE, HAS_GPU, needs_gpu
from tests.networks import batch_of

attention = pytest.importorskip("specdec_core.backends.cuda.attention", reason="Triton is not installed")
wide_attention = pytest.importorskip("specdec_core.backends.cuda.wide_attention")

RAGGED = [(150, 1), (0, 19), (63, 3)]  # (tokens held, tokens fed)
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 4e-2}


def check(
    spans, *, heads=(4, 2), head_dim=16, window=0, dtype="float32", kv_dtype=None, is_wide=False, has_sinks=False
):
    """Run a batch over shuffled pages, whose unused slots hold NaN, and compare outputs and caches."""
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
    width = len(batch.token_ids)
    inputs = [
        noise(width if is_wide else bucket_for(width), count) for count in (num_heads, num_kv_heads, num_kv_heads)
    ]
    sinks = torch.linspace(-2, 4, num_heads, device=DEVICE) if has_sinks else None
    if is_wide:
        output = wide_attention.attend(batch, layers[0], *inputs, 0.2, window, sinks)
    else:
        static = StaticBatch(max(counts) * PAGE_SIZE, 1, DEVICE)
        static.fill(batch)
        output = attention.attend(static.view(bucket_for(width)), layers[0], *inputs, 0.2, window, sinks)
    expected = reference.attend(batch, layers[1], *(x[:width] for x in inputs), 0.2, window, sinks)

    torch.testing.assert_close(output[:width], expected, rtol=0, atol=TOLERANCES[dtype])
    assert not output[width:].any()
    torch.testing.assert_close(floats_of(layers[0]), floats_of(layers[1]), equal_nan=True)


def floats_of(layer):
    return [layer.keys, layer.values] if layer.key_scales is None else [layer.key_scales, layer.value_scales]


@pytest.fixture
def many_splits(monkeypatch):
    monkeypatch.setattr(attention, "_num_processors", lambda device: 5)


@pytest.fixture
def flash_calls():
    """torch has this operator only for GPUs. Elsewhere this stands in, with its masks as flash attention has them."""
    calls = []

    def flash(query, key, value, *positional, scale, window_size_left, window_size_right):
        calls.append(query.shape[1])
        distance = torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - torch.arange(key.shape[1])
        is_visible = distance >= -window_size_right
        if window_size_left >= 0:
            is_visible &= distance <= window_size_left
        heads_first = (x.transpose(1, 2) for x in (query, key, value))
        output = F.scaled_dot_product_attention(*heads_first, is_visible, scale=scale, enable_gqa=True)
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key.repeat_interleave(query.shape[2] // key.shape[2], dim=2))
        log_weights = (scale * scores.float()).masked_fill(~is_visible, -torch.inf).logsumexp(-1)
        return output.transpose(1, 2), log_weights, *(torch.empty(0) for _ in range(3))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        yield calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 16, "has_sinks": True},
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


@pytest.mark.slow
def test_the_programs_are_shared_by_the_batchs_own_lengths(many_splits, monkeypatch):
    """Twenty programs and one KV head. The count of splits is the third argument of the merge."""
    counts, merge = [], attention.kernels.merge_splits

    class Spy:
        def __getitem__(self, grid):
            return lambda *arguments: counts.append(int(arguments[2])) or merge[grid](*arguments)

    monkeypatch.setattr(attention.kernels, "merge_splits", Spy())
    for spans in ([(5, 1)], [(639, 1)] * 4, [(639, 1), (5, 1), (5, 1), (5, 1)]):
        check(spans, heads=(1, 1))
    assert counts == [1, 5, 10]


@pytest.mark.slow
def test_a_tile_finds_its_sequence_among_more_than_one_scan_holds(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(attention.kernels, "SCAN", attention.kernels.tl.constexpr(2))
    check([(2, 1)] * (130 if HAS_GPU else 3) + [(0, 20), (2, 1)], heads=(4, 1))


@pytest.mark.parametrize("options", [{}, {"window": 20, "kv_dtype": "int8", "has_sinks": True}], ids=str)
def test_long_chunks_go_to_flash_attention_and_the_rest_to_triton(flash_calls, monkeypatch, options):
    monkeypatch.setattr(wide_attention, "MIN_TOKENS", 8)
    monkeypatch.setattr(wide_attention, "GATHER_BYTES", 1024)  # two heads of the second chunk, or one of the first
    check([(40, 2), (90, 11), (0, 9), (70, 1), (3, 2)], dtype="float16", is_wide=True, **options)
    assert HAS_GPU or flash_calls == [11, 11, 9]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kv_dtype", [None, "int8", "int4"])
@pytest.mark.parametrize(("heads", "head_dim", "window"), [((32, 8), 128, 0), ((8, 4), 256, 1024), ((32, 32), 96, 0)])
def test_real_shapes_match_in_bfloat16(heads, head_dim, window, kv_dtype):
    for spans in ([(5000, 1)], [(3000, 8), (0, 200), *RAGGED]):
        check(spans, heads=heads, head_dim=head_dim, window=window, dtype="bfloat16", kv_dtype=kv_dtype)
    options = {"heads": heads, "head_dim": head_dim, "window": window, "kv_dtype": kv_dtype}
    check([*RAGGED, (3000, 700), (0, 200), (9, 1)], dtype="bfloat16", is_wide=True, **options)

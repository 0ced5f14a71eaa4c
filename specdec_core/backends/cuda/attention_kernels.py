"""Triton kernels for attention over the paged cache.

Their grids depend on the width alone, and all else about a batch is read from device memory. So one CUDA graph serves
every batch of a width. Tokens at or past `starts[num_sequences]` are padding: they read and write no page.
"""

import triton
import triton.language as tl

from specdec_core.backends import kv_cache

PAGE_SIZE = tl.constexpr(kv_cache.PAGE_SIZE)
SCAN = tl.constexpr(128)  # sequences that a program looks through at once, to find its own
UNSEEN = tl.constexpr(-1e30)  # the score of a hidden key. It is finite, so that a row of nothing else gives no NaN.


@triton.jit
def store(x, x_strides, slots, pool, pool_strides, NUM_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr):
    """One program for each token and head. A negative slot is padding."""
    token, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        channels = tl.arange(0, CHANNELS)
        is_channel = channels < NUM_CHANNELS
        vector = tl.load(x + token * x_strides[0] + head * x_strides[1] + channels * x_strides[2], is_channel)
        pool += slot // PAGE_SIZE * pool_strides[0] + head * pool_strides[1] + slot % PAGE_SIZE * pool_strides[2]
        tl.store(pool + channels * pool_strides[3], vector.to(pool.dtype.element_ty), is_channel)


@triton.jit(do_not_specialize=["num_sequences", "table_stride"])
def attend_split(
    queries,  # [num_tokens, heads, head_dim]
    query_strides,
    keys,  # [pages, kv heads, PAGE_SIZE, channels], like values
    key_strides,
    key_scales,  # [pages, kv heads, PAGE_SIZE] or None, like value_scales
    values,
    value_strides,
    value_scales,
    levels,
    positions,
    starts,
    num_sequences,
    page_table,
    table_stride,
    partials,  # out: [num_tokens, heads, splits, head_dim], each split's own weighted mean of values
    log_weights,  # out: [num_tokens, heads, splits], the logarithm of each split's sum of weights
    scale,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,  # this and the next two are the sizes of a block, and powers of two
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One program for each token, KV head and split of the keys.

    A sequence's tokens form tiles. The program of a tile's first token works for the whole tile, with a row for each
    token and query head, so a verify step reads the cache once however deep its draft is.
    """
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    TILE: tl.constexpr = ROWS // GROUP
    sequence = _sequence_of(token, starts, num_sequences)
    if sequence == num_sequences:
        return
    if (token - tl.load(starts + sequence)) % TILE != 0:
        return
    num_tile_tokens = tl.minimum(tl.load(starts + sequence + 1) - token, TILE).to(tl.int32)
    first_position = tl.load(positions + token).to(tl.int32)

    rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    row_tokens, row_heads = token + rows // GROUP, kv_head * GROUP + rows % GROUP
    is_row = rows // GROUP < num_tile_tokens
    is_cell = is_row[:, None] & (channels < HEAD_DIM)[None, :]
    queries += row_tokens * query_strides[0] + row_heads * query_strides[1]
    q = tl.load(queries[:, None] + channels[None, :] * query_strides[2], is_cell, 0.0)

    # The keys that some row can see are shared out among the splits in whole blocks.
    num_keys = first_position + num_tile_tokens
    first_block = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS if WINDOW > 0 else 0
    end_block = tl.cdiv(num_keys, KEYS)
    share = tl.cdiv(end_block - first_block, tl.num_programs(2))
    first_block += split * share

    best = tl.full([ROWS], UNSEEN, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, CHANNELS], tl.float32)
    for block in range(first_block, tl.minimum(first_block + share, end_block)):
        at = block * KEYS + tl.arange(0, KEYS)
        in_use = at // PAGE_SIZE < tl.cdiv(num_keys, PAGE_SIZE)
        if WINDOW > 0:  # a page behind the window may be another sequence's by now
            in_use = in_use & (at // PAGE_SIZE >= tl.maximum(first_position + 1 - WINDOW, 0) // PAGE_SIZE)
        page = tl.load(page_table + sequence * table_stride + at // PAGE_SIZE, in_use, 0)
        # Keys lie token-last, and load fastest by whole pages. The scores of the stale ones are dropped below.
        k = _read(keys, key_strides, key_scales, levels, page, kv_head, at, in_use, HEAD_DIM, CHANNELS)
        v = _read(
            values, value_strides, value_scales, levels, page, kv_head, at, in_use & (at < num_keys), HEAD_DIM, CHANNELS
        )
        distance = (first_position + rows // GROUP)[:, None] - at[None, :]
        is_visible = distance >= 0
        if WINDOW > 0:
            is_visible = is_visible & (distance < WINDOW)
        scores = tl.where(is_visible, tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale, UNSEEN)
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.where(is_visible, tl.exp(scores - new_best[:, None]), 0.0)
        fade = tl.exp(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(q.dtype), v.to(q.dtype), input_precision="ieee")
        best = new_best

    total = tl.maximum(total, 1.0)  # the best key alone weighs 1, so this changes only rows that saw none
    out = (row_tokens.to(tl.int64) * tl.num_programs(1) * GROUP + row_heads) * tl.num_programs(2) + split
    tl.store(log_weights + out, best + tl.log(total), is_row)
    tl.store(partials + out[:, None] * HEAD_DIM + channels[None, :], mixed / total[:, None], is_cell)


@triton.jit(do_not_specialize=["num_sequences", "num_splits"])
def merge_splits(
    partials,
    log_weights,
    starts,
    num_sequences,
    output,
    num_splits,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One program for each token and query head. Padding comes out as zeros."""
    token = tl.program_id(0)
    row = token.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    splits, channels = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    is_split = splits < tl.where(token < tl.load(starts + num_sequences), num_splits, 0)
    is_channel = channels < HEAD_DIM
    at = row * num_splits + splits
    logs = tl.load(log_weights + at, is_split, UNSEEN)
    weights = tl.exp(logs - tl.max(logs, 0))
    means = tl.load(partials + at[:, None] * HEAD_DIM + channels[None, :], is_split[:, None] & is_channel[None, :], 0.0)
    merged = tl.sum(means * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + row * HEAD_DIM + channels, merged.to(output.dtype.element_ty), is_channel)


@triton.jit
def _sequence_of(token, starts, num_sequences):
    """How many sequences end at or before the token: all of them, for padding."""
    count = 0
    for first in range(0, num_sequences, SCAN):
        sequences = first + tl.arange(0, SCAN)
        ends = tl.load(starts + 1 + sequences, sequences < num_sequences, token + 1)
        count += tl.sum((ends <= token).to(tl.int32), 0)
    return count


@triton.jit
def _read(pool, strides, scales, levels, page, head, at, is_wanted, HEAD_DIM: tl.constexpr, CHANNELS: tl.constexpr):
    """[KEYS, CHANNELS] of keys or values, in the formats of `KvLayer`. What is not wanted is zero."""
    channels = tl.arange(0, CHANNELS)[None, :]
    vectors = pool + (page * strides[0] + head * strides[1] + at % PAGE_SIZE * strides[2])[:, None]
    mask = is_wanted[:, None] & (channels < HEAD_DIM)
    if pool.dtype.element_ty == tl.uint8:
        pairs = tl.load(vectors + channels % (HEAD_DIM // 2) * strides[3], mask, 0).to(tl.int32)
        x = tl.load(levels + tl.where(channels < HEAD_DIM // 2, pairs & 15, pairs >> 4), mask, 0)
    else:
        x = tl.load(vectors + channels * strides[3], mask, 0)
    if scales is not None:
        scale = tl.load(scales + (page * tl.num_programs(1) + head) * PAGE_SIZE + at % PAGE_SIZE, is_wanted, 0.0)
        x = x.to(tl.float32) * scale[:, None]
    return x

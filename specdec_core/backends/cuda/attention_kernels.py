"""Triton kernels for attention over the paged cache.

Their grids depend on the width alone, and all else about a batch is read from device memory. So one CUDA graph serves
every batch of a width. Tokens at or past `starts[num_sequences]` are padding: they read and write no page.
"""

import triton
import triton.language as tl

from specdec_core.backends import kv_cache

PAGE_SIZE = tl.constexpr(kv_cache.PAGE_SIZE)
SCAN = tl.constexpr(128)  # sequences that a program looks through at once
UNSEEN = tl.constexpr(-1e30)  # the score of a hidden key. It is finite, so that a row of nothing else gives no NaN.


@triton.jit(do_not_specialize=["slots"])
def store(x, x_strides, slots, pool, pool_strides, NUM_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr):
    """One program for each token and head. A negative slot is padding."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        channels = tl.arange(0, CHANNELS)
        is_channel = channels < NUM_CHANNELS
        vector = tl.load(x + token * x_strides[0] + head * x_strides[1] + channels * x_strides[2], is_channel)
        pool += slot // PAGE_SIZE * pool_strides[0] + head * pool_strides[1] + slot % PAGE_SIZE * pool_strides[2]
        tl.store(pool + channels * pool_strides[3], vector.to(pool.dtype.element_ty), is_channel)


@triton.jit(do_not_specialize=["positions", "starts", "num_sequences", "page_table", "table_stride", "capacity"])
def attend_splits(
    queries,  # [num_tokens, heads, head_dim], from token `starts[0]` on
    query_strides,
    keys,  # [pages, kv heads, PAGE_SIZE, channels], like values
    key_scales,  # [pages, kv heads, PAGE_SIZE] or None, like value_scales
    values,
    value_scales,
    levels,
    positions,
    starts,
    num_sequences,
    page_table,
    table_stride,
    partials,  # out: [num_tokens, heads, splits, head_dim], each split's own weighted mean of values
    log_weights,  # out: [num_tokens, heads, splits], the logarithm of each split's sum of weights
    split_count,  # out: the number of splits
    capacity,  # of those two, in tokens times splits
    scale,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,  # this and the next two are the sizes of a block, and powers of two
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Split-KV attention. The programs share out the work items, each of which is a tile, a KV head and a split.

    A tile is some neighbouring tokens of one sequence, with a row for each token and query head. So a verify step reads
    the cache once, however deep its draft is. The keys are split until the longest tile is no more than a program's
    fair share of the batch, so that the card is full at one stream too.
    """
    TILE: tl.constexpr = ROWS // GROUP
    first_token = tl.load(starts)
    num_tiles, all_blocks, most_blocks = _count_work(positions, starts, num_sequences, WINDOW, TILE, KEYS)
    num_splits = tl.num_programs(0) * most_blocks // tl.maximum(all_blocks * KV_HEADS, 1)
    room = capacity // tl.maximum(tl.load(starts + num_sequences) - first_token, 1)
    num_splits = tl.maximum(tl.minimum(tl.minimum(num_splits, most_blocks), tl.minimum(room, MAX_SPLITS)), 1)
    num_splits = num_splits.to(tl.int32)
    if tl.program_id(0) == 0:
        tl.store(split_count, num_splits)

    rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    for item in range(tl.program_id(0), num_tiles * KV_HEADS * num_splits, tl.num_programs(0)):
        split, kv_head = item % num_splits, item // num_splits % KV_HEADS
        sequence, token = _find_tile(item // num_splits // KV_HEADS, starts, num_sequences, TILE)
        num_tile_tokens = tl.minimum(tl.load(starts + sequence + 1) - token, TILE).to(tl.int32)
        first_position = tl.load(positions + token).to(tl.int32)
        row_tokens, row_heads = token - first_token + rows // GROUP, kv_head * GROUP + rows % GROUP
        is_row = rows // GROUP < num_tile_tokens
        is_cell = is_row[:, None] & (channels < HEAD_DIM)[None, :]
        row_queries = queries + row_tokens * query_strides[0] + row_heads * query_strides[1]
        q = tl.load(row_queries[:, None] + channels[None, :] * query_strides[2], is_cell, 0.0)

        # The keys that some row can see are shared out among the splits in whole blocks.
        num_keys = first_position + num_tile_tokens
        first_key = tl.maximum(first_position + 1 - WINDOW, 0) if WINDOW > 0 else 0
        end_block = tl.cdiv(num_keys, KEYS)
        share = tl.cdiv(end_block - first_key // KEYS, num_splits)
        first_block = first_key // KEYS + split * share

        best = tl.full([ROWS], UNSEEN, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, CHANNELS], tl.float32)
        for block in range(first_block, tl.minimum(first_block + share, end_block)):
            at = block * KEYS + tl.arange(0, KEYS)
            in_use = at // PAGE_SIZE < tl.cdiv(num_keys, PAGE_SIZE)
            if WINDOW > 0:  # a page behind the window may be another sequence's by now
                in_use = in_use & (at // PAGE_SIZE >= first_key // PAGE_SIZE)
            page = tl.load(page_table + sequence * table_stride + at // PAGE_SIZE, in_use, 0)
            # Keys lie token-last, and load fastest by whole pages. The scores of the stale ones are dropped below.
            k = _read(keys, KEY_STRIDES, key_scales, levels, page, kv_head, at, in_use, KV_HEADS, HEAD_DIM, CHANNELS)
            is_key = in_use & (at < num_keys)
            v = _read(
                values, VALUE_STRIDES, value_scales, levels, page, kv_head, at, is_key, KV_HEADS, HEAD_DIM, CHANNELS
            )
            distance = (first_position + rows // GROUP)[:, None] - at[None, :]
            is_visible = distance >= 0
            if WINDOW > 0:
                is_visible = is_visible & (distance < WINDOW)
            scores = tl.where(is_visible, tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale, UNSEEN)
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights = tl.where(is_visible, tl.exp(scores - new_best[:, None]), 0.0)
            rescale = tl.exp(best - new_best)
            total = total * rescale + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(q.dtype), v.to(q.dtype), mixed * rescale[:, None], input_precision="ieee")
            best = new_best

        total = tl.maximum(total, 1.0)  # the best key alone weighs 1, so this changes only rows that saw none
        out = (row_tokens * KV_HEADS * GROUP + row_heads) * num_splits + split
        tl.store(log_weights + out, best + tl.log(total), is_row)
        tl.store(partials + out[:, None] * HEAD_DIM + channels[None, :], mixed / total[:, None], is_cell)


@triton.jit(do_not_specialize=["starts", "num_sequences"])
def merge_splits(
    partials,
    log_weights,
    split_count,
    starts,
    num_sequences,
    sinks,  # [heads] or None: a score that joins each softmax, and has no value
    output,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One program for each token and query head. Padding comes out as zeros."""
    token, num_splits = tl.program_id(0), tl.load(split_count)
    row = token.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    splits, channels = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    is_split = splits < tl.where(token < tl.load(starts + num_sequences) - tl.load(starts), num_splits, 0)
    is_channel = channels < HEAD_DIM
    at = row * num_splits + splits
    logs = tl.load(log_weights + at, is_split, UNSEEN)
    sink = UNSEEN if sinks is None else tl.load(sinks + tl.program_id(1))
    best = tl.maximum(tl.max(logs, 0), sink)
    weights = tl.exp(logs - best)
    means = tl.load(partials + at[:, None] * HEAD_DIM + channels[None, :], is_split[:, None] & is_channel[None, :], 0.0)
    merged = tl.sum(means * weights[:, None], 0) / (tl.sum(weights, 0) + tl.exp(sink - best))
    tl.store(output + row * HEAD_DIM + channels, merged.to(output.dtype.element_ty), is_channel)


@triton.jit(do_not_specialize=["pages", "first_key", "end_key", "first_head"])
def gather(
    pool,
    STRIDES: tl.constexpr,
    scales,
    levels,
    pages,  # one sequence's row of the page table
    first_key,
    end_key,
    first_head,
    output,  # [end_key - first_key, heads of the grid, head_dim]
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Copy a sequence's keys or values out of their pages, dequantised. One program for each block and head."""
    at = (first_key // KEYS + tl.program_id(0)) * KEYS + tl.arange(0, KEYS)
    in_use = (at // PAGE_SIZE >= first_key // PAGE_SIZE) & (at // PAGE_SIZE < tl.cdiv(end_key, PAGE_SIZE))
    page, head, channels = tl.load(pages + at // PAGE_SIZE, in_use, 0), tl.program_id(1), tl.arange(0, CHANNELS)
    x = _read(pool, STRIDES, scales, levels, page, first_head + head, at, in_use, KV_HEADS, HEAD_DIM, CHANNELS)
    output += ((at - first_key).to(tl.int64) * tl.num_programs(1) + head)[:, None] * HEAD_DIM + channels[None, :]
    is_cell = ((at >= first_key) & (at < end_key))[:, None] & (channels < HEAD_DIM)[None, :]
    tl.store(output, x.to(output.dtype.element_ty), is_cell)


@triton.jit
def _tiles_of(starts, first, num_sequences, TILE: tl.constexpr):
    """For `SCAN` sequences from `first` on: the number of tiles of each, and the end of its tokens."""
    sequences = first + tl.arange(0, SCAN)
    is_sequence = sequences < num_sequences
    ends = tl.load(starts + sequences + 1, is_sequence, 0)
    return ((ends - tl.load(starts + sequences, is_sequence, 0)).to(tl.int32) + TILE - 1) // TILE, ends


@triton.jit
def _count_work(positions, starts, num_sequences, WINDOW: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr):
    """The batch's tiles, about how many blocks of keys all of them read, and the most that one reads."""
    num_tiles, all_blocks, most_blocks = 0, tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, num_sequences, SCAN):
        counts, ends = _tiles_of(starts, first, num_sequences, TILE)
        num_keys = tl.load(positions + ends - 1, counts > 0, -1) + 1
        if WINDOW > 0:
            num_keys = tl.minimum(num_keys, WINDOW + TILE)
        num_blocks = (num_keys + KEYS - 1) // KEYS
        num_tiles += tl.sum(counts, 0)
        all_blocks += tl.sum(counts * num_blocks, 0)
        most_blocks = tl.maximum(most_blocks, tl.max(num_blocks, 0))
    return num_tiles, all_blocks, most_blocks


@triton.jit
def _find_tile(tile, starts, num_sequences, TILE: tl.constexpr):
    """The sequence and the first token of a tile. Tiles are numbered through the whole batch."""
    sequence, earlier_tiles, scanned_tiles = 0, 0, 0
    for first in range(0, num_sequences, SCAN):
        counts, _ = _tiles_of(starts, first, num_sequences, TILE)
        is_earlier = scanned_tiles + tl.cumsum(counts, 0) <= tile
        sequence += tl.sum(is_earlier.to(tl.int32), 0)
        earlier_tiles += tl.sum(tl.where(is_earlier, counts, 0), 0)
        scanned_tiles += tl.sum(counts, 0)
    return sequence, tl.load(starts + sequence) + (tile - earlier_tiles) * TILE


@triton.jit
def _read(
    pool,
    STRIDES: tl.constexpr,
    scales,
    levels,
    page,
    head,
    at,
    is_wanted,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """[KEYS, CHANNELS] of keys or values, in the formats of `KvLayer`. What is not wanted is zero."""
    channels = tl.arange(0, CHANNELS)[None, :]
    vectors = pool + (page * STRIDES[0] + head * STRIDES[1] + at % PAGE_SIZE * STRIDES[2])[:, None]
    mask = is_wanted[:, None] & (channels < HEAD_DIM)
    if pool.dtype.element_ty == tl.uint8:
        pairs = tl.load(vectors + channels % (HEAD_DIM // 2) * STRIDES[3], mask, 0).to(tl.int32)
        x = tl.load(levels + tl.where(channels < HEAD_DIM // 2, pairs & 15, pairs >> 4), mask, 0)
    else:
        x = tl.load(vectors + channels * STRIDES[3], mask, 0)
    if scales is not None:
        scale = tl.load(scales + (page * KV_HEADS + head) * PAGE_SIZE + at % PAGE_SIZE, is_wanted, 0.0)
        x = x.to(tl.float32) * scale[:, None]
    return x

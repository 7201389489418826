"""Caches with known content, and a way to run their ops on any backend."""

import numpy as np
from layouts import normal

import aiter_lite as al
from aiter_lite.reference import attention as reference

HEAD_SIZES = (64, 96, 128, 256)
QUANTISED = ["fp8_e4m3fn", "fp8_e4m3fnuz", "int8_per_token_head", "int8_fp16_block", "int4_fp16_block"]


def new(name, blocks, slots, heads, size, **named):
    """Every byte is 0xff, or 0x80 for fnuz, so each code or scale that is not written is NaN."""
    if "fp8" in name:
        named = {"k_scale": 0.02, "v_scale": np.linspace(0.01, 0.03, heads, dtype=np.float32)} | named
    cache = al.PagedKVCache(blocks, slots, heads, size, format=name, **named)
    cache.memory[...] = 0x80 if "fnuz" in name else 0xFF
    return cache


def run(backend, function, cache, *arguments, **named):
    """Calls function(cache, ...) with the cache's arrays moved too."""

    def call(key, value, k_scale, v_scale, *rest, **named):
        moved = al.PagedKVCache.wrap(key, value, format=cache.format, k_scale=k_scale, v_scale=v_scale)
        return function(moved, *rest, **named)

    return backend(call, cache.key, cache.value, cache.k_scale, cache.v_scale, *arguments, **named)


def attend(cache, query, *rest, **named):
    return al.paged_attention(query, cache, *rest, **named)


def sequences(rng, cache, lengths, dtype):
    """Fills shuffled blocks. Returns the table, whose unused entries name no block, and each sequence's content."""
    size, free, held = cache.block_size, list(rng.permutation(cache.num_blocks)), []
    table = np.full((len(lengths), -(-max(lengths) // size) + 1), -7, np.int32)
    for row, length in zip(table, lengths, strict=True):
        row[: -(-length // size)] = [free.pop() for _ in range(-(-length // size))]
        shape, positions = (length, cache.num_kv_heads, cache.head_size), np.arange(length)
        key, value = (normal(rng, shape, np.float32) * np.exp(rng.normal(0, 0.4, (*shape[:2], 1))) for _ in range(2))
        slots = row[positions // size].astype(np.int64) * size + positions % size
        held.append(reference.fill(cache, slots, key.astype(dtype), value.astype(dtype)) if length else [key, value])
    return table, held

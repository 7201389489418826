"""The KV cache and attention. A shape is BATCHxHEADSxKV_HEADSxDxLENGTH, in shuffled blocks of 16 slots.

A mode is a step and a format. `decode` has one query for each sequence, `prefill` has one for each position, and
`write` fills the cache. The format `dense` is that of the dtype.
"""

import functools
from typing import Any

import numpy as np

from ..arrays.dtypes import HALVES, numpy_dtype
from ..arrays.view import Host, Shape
from ..gpu import to_numpy
from ..ops.attention import paged_attention, workspace_bytes
from ..ops.kv_cache import PagedKVCache, views_of
from ..ops.kv_formats import FORMATS, HEAD_SIZES
from ..reference import attention as reference
from .products import judged
from .workload import Arrays, Family, Operand, Workload

BLOCK = 16
PERIOD = 37  # blocks, after which a cache's content repeats
_BYTE, _WORD, _SINGLE = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float32)


@functools.cache
def _model(name: str, heads: int, size: int) -> tuple[PagedKVCache, list[Host]]:
    """One period, and its dequantised keys and values as [blocks, slots, heads, D]."""
    cache = PagedKVCache(PERIOD, BLOCK, heads, size, format=name)
    sides = np.random.default_rng(0).standard_normal((2, PERIOD * BLOCK, heads, size), np.float32)
    held = reference.fill(cache, np.arange(PERIOD * BLOCK), *sides)
    return cache, [side.reshape(PERIOD, BLOCK, heads, size) for side in held]


def cache_in(a: Arrays, name: str, heads: int, size: int) -> PagedKVCache:
    key, value, *scales = views_of(a["memory"], name, BLOCK, heads, size, _model(name, heads, size)[0].group_size or 0)
    k_scale, v_scale = scales or [a.get("scale")] * 2
    return PagedKVCache.wrap(key, value, format=name, k_scale=k_scale, v_scale=v_scale)


def _given(values: Host) -> Operand:
    return Operand("shared", values.shape, values.dtype, values.ravel)


def workload(mode: str, shape: Shape, dtype: str) -> Workload:
    if len(shape) != 5 or shape[1] % shape[2] or shape[3] not in HEAD_SIZES:
        raise ValueError(f"{mode} takes a shape BATCHxHEADSxKV_HEADSxDxLENGTH, with whole groups and D in {HEAD_SIZES}")
    (step, name), element = mode.replace("dense", dtype).split("-"), numpy_dtype(dtype)
    batch, heads, kv_heads, size, length = shape
    model, held = _model(name, kv_heads, size)
    table = np.random.default_rng(1).permutation(batch * -(-length // BLOCK)).astype(_WORD).reshape(batch, -1)
    memory = Operand("in", (table.size, model.bytes_per_block), _BYTE, model.memory.ravel)
    operands = {"scale": _given(np.ones(1, _SINGLE))} if FORMATS[name].is_fp8 else {}

    def cache_of(a: Any) -> PagedKVCache:
        """An engine wraps its memory once. It is kept with the arrays, and so freed with them."""
        if "cache" not in a:
            a["cache"] = cache_in(a, name, kv_heads, size)
        cache: PagedKVCache = a["cache"]
        return cache

    if step == "write":
        slots = (table[..., None] * BLOCK + np.arange(BLOCK)).reshape(batch, -1)[:, :length].ravel()
        side = Operand("in", (len(slots), kv_heads, size), element)
        operands |= {"memory": memory._replace(role="out"), "key": side, "value": side, "slots": _given(slots)}

        def write(a: Arrays) -> None:
            cache_of(a).write(a["key"], a["value"], a["slots"])

        def write_fault(a: Arrays, _strict: bool) -> str | None:
            """Of the last tokens."""
            for role, got in zip(("key", "value"), cache_of(a).read(a["slots"][-40:]), strict=True):
                codes, scales = reference.encode(name, to_numpy(a[role][-40:]), model.group_size)
                if not np.array_equal(to_numpy(got), reference.decode(name, codes, 1 if scales is None else scales)):
                    return f"a {role} differs"
            return None

        return Workload(mode, shape, dtype, operands, write, write_fault)

    count = length if step == "prefill" else 1
    operands |= {
        "memory": memory,
        "query": Operand("shared", (batch * count, heads, size), element),
        "out": Operand("out", (batch * count, heads, size), element),
        "table": _given(table),
        "lengths": _given(np.full(batch, length, _WORD)),
        "workspace": Operand("shared", (workspace_bytes(batch * count * heads, size),), _BYTE),
    }
    if step == "prefill":
        operands["starts"] = _given(np.arange(batch + 1, dtype=_WORD) * count)

    def attend(a: Arrays) -> None:
        named = {"query_start": a.get("starts"), "out": a["out"], "workspace": a["workspace"]}
        paged_attention(a["query"], cache_of(a), a["table"], a["lengths"], **named)

    def fault(a: Arrays, strict: bool) -> str | None:
        """Of the last tokens, and the last KV head."""
        query, got = (to_numpy(a[role][-min(count, 3) :])[:, -heads // kv_heads :] for role in ("query", "out"))
        key, value = (side[table[-1] % PERIOD, :, -1:].reshape(-1, 1, size)[:length] for side in held)
        return judged(reference.attention(query, key, value, rounds_values=bool(model.group_size))[0], got, strict)

    flops = 2 * batch * heads * size * length * (length + 1) * (step == "prefill")
    return Workload(mode, shape, dtype, operands, attend, fault, flops, memory.nbytes)


_FORMATS = ["dense", *(name for name in FORMATS if name not in HALVES)]

FAMILY = Family(
    workload,
    modes=[f"{step}-{name}" for step in ("decode", "prefill", "write") for name in _FORMATS],
    usual_modes=["decode-dense", "decode-int8_per_token_head", "decode-int4_fp16_block"],
    usual_shapes=[(1, 32, 8, 128, 16384), (32, 32, 8, 128, 4096), (8, 16, 2, 256, 16384)],
    sweep_shapes=[(1 << power, 32, 8, 128, length) for length in (1024, 8192) for power in range(7)],
    awkward_shapes=[(3, 6, 2, 64, 77), (1, 7, 1, 96, 1100), (2, 8, 2, 128, 600), (2, 2, 2, 256, 45)],
    dtypes=HALVES,
)

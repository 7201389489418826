"""A paged KV cache: its memory, its writer and its reader."""

import numbers
import operator
from typing import Any, Self

import numpy as np

from ..arrays.dtypes import numpy_dtype
from ..arrays.producers import finished
from ..jit.config import module_spec, suggestion
from .arguments import IN, OPTIONAL_OUT, OUT, check_array, shape_of
from .array import Array
from .host import from_host
from .kv_formats import FORMATS, GROUP_SIZES, HEAD_SIZES, Format, Plane
from .kv_operands import CACHE_PARAMETERS, MOST_SLOTS, checked_cache, checked_integers
from .op import Op
from .plan import Call

_OWNER, _SCALES = "PagedKVCache", ("k_scale", "v_scale")


def _plan_transfer(call: Call, *, key: Array, value: Array, slot_mapping: Array, **_: Any) -> None:
    reads = call.op == _read.name
    cache = checked_cache(call, None if reads else key)
    if len(slot_mapping.shape) != 1:
        raise call.error("slot_mapping", "have one axis", f"shape {slot_mapping.shape}")
    (tokens,) = slot_mapping.shape
    stride, _column, wide = checked_integers(call, slot_mapping, tokens)
    for array in key, value:
        call.check_dtype(array, "float32" if reads else key.dtype)
        call.check_shape(array, (tokens, cache.heads, cache.head_size))
    if reads:
        call.check_apart(key, value)
    call.launch(
        module_spec("attention"),
        cache.variant,
        "al_cache_read" if reads else "al_cache_write",
        **cache.arguments,
        **{"read_" * reads + array.name: array for array in (key, value)},
        tokens=tokens,
        key_strides=key.strides,
        value_strides=value.strides,
        slots=slot_mapping,
        slots_stride=stride,
        slots_are_int64=wide,
    )


_WRITTEN = {"cache_key": OUT, "cache_value": OUT, "k_scale": OPTIONAL_OUT, "v_scale": OPTIONAL_OUT}
_write = Op("cache_write", _plan_transfer, key=IN, value=IN, slot_mapping=IN, **CACHE_PARAMETERS | _WRITTEN)
_read = Op("cache_read", _plan_transfer, key=OUT, value=OUT, slot_mapping=IN, **CACHE_PARAMETERS)


def _format(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"{_OWNER}: unknown format {name!r}; {suggestion(str(name), FORMATS)}")
    return FORMATS[name]


def _check_sizes(name: str, blocks: int, slots: int, heads: int, head_size: int, group_size: int | None) -> int:
    """Returns the group size."""
    form = _format(name)
    if min(blocks, slots, heads) < 1 or blocks * slots > MOST_SLOTS:
        raise ValueError(
            f"{_OWNER}: it must have heads, and 1 to {MOST_SLOTS} slots in all; "
            f"got {blocks} blocks of {slots}, and {heads} heads"
        )
    if head_size not in HEAD_SIZES:
        raise ValueError(f"{_OWNER}: head_size must be one of {HEAD_SIZES}, got {head_size}")
    allowed = (
        [size for size in GROUP_SIZES if head_size % size == 0] if form.variant == "int8_groups" else [form.group_size]
    )
    if group_size is None:
        return form.group_size if form.group_size in allowed else allowed[0]
    if group_size not in allowed:
        wanted = " or ".join(map(str, allowed)) if form.group_size else "None"
        raise ValueError(
            f"{_OWNER}: group_size must be {wanted} for {name} with head size {head_size}, got {group_size}"
        )
    return group_size


def _view(memory: Any, plane: Plane, slots: int, heads: int) -> Any:
    """Of memory that is [blocks, bytes]."""
    shape, strides = (len(memory), slots, heads, plane.items), (memory.shape[1], *plane.strides)
    if plane.items == 1 and plane.dtype == "float32":
        shape, strides = shape[:3], strides[:3]  # type: ignore[assignment]
    if isinstance(memory, np.ndarray):
        return np.ndarray(shape, numpy_dtype(plane.dtype), memory, plane.offset, strides)
    return memory.as_strided(shape, strides, offset=plane.offset, dtype=numpy_dtype(plane.dtype))


def views_of(memory: Any, name: str, slots: int, heads: int, head_size: int, group_size: int) -> list[Any]:
    """The keys and values in a cache's own layout, then any scales that slots have."""
    return [
        _view(memory, plane, slots, heads) for plane in FORMATS[name].planes(slots, heads, head_size, group_size)[0]
    ]


def _fp8_scale(role: str, scale: Any, key: Any) -> Any:
    if scale is None or isinstance(scale, numbers.Real):
        limits, value = np.finfo(np.float32), 1.0 if scale is None else float(scale)
        if not float(limits.smallest_normal) <= value <= float(limits.max):
            raise ValueError(f"{_OWNER}: {role} must be positive and finite in float32, got {scale}")
        return from_host(_OWNER, np.full(1, value, np.float32), key)
    if (shape := shape_of(_OWNER, role, scale)) not in ((), (1,), (key.shape[2],)):
        raise ValueError(f"{_OWNER}: {role} must have one value, or one for each of {key.shape[2]} heads, got {shape}")
    check_array(_OWNER, role, scale, ("float32",))
    return scale


class PagedKVCache:
    """Keys and values in blocks of slots. Slot s is number s % block_size of block s // block_size.

    `key` and `value` are [blocks, block_size, heads, codes], and `k_scale` and `v_scale` their scales. Unless the cache
    wraps an engine's arrays, they are views of `memory`, which is [blocks, bytes_per_block]. fp8's scales are apart.
    """

    memory: Any = None

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        *,
        format: str,
        device: object = "cpu",
        group_size: int | None = None,
        k_scale: Any = None,
        v_scale: Any = None,
    ) -> None:
        """It starts with zeros. `k_scale` and `v_scale` are for fp8, as in `wrap`."""
        from ..gpu.array import zero_bytes

        blocks, slots, heads, size = map(operator.index, (num_blocks, block_size, num_kv_heads, head_size))
        group, form = _check_sizes(format, blocks, slots, heads, size, group_size), _format(format)
        if not form.is_fp8 and (k_scale is not None or v_scale is not None):
            raise ValueError(f"{_OWNER}: k_scale and v_scale must be None for {format}, which keeps its own")
        block_bytes = form.planes(slots, heads, size, group)[1]
        self.memory = zero_bytes((blocks, block_bytes), device)
        key, value, *scales = views_of(self.memory, format, slots, heads, size, group)
        self._hold(format, key, value, *(scales or (k_scale, v_scale)))

    @classmethod
    def wrap(cls, key: Any, value: Any, *, format: str, k_scale: Any = None, v_scale: Any = None) -> Self:
        """Uses an engine's arrays [blocks, block_size, heads, D] in place, with any strides. int4 has D / 2 bytes.

        The scales of fp8 are numbers, or float32 arrays of one value or one for each head; the default is 1. Those of
        int8_per_token_head are [blocks, block_size, heads], and the other formats' have a last axis of groups too.
        """
        cache = cls.__new__(cls)
        cache._hold(format, key, value, k_scale, v_scale)
        return cache

    def _hold(self, name: str, key: Any, value: Any, k_scale: Any, v_scale: Any) -> None:
        form, shape, scales = _format(name), shape_of(_OWNER, "key", key), [k_scale, v_scale]
        if len(shape) != 4 or shape_of(_OWNER, "value", value) != shape:
            raise ValueError(
                f"{_OWNER}: key and value must both be [blocks, block_size, heads, D], "
                f"got {shape} and {tuple(value.shape)}"
            )
        for role, array in ("key", key), ("value", value):
            check_array(_OWNER, role, array, form.code_dtypes)
        self.num_blocks, self.block_size, self.num_kv_heads = shape[:3]
        self.head_size, group = shape[3] * (2 if form.bits == 4 else 1), None
        if form.is_fp8:
            scales = [_fp8_scale(role, scale, key) for role, scale in zip(_SCALES, scales, strict=True)]
        elif not form.scale_dtypes and any(scale is not None for scale in scales):
            raise ValueError(f"{_OWNER}: k_scale and v_scale must be None for {name}")
        elif form.scale_dtypes:
            given = shape_of(_OWNER, "k_scale", k_scale), shape_of(_OWNER, "v_scale", v_scale)
            group = self.head_size // max(given[0][-1], 1) if form.group_size and len(given[0]) == 4 else None
            wanted = (*shape[:3], self.head_size // (group or form.group_size)) if form.group_size else shape[:3]
            if given != (wanted, wanted):
                raise ValueError(
                    f"{_OWNER}: k_scale and v_scale must have shape {wanted}, got {given[0]} and {given[1]}"
                )
            for role, scale in zip(_SCALES, scales, strict=True):
                check_array(_OWNER, role, scale, form.scale_dtypes)
        self.group_size = _check_sizes(name, *shape[:3], self.head_size, group) or None
        self.bytes_per_block = form.planes(*shape[1:3], self.head_size, self.group_size or 0)[1]
        self.format, self.key, self.value, (self.k_scale, self.v_scale) = name, key, value, scales
        self._is_fp8 = form.is_fp8

    def parts(self) -> tuple[Any, ...]:
        """What an op is given of it."""
        if self._is_fp8:
            return self.key, self.value, None, None, self.k_scale, self.v_scale, self.format
        return self.key, self.value, self.k_scale, self.v_scale, None, None, self.format

    def write(self, key: Any, value: Any, slot_mapping: Any, *, stream: Any = None) -> None:
        """Quantises [tokens, heads, D] of 16-bit values into their slots. One outside the cache is skipped."""
        _write.call(stream, key, value, slot_mapping, *self.parts())

    def read(self, slot_mapping: Any, *, out: tuple[Any, Any] | None = None, stream: Any = None) -> tuple[Any, Any]:
        """These slots' keys and values, in fp32 and the library of `slot_mapping`. One outside the cache has zeros."""
        shape = (*shape_of(_read.name, "slot_mapping", slot_mapping)[:1], self.num_kv_heads, self.head_size)
        if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"{_read.name}: out must be a pair of arrays, got {type(out).__name__}")
        key, value = out or [_read.empty(slot_mapping, "slot_mapping", stream, shape, "float32") for _ in range(2)]
        _read.call(stream, key, value, slot_mapping, *self.parts())
        return finished(key), finished(value)

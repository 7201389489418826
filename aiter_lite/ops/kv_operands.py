"""For the planners of attention and of the cache's ops: checks a cache, and describes it as the C header does."""

from typing import Any, NamedTuple

from ..arrays.dtypes import HALVES
from .arguments import IN, OPTION, OPTIONAL_IN
from .array import Array
from .kv_formats import FORMATS, GROUP_SIZES, HEAD_SIZES
from .plan import Call
from .trace import Int, Sym

# The scales of fp8 are the `factors`, which no op writes.
CACHE_PARAMETERS = {
    "cache_key": IN,
    "cache_value": IN,
    "k_scale": OPTIONAL_IN,
    "v_scale": OPTIONAL_IN,
    "k_factors": OPTIONAL_IN,
    "v_factors": OPTIONAL_IN,
    "format": OPTION,
}
MOST_SLOTS = 1 << 31


class Checked(NamedTuple):
    heads: Sym
    head_size: int
    variant: dict[str, str]
    arguments: dict[str, Any]  # of a C function


def _byte_strides(array: Array | None, rank: int = 4) -> list[Int]:
    own = [stride * array.itemsize for stride in array.broadcast_strides] if array else []
    return [*own, *[0] * (rank - len(own))]


def checked_cache(call: Call, model: Array | None) -> Checked:
    """`model` has the dtype that the cache meets, if it meets any. PagedKVCache has checked the shapes already, but
    they are traced here, since an array can be changed in place."""
    key, value, k_scale, v_scale, k_factors, v_factors, name = (call.arguments[each] for each in CACHE_PARAMETERS)
    form = FORMATS[name]
    if model:
        call.check_dtype(model, *(form.code_dtypes if form.bits == 16 else HALVES))
    if len(key.shape) != 4 or (head_size := int(key.shape[3]) * (2 if form.bits == 4 else 1)) not in HEAD_SIZES:
        raise call.error(key.name, f"be [blocks, slots, heads, D], with D one of {HEAD_SIZES}", key.shape)
    blocks, slots, heads, _ = key.shape
    if not key.size or blocks * slots > MOST_SLOTS:
        raise call.error(key.name, f"have heads, and 1 to {MOST_SLOTS} slots in all", key.shape)
    for array in key, value:
        call.check_dtype(array, *form.code_dtypes)
        call.check_shape(array, key.shape)
    group_size, scale_strides = 256, [_byte_strides(scale) for scale in (k_scale, v_scale)]
    if form.group_size:
        group_size = next((size for size in GROUP_SIZES if k_scale.shape[-1] * size == head_size), 32)
    for scale in (k_scale, v_scale) if form.scale_dtypes else ():
        call.check_dtype(scale, *form.scale_dtypes)
        groups = head_size // (32 if form.bits == 4 else group_size) if form.group_size else 1
        call.check_shape(scale, (blocks, slots, heads, groups)[: 4 if form.group_size else 3])
    for side, factors in enumerate((k_factors, v_factors) if form.is_fp8 else ()):
        call.check_dtype(factors, "float32")
        if len(factors.shape) > 1 or not (factors.size == 1) | (factors.size == heads):
            raise call.error(factors.name, f"have one value, or one for each of {heads} heads", factors.shape)
        scale_strides[side] = [0, 0, *_byte_strides(factors, 2)]
    layout = [blocks, slots, heads, group_size.bit_length() - 1, *_byte_strides(key), *_byte_strides(value)]
    dtype = model.dtype if model else key.dtype if form.bits == 16 else HALVES[1]
    return Checked(
        heads,
        head_size,
        {"dtype": dtype, "format": form.variant, "head": f"d{head_size}"},
        {
            "keys": key,
            "values": value,
            "key_scales": k_scale or k_factors,
            "value_scales": v_scale or v_factors,
            "layout": [*layout, *scale_strides[0], *scale_strides[1]],
        },
    )


def checked_integers(call: Call, array: Array, *shape: Int) -> list[Int]:
    """Its two strides, and whether it is int64."""
    call.check_dtype(array, "int32", "int64")
    call.check_shape(array, shape)
    return [array.strides[0], array.strides[1] if len(shape) > 1 else 0, int(array.dtype == "int64")]

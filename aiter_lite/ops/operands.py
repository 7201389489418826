"""What the planners of `linear` and `moe` share: checking a weight, and describing operands as the C header does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import int4
from .arguments import IN, INT, OPTIONAL_IN, Kind
from .array import Array
from .fp8_weight import FP8, Fp8Weight, fp8_scale_axes
from .int4 import packed_shapes
from .int4_weight import Int4Weight
from .plan import Call
from .trace import Int, Sym

MOST_LENGTH = 1 << 29
WHOLE = 31  # a shift that gives every row, or every column, the same scale


def parts_of(weight: Any) -> tuple[Any, Any, Any, int, int]:
    """What an op is given of any weight: its data, its scales, its order of columns, K and the group size."""
    if isinstance(weight, Int4Weight):
        return weight.codes, weight.groups, weight.order, weight.shape[-1], weight.group_size
    return (weight.data, weight.scale, None, 0, 0) if isinstance(weight, Fp8Weight) else (weight, None, None, 0, 0)


def weight_parameters(name: str) -> dict[str, Kind]:
    """For the parts of a weight."""
    return {
        name: IN,
        f"{name}_scale": OPTIONAL_IN,
        f"{name}_order": OPTIONAL_IN,
        f"{name}_k": INT,
        f"{name}_group": INT,
    }


def layout(
    strides: Sequence[Int],
    scale_strides: Sequence[Int] = (),
    shifts: tuple[int, int] = (0, 0),
    dtype: str = "",
    e8m0: bool = False,
) -> list[Int]:
    """The AL_LAYOUT fields. Strides are those of the last axes."""
    return [*[0, 0, 0, *strides][-3:], *[0, 0, 0, *scale_strides][-3:], *shifts, int(dtype.endswith("fnuz")), int(e8m0)]


class Weight(NamedTuple):
    kind: str  # the variant's
    shape: tuple[Sym, ...]
    data: Array
    scale: Array | None
    order: Array | None
    layout: list[Int]


def checked_weight(call: Call, name: str, axes: Sequence[str], dtype: str) -> Weight:
    """`dtype` is that of a weight with no scales."""
    data, scale, order, k, group = (call.arguments[part] for part in weight_parameters(name))
    if len(data.shape) != len(axes):
        raise call.error(name, f"have shape [{', '.join(axes)}]", data.shape)
    shape = data.shape
    if scale is None:
        if data.dtype != dtype:
            wanted = f"have dtype {dtype}, as x has, or be an Fp8Weight, an Int4Weight or an Exl3Weight"
            raise call.error(name, wanted, data.dtype, TypeError)
        kind, fields = "dense", layout(data.broadcast_strides)
    elif data.dtype in FP8:
        call.check_dtype(scale, "float32")
        if (blocks := fp8_scale_axes(shape, scale.shape)) is None:
            raise call.error(scale.name, f"fit a weight of shape {shape}", f"shape {scale.shape}")
        strides: list[Int] = [*scale.broadcast_strides, *[0] * (len(shape) - len(scale.shape))]
        kind, fields = (
            "fp8",
            layout(data.broadcast_strides, strides, (7 * blocks[0], 7 if blocks[1] else WHOLE), data.dtype),
        )
    else:
        shape = (*shape[:-1], k)
        for array, own in zip((data, scale), packed_shapes(shape[-2], k, int(group)), strict=True):
            call.check_dtype(array, "int32")
            call.check_shape(array, (*shape[:-2], *own))
        if (
            data.strides[-1] != 1
            or scale.strides[-1] != 1
            or (scale.strides[-2] != int4.SCALE_ROWS and scale.shape[-2] > 1)
        ):
            raise call.error(name, "have contiguous rows and groups", f"strides {data.strides} and {scale.strides}")
        if order:
            call.check_dtype(order, "int32")
            call.check_shape(order, (*shape[:-2], k))
            if not order.contiguous:
                raise call.error(order.name, "be contiguous", f"strides {order.strides}")
        shifts = 0, int4.shift_of(int(group))
        kind, fields = "int4", layout(data.broadcast_strides, [*scale.strides[:-2], int4.SCALE_ROWS], shifts)
    if any(length > MOST_LENGTH for length in shape):
        raise call.error(name, f"have no axis longer than {MOST_LENGTH}", f"shape {shape}")
    return Weight(kind, shape, data, scale, order, fields)

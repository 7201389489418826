"""Quantising to int8, fp8 or fp4, with a scale for each row or for each group of columns: x is about out * scale.

The dtype of `out` picks the format. fp4 is `float4_e2m1fn_x2` or uint8, with two columns to a byte. A scale is fp32,
or e8m0 (a power of two in one byte) for fp4 and wherever `scale` has 1-byte elements.
"""

import math
import sys
from typing import Any

from ..arrays import dtypes
from ..arrays.device import Device
from ..jit.config import module_spec
from . import capture
from .arguments import FLAG, IN, INT, OPTION, OUT
from .array import Array
from .op import Op
from .plan import Call, target_of
from .rmsnorm import check_input
from .trace import Int, Sym

# As in csrc/include/aiter_lite/rmsnorm.h.
_FORMATS = {"int8": 0, "float8_e4m3fn": 1, "float8_e4m3fnuz": 2, "float4_e2m1fn_x2": 3, "uint8": 3}
_FP4 = 3
_FLOAT32, _E8M0, _E8M0_TILED = range(3)
_BYTE_SCALES = ("float8_e8m0fnu", "uint8")

GROUPING = {"group_size": INT, "shuffle_scale": FLAG}


def quantiser_arguments(
    call: Call, shape: tuple[Sym, ...], *, out: Array, scale: Array, group_size: Int, shuffle_scale: bool
) -> dict[str, Any]:
    """Checks the outputs for values of this shape, and names them as the C header does."""
    call.check_dtype(out, *_FORMATS)
    fp4 = _FORMATS[out.dtype] == _FP4
    call.check_dtype(scale, "float32", *(() if out.dtype == "int8" else _BYTE_SCALES))
    e8m0 = fp4 or scale.itemsize == 1
    sizes = (32, 64, 128) if e8m0 else (0, 32, 64, 128)
    group = next((size for size in sizes if group_size == size), None)
    if group is None:
        reason = " for fp4 output" if fp4 else " for e8m0 scales" if e8m0 else ""
        raise call.error("group_size", f"be one of {sizes}{reason}", group_size)
    *leading, n = shape
    if group and n % group:
        raise call.error("group_size", f"divide the row length {n}", group)
    call.check_shape(out, (*leading, n // 2 if fp4 else n))
    call.check_apart(scale)

    tiled = e8m0 and shuffle_scale and group == 32
    return {
        "out": out,
        "out_strides": out.strides,
        "format": _FORMATS[out.dtype],
        "scale": scale,
        "scale_strides": _scale_strides(
            call, scale, leading, n // group if group else None, e8m0, shuffle_scale, tiled
        ),
        "scale_format": _E8M0_TILED if tiled else _E8M0 if e8m0 else _FLOAT32,
        "group_size": group,
    }


def _scale_strides(
    call: Call, scale: Array, leading: list[Sym], groups: Sym | None, e8m0: bool, shuffled: bool, tiled: bool
) -> list[Int]:
    """A contiguous array is a flat buffer, of any shape that is large enough. Any other is taken at its word."""
    rows, per_row = math.prod(leading), 1 if groups is None else groups
    by_column = shuffled and groups is not None
    flat: list[Int] = [math.prod(leading[axis + 1 :]) * (1 if by_column else per_row) for axis in range(len(leading))]
    flat.append(rows if by_column else 1)
    element = 1 if e8m0 else 4
    if scale.contiguous:
        needed = ((rows + 31) // 32 * 32) * ((per_row + 7) // 8 * 8) if tiled else rows * per_row
        if scale.nbytes < needed * element:
            what = "bytes, in whole tiles of 32 rows by 8 groups" if tiled else "bytes" if e8m0 else "values"
            raise call.error(scale.name, f"hold at least {needed} {what}", f"shape {scale.shape} of {scale.dtype}")
        return flat

    per_token = groups is None and len(scale.shape) == len(leading)
    strides: list[Int] = [*scale.strides, *([0] if per_token else [])]
    if tiled or scale.itemsize != element or (by_column and strides != flat):
        raise call.error(
            scale.name, "be contiguous in this layout", f"shape {scale.shape} with strides {scale.strides}"
        )
    call.check_shape(scale, tuple(leading) if per_token else (*leading, per_row))
    return strides


def _plan(call: Call, *, x: Array, activation: str | None, **outputs: Any) -> None:
    check_input(call, x)
    shape = x.shape
    if activation not in (None, "silu"):
        raise call.error("activation", 'be None or "silu"', repr(activation))
    if activation:
        if shape[-1] % 2:
            raise call.error("x", "have rows of even length, gate and then up", f"shape {shape}")
        shape = (*shape[:-1], shape[-1] // 2)
    call.launch(
        module_spec("rmsnorm"),
        {"dtype": x.dtype, "output": "quant"},
        "al_quantize",
        rank=len(shape),
        shape=shape,
        **quantiser_arguments(call, shape, **outputs),
        input=x,
        input_strides=x.strides,
        silu_multiply=activation is not None,
    )


_quantize = Op("quantize", _plan, out=OUT, x=IN, scale=OUT, **GROUPING, activation=OPTION)


def quantize(
    out: Any,
    x: Any,
    scale: Any,
    *,
    group_size: int = 0,
    shuffle_scale: bool = False,
    activation: str | None = None,
    stream: Any = None,
) -> None:
    """Writes the codes of `x` to `out`, and their scales to `scale`.

    With activation="silu", each row of `x` is a gate half and then an up half, and silu(gate) * up is quantised.
    """
    _quantize.call(stream, out, x, scale, group_size, shuffle_scale, activation)


@capture.constant
def fp8_dtype(device: object) -> Any:
    """The fp8 flavour of a device's hardware: e4m3fnuz on gfx942, else e4m3fn. Either flavour works on any device.

    The result is a torch dtype for a torch.device, and a numpy one for a name such as "hip:0".
    """
    name = "float8_e4m3fnuz" if target_of(Device.parse(device)).arch.startswith("gfx94") else "float8_e4m3fn"
    return getattr(sys.modules["torch"], name) if type(device).__module__ == "torch" else dtypes.numpy_dtype(name)

"""Whether arrays share memory. The arrays here are not empty."""

import types
from typing import Any

import numpy as np

from .array import Array
from .trace import Int, Sym


def _axes(array: Array) -> list[tuple[Sym, Sym]]:
    """Each axis's length and absolute stride."""
    return [(length, abs(stride)) for length, stride in zip(array.shape, array.byte_strides, strict=True)]


def overlaps_itself(array: Array) -> bool:
    """True unless each axis steps over all of the finer ones, as in any slice or transpose of a dense array."""
    if array.contiguous:
        return False
    inside: Int = array.itemsize
    for length, stride in sorted(_axes(array), key=lambda axis: axis[1].value):  # any order that passes is a proof
        if not (stride >= inside) | (length == 1):
            return True
        inside = inside + (length - 1) * stride
    return False


def are_apart(a: Array, b: Array) -> bool:
    """Whether their address ranges do not meet: the usual case, and the cheapest to tell."""
    return bool((a.extent[1] - b.extent[0]).min(b.extent[1] - a.extent[0]) <= 0)


def are_same_view(a: Array, b: Array) -> bool:
    if a.itemsize != b.itemsize or a.shape != b.shape or a.pointer != b.pointer:
        return False
    return all(
        (mine == theirs) | (length == 1)
        for length, mine, theirs in zip(a.shape, a.byte_strides, b.byte_strides, strict=True)
    )


def share_elements(a: Array, b: Array) -> bool:
    """For arrays whose ranges meet. They may still interleave, as the slices of a fused QKV array do."""
    for _, period in _axes(a):
        if period > 0:
            gap = (b.extent[0] - a.extent[0]) % period
            if (gap >= _width(a, period)) & (gap + _width(b, period) <= period):
                return False
    try:
        stand_ins = _stand_in(a, 0), _stand_in(b, int(b.pointer - a.pointer))
        return np.shares_memory(*stand_ins, max_work=100_000)
    except np.exceptions.TooHardError:
        return True


def _width(array: Array, period: Sym) -> Int:
    """How far an array reaches within each period: axes that step by whole periods add nothing."""
    return sum(((length - 1) * stride * (stride % period != 0) for length, stride in _axes(array)), array.itemsize)


def _stand_in(array: Array, offset: int) -> np.ndarray[Any, Any]:
    """A numpy array of the same layout, never to be read. This pins the plan to that exact layout."""
    interface = {
        "version": 3,
        "typestr": f"|V{array.itemsize}",
        "data": ((1 << 62) + offset, True),
        "shape": tuple(map(int, array.shape)),
        "strides": tuple(map(int, array.byte_strides)),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))

"""What an op needs to know of an array."""

from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .device import CPU, Device
from .dlpack import UNORDERED, WRITABLE, Borrowed, Tensor

Host = np.ndarray[Any, Any]
Shape = tuple[int, ...]

MAX_RANK = 64  # as in numpy


class View(NamedTuple):
    pointer: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    device: Device
    writable: bool
    unordered: bool = False


def view(array: np.ndarray[Any, Any] | Borrowed) -> View:
    """The messages of its TypeError and ValueError follow an argument's name."""
    if isinstance(array, np.ndarray):
        name = dtypes.name_of(array.dtype)
        if not array.flags.aligned:
            raise ValueError(
                f"must be aligned to its {array.itemsize}-byte elements, got an unaligned address or stride"
            )
        return View(array.ctypes.data, name, array.itemsize, array.shape, array.strides, CPU, array.flags.writeable)

    tensor = Tensor.from_address(array.address)
    if (dtype := dtypes.FROM_DLPACK.get(triple := (tensor.code, tensor.bits, tensor.lanes))) is None:
        raise TypeError(f"must have a known dtype, got DLPack (code, bits, lanes) {triple}")
    if not 0 <= tensor.ndim <= MAX_RANK:
        raise ValueError(f"must have from 0 to {MAX_RANK} axes, got {tensor.ndim}")
    itemsize = dtypes.itemsize(dtype)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = (
        tuple(tensor.strides[axis] * itemsize for axis in range(tensor.ndim))
        if tensor.strides
        else compact(shape, itemsize)
    )
    device = Device.from_dlpack(tensor.device_type, tensor.device_id)
    flags = bool(array.flags & WRITABLE), bool(array.flags & UNORDERED)
    return View(tensor.data + tensor.byte_offset, dtype, itemsize, shape, strides, device, *flags)


def compact(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """From the first element to the lowest byte, and to one past the highest."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize

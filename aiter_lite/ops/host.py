"""Allocating and copying the arrays of any library, for preparing weights. They wait for the device."""

import ctypes
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import gpu_queries
from ..arrays import dtypes
from ..arrays.device import CPU, Device
from ..arrays.producers import finished
from ..arrays.view import Host, Shape, View, compact, extent, view
from .arguments import IN, OUT, Kind, blame, convert, producer_for


def _borrowed(owner: str, name: str, kind: Kind, array: Any) -> tuple[View, int, object]:
    """Its description, its stream, and what keeps the first valid."""
    stream, (borrowed,) = convert(owner, {name: kind}, None, [array])
    with blame(owner, name):
        return view(borrowed), stream, borrowed


def _settled(owner: str, name: str, kind: Kind, array: Any) -> tuple[View, object]:
    """Likewise, once its stream is idle."""
    at, stream, borrowed = _borrowed(owner, name, kind, array)
    if at.device != CPU:
        gpu_queries.synchronize(at.device, stream)
    return at, borrowed


def _copy(device: Device, *copies: tuple[int, int, int]) -> None:
    """Each is where to, where from and its bytes."""
    if device != CPU:
        gpu_queries.copy(device, (copy for copy in copies if copy[2]))
    elif len(copies) > 1 and sum(size for _, _, size in copies) > 1 << 24:  # the time goes on page faults
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(ctypes.memmove, *zip(*copies, strict=True)))
    else:
        for copy in copies:
            ctypes.memmove(*copy)


def _detached(array: Any) -> Any:
    return array.detach() if hasattr(array, "detach") else array


def described(owner: str, name: str, array: Any) -> tuple[Any, View]:
    """The array without any gradient, and what it is."""
    return (array := _detached(array)), _borrowed(owner, name, IN, array)[0]


def to_host(owner: str, name: str, array: Any) -> Host:
    """A numpy array is returned as it is. `owner` and `name` are for errors."""
    at, borrowed = _settled(owner, name, IN, _detached(array))
    if isinstance(borrowed, np.ndarray):
        return borrowed
    if 0 in at.shape:
        return np.empty(at.shape, dtypes.numpy_dtype(at.dtype))
    low, high = extent(at.shape, at.strides, at.itemsize)
    span = np.empty(high - low, np.uint8)
    _copy(at.device, (span.ctypes.data, at.pointer + low, span.size))
    return np.ndarray(at.shape, dtypes.numpy_dtype(at.dtype), span, -low, at.strides)


def _allocated(owner: str, like: Any, shape: Shape, dtype: str) -> tuple[Any, View]:
    producer = producer_for(like)
    assert producer
    with blame(owner, "the weight"):
        made = producer.empty(like, shape, dtype)
    at, _borrowed = _settled(owner, "the result", OUT, made)
    if at.dtype != dtype:
        raise TypeError(f"{owner}: the library of its arrays must hold {dtype}, but made {at.dtype}")
    return made, at


def allocate(owner: str, like: Any, shape: Shape, dtype: str, values: Host | None = None) -> Any:
    """An output of the library and device of `like`, as from Op.empty. Any `values` are contiguous."""
    made, at = _allocated(owner, like, shape, dtype)
    if values is not None:
        _copy(at.device, (at.pointer, values.ctypes.data, values.nbytes))
    return made


def from_host(owner: str, values: Host, like: Any) -> Any:
    """A contiguous array of the library and device of `like`."""
    values = np.ascontiguousarray(values)
    if isinstance(like, np.ndarray):
        return values
    return finished(allocate(owner, like, values.shape, values.dtype.name, values))


def joined(owner: str, name: str, arrays: Sequence[Any], shape: Shape) -> Any:
    """A new array like the first, with the elements of all in a row. They have one dtype, and fill it."""
    sources = [_borrowed(owner, name, IN, _detached(array)) for array in arrays]
    for device, stream in {(at.device, stream) for at, stream, _ in sources if at.device != CPU}:
        gpu_queries.synchronize(device, stream)
    made, to = _allocated(owner, arrays[0], shape, sources[0][0].dtype)
    copies, kept, end = [], [], to.pointer
    for array, (at, _, _) in zip(arrays, sources, strict=True):
        source, size = at.pointer, math.prod(at.shape) * at.itemsize
        if at.device != to.device or at.strides != compact(at.shape, at.itemsize):
            kept.append(np.ascontiguousarray(to_host(owner, name, array)))
            source = kept[-1].ctypes.data
        copies.append((end, source, size))
        end += size
    if end - to.pointer != math.prod(shape) * to.itemsize or any(at.dtype != to.dtype for at, _, _ in sources):
        raise ValueError(f"{owner}: the arrays of {name} must have one dtype, and fill the shape {shape}")
    _copy(to.device, *copies)
    return finished(made)

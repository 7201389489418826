"""Copies between numpy and any library's arrays, for preparing weights. They wait for the device."""

import ctypes
from typing import Any

import numpy as np

from ..arrays import dtypes
from ..arrays.device import CPU, Device
from ..arrays.producers import Fresh
from ..arrays.view import View, view
from . import queries
from .arguments import IN, OUT, Kind, blame, convert, producer_for

Host = np.ndarray[Any, Any]


def _settled(owner: str, name: str, kind: Kind, array: Any) -> tuple[View, object]:
    """Its description, once its stream is idle, and what keeps that valid."""
    stream, (borrowed,) = convert(owner, {name: kind}, None, [array])
    with blame(owner, name):
        described = view(borrowed)
    if described.device != CPU:
        queries.synchronize(described.device, stream)
    return described, borrowed


def _copy(device: Device, to: int, source: int, size: int) -> None:
    if device == CPU:
        ctypes.memmove(to, source, size)
    elif size:
        queries.copy(device, to, source, size)


def to_host(owner: str, name: str, array: Any) -> Host:
    """A numpy array is returned as it is. `owner` and `name` are for errors."""
    at, borrowed = _settled(owner, name, IN, array.detach() if hasattr(array, "detach") else array)
    if isinstance(borrowed, np.ndarray):
        return borrowed
    if 0 in at.shape:
        return np.empty(at.shape, dtypes.numpy_dtype(at.dtype))
    reaches = [(length - 1) * stride for length, stride in zip(at.shape, at.strides, strict=True)]
    before = -sum(min(reach, 0) for reach in reaches)
    span = np.empty(sum(map(abs, reaches)) + at.itemsize, np.uint8)
    _copy(at.device, span.ctypes.data, at.pointer - before, span.size)
    return np.ndarray(at.shape, dtypes.numpy_dtype(at.dtype), span, before, at.strides)


def from_host(owner: str, values: Host, like: Any) -> Any:
    """A contiguous array of the library and device of `like`."""
    values = np.ascontiguousarray(values)
    if isinstance(like, np.ndarray):
        return values
    producer = producer_for(like)
    assert producer
    with blame(owner, "the weight"):
        made = producer.empty(like, values.shape, values.dtype.name)
    at, _borrowed = _settled(owner, "the result", OUT, made)
    if at.dtype != values.dtype.name:
        raise TypeError(f"{owner}: the library of its arrays must hold {values.dtype.name}, but made {at.dtype}")
    _copy(at.device, at.pointer, values.ctypes.data, values.nbytes)
    return made.array if type(made) is Fresh else made

"""CuPy's arrays."""

import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import dtypes
from .device import Device, stream_handle
from .dlpack import WRITABLE, Borrowed, Tensor
from .producers import Lent, Producer
from .view import Shape


@functools.lru_cache(4096)
def _cupy_tensor(number: int, dtype: np.dtype[Any], shape: Shape, strides: Shape, kind: str) -> tuple[int, Tensor]:
    """One with a null pointer, after its address."""
    tensor = Tensor.of(0, Device(kind, number), dtypes.name_of(dtype), shape, strides)
    return ctypes.addressof(tensor), tensor


class CuPy(Producer):
    """Arrays are read by their attributes: for bfloat16, its own export takes three times as long."""

    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]
        self._current = self.cupy.cuda.get_current_stream
        self._kind = "hip" if self.cupy.cuda.runtime.is_hip else "cuda"
        self.lend = self._lend

    def current_stream(self, array: Any, device: Device) -> int:
        return int(self._current(device.number).ptr)

    def _lend(self, array: Any, stream: int | None) -> Lent:
        memory = array.data
        address, _ = _cupy_tensor(memory.device_id, array.dtype, array.shape, array.strides, self._kind)
        return address, memory.ptr, self._current(memory.device_id).ptr, WRITABLE

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed:
        _, model = _cupy_tensor(array.data.device_id, array.dtype, array.shape, array.strides, self._kind)
        return model.lent_at(array.data.ptr, array)

    @contextlib.contextmanager
    def allocating_for(self, like: Any, stream: Any) -> Iterator[None]:
        cuda, handle = self.cupy.cuda, stream_handle(stream)
        with like.device:
            if hasattr(cuda.Stream, "from_external"):  # from CuPy 14, which deprecates the other way
                stream = cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
            else:
                stream = cuda.ExternalStream(handle)
            with stream:
                yield

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return self._empty(like, shape, dtypes.numpy_dtype(dtype))

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return self._empty(like, shape, like.dtype)

    def empty_like(self, like: Any) -> Any:
        return self._empty(like, like.shape, like.dtype)

    def _empty(self, like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        if like.data.device_id == self.cupy.cuda.runtime.getDevice():
            return self.cupy.ndarray(shape, dtype)
        with like.device:
            return self.cupy.ndarray(shape, dtype)

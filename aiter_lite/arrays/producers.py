"""What differs between array libraries: how to borrow an array, which stream is current, and how to allocate."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from . import dlpack, dtypes, host_scratch
from .device import CPU, Device
from .dlpack import Borrowed, ExchangeApi, Tensor
from .view import Shape, View, view

# The call helper's quick way to an array. Given the array and the handle of an explicit stream, it returns a Tensor's
# address or an unversioned capsule, bytes to add to that tensor's pointer, the library's current stream, and the flags
# of a Borrowed. If it raises, the call takes the slow way.
Lent = tuple[object, int, int, int]
Lend = Callable[[Any, int | None], Lent]


class Producer:
    """Any library with __dlpack__. The messages of its exceptions follow an argument's name."""

    mutable = False  # whether an array may be written when its capsule does not say
    lend: Lend | None = None

    def device(self, array: Any) -> Device:
        return Device.from_dlpack(*array.__dlpack_device__())

    def is_anywhere(self, array: Any) -> bool:
        """Whether `device` is a mere guess, since the array has no memory."""
        return False

    def current_stream(self, array: Any, device: Device) -> int | None:
        """The stream that the library's own next operation would use; None if it does not say."""
        return None

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed | np.ndarray[Any, Any]:
        """`wait_on` is the launch's stream if the library has not named its own, and so must make this one wait."""
        if device == CPU:
            stream = None
        elif wait_on is None:
            stream = -1
        else:
            stream = wait_on or int(device.kind == "cuda")  # DLPack spells the default stream 1 on CUDA and 0 on ROCm
        try:
            capsule = array.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:
            capsule = array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
        return dlpack.from_capsule(capsule, mutable=self.mutable)

    def launching(self, array: Any, stream: int) -> None:
        """Called before an op uses the array on a GPU's stream."""

    def written(self, array: Any) -> None:
        """Called when an op has written to the array."""

    def allocating_for(self, like: Any, stream: Any) -> AbstractContextManager[Any]:
        """Makes `empty` take memory that is free for `stream`: a pool's blocks are free only for its own stream."""
        return contextlib.nullcontext()

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        """A contiguous array of the same library and device: the array itself, or a Fresh."""
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"is a {type(like).__name__}, which offers no way to allocate the result; pass out=")
        namespace = like.__array_namespace__()
        if not hasattr(namespace, dtype):
            raise TypeError(f"is a {type(like).__name__}, whose library cannot allocate a result of {dtype}; pass out=")
        return Fresh(namespace.empty(shape, dtype=getattr(namespace, dtype), device=like.device))

    def empty_as(self, like: Any, shape: Shape) -> Any:
        """Of the same dtype too."""
        return self.empty(like, shape, self._described(like).dtype)

    def scratch(self, like: Any, size: int) -> Any:
        """At least so many bytes on the same device, which no caller will see."""
        return self.empty(like, (size,), "uint8")

    def empty_like(self, like: Any) -> Any:
        described = self._described(like)
        return self.empty(like, described.shape, described.dtype)

    def _described(self, like: Any) -> View:
        device = self.device(like)
        silent = device != CPU and self.current_stream(like, device) is None
        return view(self.borrow(like, device, 0 if silent else None))


class Fresh:
    """An array that an op has just allocated. Nothing else has seen it, so it may be filled even if it is immutable."""

    def __init__(self, array: Any) -> None:
        self.array = array


def finished(output: Any) -> Any:
    """What the caller of an op gets."""
    return output.array if type(output) is Fresh else output


class Numpy(Producer):
    """Older numpy cannot export the types of ml_dtypes, so arrays are read directly."""

    def device(self, array: Any) -> Device:
        return CPU

    def borrow(self, array: np.ndarray[Any, Any], device: Device, wait_on: int | None) -> np.ndarray[Any, Any]:
        view(array)
        return np.asarray(array)

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return np.empty(shape, dtypes.numpy_dtype(dtype))

    def scratch(self, like: Any, size: int) -> Any:
        return host_scratch.take(size)

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return np.empty(shape, like.dtype)

    def empty_like(self, like: Any) -> Any:
        return np.empty(like.shape, like.dtype)


class Exchange(Producer):
    """A library with DLPack's C exchange API."""

    def __init__(self, api: ExchangeApi) -> None:
        self.api = api

    def device(self, array: Any) -> Device:
        return view(self.api.borrow(array)).device

    def current_stream(self, array: Any, device: Device) -> int | None:
        if self.api.stream:
            return self.api.current_stream(device)
        return None if hasattr(array, "__dlpack__") else 0

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed | np.ndarray[Any, Any]:
        return self.api.borrow(array) if wait_on is None else super().borrow(array, device, wait_on)

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        if not (self.api.allocate and self.api.wrap):
            return super().empty(like, shape, dtype)
        return self.api.empty(Tensor.of(0, self.device(like), dtype, shape, None))

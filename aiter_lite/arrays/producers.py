"""What differs between array libraries: how to borrow an array, which stream is current, and how to allocate.

A library is recognised by its array type, and reached through sys.modules, which holds it once such an array exists.
"""

import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from . import dlpack, dtypes
from .device import CPU, Device, is_recording, stream_handle
from .dlpack import UNORDERED, WRITABLE, Borrowed, ExchangeApi, Tensor
from .view import View, view

Shape = tuple[int, ...]

NEEDS_GRADIENT = "requires a gradient, which this op does not give; call it under torch.no_grad(), or detach"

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


class _Fresh(Producer):
    mutable = True

    @staticmethod
    def lend(fresh: Fresh, stream: int | None) -> Lent:
        if not isinstance(producer_of(type(fresh.array)), Jax):
            raise TypeError
        return Jax.lend(fresh.array, stream, WRITABLE)

    def device(self, array: Fresh) -> Device:
        return super().device(array.array)

    def borrow(self, array: Fresh, device: Device, wait_on: int | None) -> Borrowed:
        borrowed = super().borrow(array.array, device, wait_on)
        assert isinstance(borrowed, Borrowed)
        return borrowed._replace(flags=WRITABLE) if isinstance(producer_of(type(array.array)), Jax) else borrowed


class Numpy(Producer):
    """Older numpy cannot export the types of ml_dtypes, so arrays are read directly."""

    def device(self, array: Any) -> Device:
        return CPU

    def borrow(self, array: np.ndarray[Any, Any], device: Device, wait_on: int | None) -> np.ndarray[Any, Any]:
        view(array)
        return np.asarray(array)

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return np.empty(shape, dtypes.numpy_dtype(dtype))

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


class Torch(Producer):
    """Before 2.10 there is no exchange API, and the call helper reads tensors through `lend`."""

    # torch's Tensor, empty_like and contiguous_format, once a tensor has been seen: Op's short way to a result.
    plain: type | None = None
    allocate: Callable[..., Any]
    contiguous: object

    def __init__(self, api: ExchangeApi | None) -> None:
        self.api = api if api and api.view and api.stream else None
        self.torch = sys.modules["torch"]
        self.lend = self._lend
        Torch.allocate, Torch.contiguous = self.torch.empty_like, self.torch.contiguous_format
        Torch.plain = self.torch.Tensor

    def device(self, array: Any) -> Device:
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"must be on the CPU or a ROCm or CUDA GPU, got {array.device}")
        return CPU if array.is_cpu else Device("hip" if self.torch.version.hip else "cuda", array.device.index)

    def current_stream(self, array: Any, device: Device) -> int:
        return self.api.current_stream(device) if self.api else self._current_stream(array)

    def _current_stream(self, array: Any) -> int:
        return int(self.torch._C._cuda_getCurrentRawStream(array.get_device())) if array.is_cuda else 0

    def _lend(self, array: Any, stream: int | None) -> Lent:
        capsule = self.torch.utils.dlpack.to_dlpack(array.detach() if array.requires_grad else array)
        return capsule, 0, self._current_stream(array), WRITABLE

    def _check(self, array: Any) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ValueError(NEEDS_GRADIENT)
        if self.torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise ValueError("requires a forward-mode gradient, which this op does not give; detach it")
        if array.layout != self.torch.strided or array.is_nested:
            raise ValueError(f"must be a dense tensor, got {'a nested one' if array.is_nested else array.layout}")
        if array.is_neg() or array.is_conj():
            raise ValueError("must hold its values, got a lazy view; call resolve_neg() or resolve_conj()")

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed:
        self._check(array)
        if self.api:
            return self.api.borrow_view(array)
        return dlpack.from_capsule(self._lend(array, None)[0], mutable=True)

    def written(self, *arrays: Any) -> None:
        for array in arrays:
            if not array.is_inference():
                self.torch.autograd.graph.increment_version(array)

    def allocating_for(self, like: Any, stream: Any) -> AbstractContextManager[Any]:
        cuda, handle = self.torch.cuda, stream_handle(stream)
        if not like.is_cuda or handle == self._current_stream(like):
            return contextlib.nullcontext()
        if not isinstance(stream, cuda.Stream):
            stream = cuda.ExternalStream(handle, like.device) if handle else cuda.default_stream(like.device)
        return cuda.stream(stream)  # type: ignore[no-any-return]

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return like.new_empty(*(shape or [()]), dtype=getattr(self.torch, dtype))  # a tuple is slower to parse

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return like.new_empty(*(shape or [()]))

    def scratch(self, like: Any, size: int) -> Any:
        """numpy asks for huge pages, and torch does not."""
        return np.empty(size, np.uint8) if like.is_cpu else like.new_empty(size, dtype=self.torch.uint8)

    def empty_like(self, like: Any) -> Any:
        try:
            return self.torch.empty_like(like, memory_format=self.torch.contiguous_format)
        except RuntimeError:
            self._check(like)
            raise


class _Dispatching(Producer):
    """A torch subclass that computes its own values, such as a distributed tensor. Its pointer is no guide."""

    def device(self, array: Any) -> Device:
        raise ValueError(f"must hold data of its own, got a {type(array).__name__}")


class Symbolic(_Dispatching):
    """A tensor with which torch traces a program. An op is recorded, not run."""

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return like.new_empty(shape)

    def empty_like(self, like: Any) -> Any:
        return like.new_empty(like.shape)


@functools.lru_cache(4096)
def _cupy_tensor(number: int, dtype: np.dtype[Any], shape: Shape, strides: Shape, kind: str) -> tuple[int, Tensor]:
    """One with a null pointer, after its address."""
    if any(stride % dtype.itemsize for stride in strides):
        raise ValueError(f"must be aligned to its {dtype.itemsize}-byte elements, got strides {strides}")
    steps = [stride // dtype.itemsize for stride in strides]
    tensor = Tensor.of(0, Device(kind, number), dtypes.name_of(dtype), shape, steps)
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


@functools.lru_cache(1024)
def _jax_allocator(shape: Shape, dtype: str, device: Any, wide: bool) -> Callable[[], Any]:
    """Compiled, it is ten times as quick as jnp.empty, and runs even while a caller is being traced."""
    jax = sys.modules["jax"]
    make = functools.partial(getattr(jax.lax, "empty", jax.numpy.empty), shape, dtypes.numpy_dtype(dtype))
    return jax.jit(make, out_shardings=jax.sharding.SingleDeviceSharding(device)).lower().compile()  # type: ignore[no-any-return]


class Jax(Producer):
    """Immutable, whatever its capsules say, and silent about its streams."""

    @staticmethod
    def lend(array: Any, stream: int | None, flags: int = 0) -> Lent:
        """The export waits for the array. The quick way is for the default stream, on which nothing is captured."""
        if stream or is_recording():
            raise ValueError
        return array.__dlpack__(), 0, 0, flags | UNORDERED

    def device(self, array: Any) -> Device:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError("must hold data, got a JAX tracer; call the op outside jit, vmap and grad")
        if array.is_deleted():
            raise ValueError("must hold data, got a deleted JAX array")
        return super().device(array)

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed:
        borrowed = super().borrow(array, device, wait_on)
        assert isinstance(borrowed, Borrowed)
        return borrowed._replace(flags=0)

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        self.device(like)
        return Fresh(_jax_allocator(shape, dtype, like.device, sys.modules["jax"].config.jax_enable_x64)())

    def scratch(self, like: Any, size: int) -> Any:
        """Each new size would be a compile."""
        return np.empty(size, np.uint8) if self.device(like) == CPU else super().scratch(like, 1 << size.bit_length())

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return self.empty(like, shape, like.dtype.type.__name__)

    def empty_like(self, like: Any) -> Any:
        return self.empty_as(like, like.shape)


def _classify(array_type: type) -> Producer | None:
    """None if the type is no array."""
    libraries = {(base.__module__ or "").partition(".")[0] for base in array_type.__mro__}
    if issubclass(array_type, np.ndarray):
        return None if hasattr(array_type, "mask") else Numpy()  # a mask would be ignored
    if array_type is Fresh:
        return _Fresh()
    if isinstance(own := getattr(array_type, "_producer", None), Producer):
        return own
    api = ExchangeApi.of(array_type)
    exports = hasattr(array_type, "__dlpack__") and hasattr(array_type, "__dlpack_device__")
    if exports and "torch" in libraries:
        if array_type.__name__ in ("FakeTensor", "FunctionalTensor"):
            return Symbolic()
        plain = sys.modules["torch"].Tensor.__torch_dispatch__
        return Torch(api) if getattr(array_type, "__torch_dispatch__", plain) is plain else _Dispatching()
    if libraries & {"jax", "jaxlib"} and hasattr(array_type, "__dlpack__"):
        return Jax()
    if api and api.export:
        return Exchange(api)
    return None if not exports else CuPy() if "cupy" in libraries else Producer()


producer_of: Callable[[type], Producer | None] = functools.lru_cache(256)(_classify)

"""Arrays in GPU memory."""

import ctypes
import functools
import math
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..arrays import dlpack, dtypes
from ..arrays.device import CPU, DLPACK_CODES, Device
from ..arrays.dlpack import WRITABLE, Borrowed, Tensor
from ..arrays.producers import Lent, Producer
from ..arrays.view import Host, Shape, compact, extent
from . import copies
from .driver import driver
from .memory import Memory
from .streams import Event, Stream, as_stream, current_stream, refuse_in_capture, this_thread, use


class _Layout(NamedTuple):
    device: Device
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    nbytes: int
    tensor: Tensor  # with a null pointer
    address: int  # of `tensor`


@functools.lru_cache(4096)
def _layout(device: Device, dtype: np.dtype[Any], shape: Shape, strides: Shape | None = None) -> _Layout:
    if any(length < 0 for length in shape):
        raise ValueError(f"a shape must have no negative length, got {shape}")
    strides = compact(shape, dtype.itemsize) if strides is None else strides
    try:
        tensor = Tensor.of(0, device, dtypes.name_of(dtype), shape, strides)
    except (TypeError, ValueError) as error:
        raise type(error)(f"a device array {error}") from None
    return _Layout(device, dtype, shape, strides, math.prod(shape) * dtype.itemsize, tensor, ctypes.addressof(tensor))


def _integers(values: int | Iterable[int]) -> Shape:
    return tuple(map(operator.index, values if isinstance(values, Iterable) else [values]))


class DeviceArray:
    """A strided array on a GPU, from `to_device`, `empty` or an op. Views share its memory. Strides count bytes."""

    __slots__ = ("__weakref__", "_layout", "_memory", "pointer")

    def __init__(self, memory: Memory, pointer: int, layout: _Layout) -> None:
        self._memory, self.pointer, self._layout = memory, pointer, layout

    @property
    def device(self) -> Device:
        return self._layout.device

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def strides(self) -> Shape:
        return self._layout.strides

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._stand_in())

    def __repr__(self) -> str:
        return f"<aiter_lite.DeviceArray {self.dtype.name}{list(self.shape)} on {self.device}>"

    def __array__(self, dtype: object = None, copy: object = None) -> Host:
        raise TypeError(f"the array is on {self.device}; copy it to the host with aiter_lite.to_numpy")

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (to_numpy(self), str(self.device))

    # Views. numpy works each out on a stand-in.

    def _stand_in(self) -> Host:
        """A numpy array at the device address, which keeps this one alive. Reading it would crash."""
        interface = {
            "version": 3,
            "typestr": f"u{self.itemsize}" if self.itemsize <= 8 else "c16",
            "data": (self.pointer, False),
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self))

    def _like(self, view: Host, dtype: np.dtype[Any] | None = None) -> "DeviceArray":
        layout = _layout(self.device, self.dtype if dtype is None else dtype, view.shape, view.strides)
        return DeviceArray(self._memory, view.ctypes.data if view.size else self.pointer, layout)

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, bool) or not (part is ... or isinstance(part, int | np.integer | slice | None)):
                raise TypeError(f"an index must hold integers, slices, None or ..., got {type(part).__name__}")
        return self._like(self._stand_in()[parts if any(part is ... for part in parts) else (*parts, ...)])

    def __setitem__(self, index: Any, source: "DeviceArray | ArrayLike") -> None:
        self[index].copy_from(source)

    def reshape(self, *shape: int | Sequence[int]) -> "DeviceArray":
        """Always a view: a reshape that would need a copy is refused."""
        lengths = _integers(shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]
        lengths = np.broadcast_to(0, self.size).reshape(lengths).shape  # fills in a -1
        strides = copies.reshaped_strides(self.shape, self.strides, lengths, self.itemsize)
        if strides is None:
            raise ValueError(
                f"cannot view shape {self.shape} with strides {self.strides} as {lengths}; copy() it first"
            )
        return DeviceArray(self._memory, self.pointer, _layout(self.device, self.dtype, lengths, strides))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return self._like(self._stand_in().transpose(*axes))

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bytes as another dtype, by numpy's rules."""
        return self._like(self._stand_in().view(np.dtype(dtype)), np.dtype(dtype))

    def as_strided(
        self, shape: Iterable[int], strides: Iterable[int], *, offset: int = 0, dtype: DTypeLike | None = None
    ) -> "DeviceArray":
        """Any view within the same allocation. It starts `offset` bytes after this array's first element."""
        kind = self.dtype if dtype is None else np.dtype(dtype)
        layout = _layout(self.device, kind, _integers(shape), _integers(strides))
        view = DeviceArray(self._memory, self.pointer + operator.index(offset), layout)
        low, high = (address - self._memory.pointer for address in view._extent())
        if view.size and not 0 <= low <= high <= self._memory.nbytes:
            raise ValueError(f"a view must lie within bytes 0 to {self._memory.nbytes}, got {low} to {high}")
        return view

    def _extent(self) -> tuple[int, int]:
        low, high = extent(self.shape, self.strides, self.itemsize)
        return self.pointer + low, self.pointer + high

    # Copies

    def _stream(self) -> Stream:
        """The current one, which is about to use this array."""
        use(self._memory, (stream := current_stream(self.device)).handle)
        return stream

    def copy(self) -> "DeviceArray":
        """A contiguous copy on the same device."""
        return _allocate(_layout(self.device, self.dtype, self.shape)).copy_from(self)

    def copy_from(self, source: "DeviceArray | ArrayLike") -> Self:
        """Overwrites the elements, on the current stream. The source must have the same shape and dtype.

        A copy within the device can be captured in a graph. Any other is complete when this returns.
        """
        if not isinstance(source, DeviceArray):
            source = np.asarray(source)
        if source.dtype != self.dtype:
            raise TypeError(f"copy_from: source must have dtype {self.dtype}, got {source.dtype}")
        if source.shape != self.shape:
            raise ValueError(f"copy_from: source must have shape {self.shape}, got {source.shape}")
        if not self.size:
            return self
        to, stream = self._stand_in(), self._stream()
        if isinstance(source, DeviceArray) and source.device == self.device:
            if np.may_share_memory(to, source._stand_in()):
                source = source.copy()
            copies.copy(driver(self.device), to, source._stand_in(), source._stream().handle)
            return self
        refuse_in_capture("A copy from the host or another device")
        forwards = copies.forwards(self.strides)
        host, target = np.asarray(to_numpy(source)[forwards], order="C"), self[forwards]
        if target._stand_in().flags.c_contiguous:
            driver(self.device).copy(target.pointer, host.ctypes.data, host.nbytes, stream.handle)
        else:
            target.copy_from(to_device(host, self.device))
        stream.synchronize()
        return self

    def _to_host(self) -> Host:
        refuse_in_capture("A copy to the host")
        if not self.size:
            return np.empty(self.shape, self.dtype)
        low, high = self._extent()
        if high - low > 4 * self.nbytes + (1 << 24):  # mostly gaps
            return self.copy()._to_host()
        span, stream = np.empty(high - low, np.uint8), self._stream()
        driver(self.device).copy(span.ctypes.data, low, span.nbytes, stream.handle)
        stream.synchronize()
        return np.asarray(np.ndarray(self.shape, self.dtype, span, self.pointer - low, self.strides), order="C")

    # DLPack

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CODES[self.device.kind], self.device.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """`stream`, the consumer's, is made to wait for the current one."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on {self.device}; move it with aiter_lite.to_numpy or to_device")
        default = int(self.device.kind == "cuda")
        if stream is not None and (stream < -1 or stream in ((0,) if default else (1, 2))):
            raise ValueError(f"DLPack allows no stream {stream} on {self.device}")
        array, ours = self.copy() if copy else self, current_stream(self.device)
        use(array._memory, None)
        consumer = 0 if stream in (None, default) else stream
        # The default stream can take no part in a capture.
        if consumer not in (-1, ours.handle) and (consumer or this_thread.captured is None):
            event = Event(self.device).record(ours)
            driver(self.device)("StreamWaitEvent", consumer, event._handle, 0)
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(array._stand_in(), self.device, self.dtype.name, versioned=versioned, copied=bool(copy))


def _allocate(layout: _Layout) -> DeviceArray:
    memory = Memory(current_stream(layout.device).pool, layout.nbytes)
    return DeviceArray(memory, memory.pointer, layout)


def _lend(array: DeviceArray, stream: int | None) -> Lent:
    layout = array._layout
    current = current_stream(layout.device).handle
    use(array._memory, current if stream is None else stream)
    return layout.address, array.pointer, current, WRITABLE


class _Producer(Producer):
    lend = staticmethod(_lend)

    def device(self, array: DeviceArray) -> Device:
        return array.device

    def current_stream(self, array: DeviceArray, device: Device) -> int:
        return current_stream(device).handle

    def borrow(self, array: DeviceArray, device: Device, wait_on: int | None) -> Borrowed:
        return array._layout.tensor.lent_at(array.pointer, array)

    def launching(self, array: DeviceArray, stream: int) -> None:
        use(array._memory, stream)

    def allocating_for(self, like: DeviceArray, stream: Any) -> Stream:
        return as_stream(like.device, stream)

    def empty(self, like: DeviceArray, shape: Shape, dtype: str) -> DeviceArray:
        return _allocate(_layout(like.device, dtypes.numpy_dtype(dtype), tuple(shape)))

    def empty_as(self, like: DeviceArray, shape: Shape) -> DeviceArray:
        return _allocate(_layout(like._layout.device, like._layout.dtype, shape))

    def empty_like(self, like: DeviceArray) -> DeviceArray:
        layout = like._layout
        return _allocate(_layout(layout.device, layout.dtype, layout.shape))


DeviceArray._producer = _Producer()  # type: ignore[attr-defined]


def empty(shape: int | Iterable[int], dtype: DTypeLike, device: object) -> Any:
    """An uninitialised contiguous array: a DeviceArray, or on "cpu" a numpy array."""
    if (where := Device.parse(device)) == CPU:
        return np.empty(_integers(shape), dtype)
    return _allocate(_layout(where, np.dtype(dtype), _integers(shape)))


def zero_bytes(shape: Shape, device: object) -> Any:
    """Complete when this returns. The CPU's pages are cleared as they are first touched."""
    if Device.parse(device) == CPU:
        return np.zeros(shape, np.uint8)
    array: DeviceArray = empty(shape, np.uint8, device)
    refuse_in_capture("Making a cache")
    driver(array.device).clear(array.pointer, array.nbytes, (stream := array._stream()).handle)
    stream.synchronize()
    return array


def to_device(array: DeviceArray | ArrayLike, device: object) -> Any:
    """A contiguous copy on `device`: a DeviceArray, or on "cpu" a numpy array."""
    source = array if isinstance(array, DeviceArray) else np.asarray(array)
    if Device.parse(device) == CPU:
        return source._to_host() if isinstance(source, DeviceArray) else source.copy()
    return empty(source.shape, source.dtype, device).copy_from(source)


def to_numpy(array: DeviceArray | ArrayLike) -> Host:
    """Waits for the current stream, and copies the array to the host. A numpy array is returned as it is."""
    return array._to_host() if isinstance(array, DeviceArray) else np.asarray(array)

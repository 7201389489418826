"""DLPack's structures, and the two ways of borrowing a tensor: a capsule, and the C exchange API."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from typing import Any, NamedTuple

from . import dtypes
from .device import DLPACK_CODES, Device

VERSION = (1, 2)
_READ_ONLY, _COPIED = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @staticmethod
    def of(pointer: int, device: Device, dtype: str, shape: Sequence[int], strides: Sequence[int] | None) -> "Tensor":
        """`strides` count bytes; None means contiguous. The message of its ValueError follows an argument's name."""
        row, size = c_int64 * len(shape), dtypes.itemsize(dtype)
        if strides is not None:
            if len(strides) != len(shape) or any(s % size for s, n in zip(strides, shape, strict=True) if n > 1):
                raise ValueError(f"must be aligned to its {size}-byte elements on each axis, got strides {strides}")
            strides = [stride // size for stride in strides]
        where = (pointer, DLPACK_CODES[device.kind], device.number)
        return Tensor(
            *where, len(shape), *dtypes.TO_DLPACK[dtype], row(*shape), None if strides is None else row(*strides)
        )

    def lent_at(self, pointer: int, owner: object) -> "Borrowed":
        """A writable one of the same layout."""
        tensor = Tensor.from_buffer_copy(self)  # its shape and strides still belong to this one
        tensor.data = pointer
        return Borrowed(ctypes.addressof(tensor), WRITABLE, (tensor, self, owner))


class VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


WRITABLE = 1
UNORDERED = 2  # its library will not wait for the launch's stream, so the call must


class Borrowed(NamedTuple):
    """A tensor for the length of a call. The call helper reads the first two fields."""

    address: int  # of a Tensor
    flags: int
    owner: object  # keeps it alive


_capsule_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_TENSOR_OFFSET = VersionedTensor.tensor.offset


def _is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def _versioned(address: int, owner: object) -> Borrowed:
    managed = VersionedTensor.from_address(address)
    if managed.major != 1:
        raise ValueError(f"must be exported as DLPack version 1, got version {managed.major}")
    return Borrowed(address + _TENSOR_OFFSET, 0 if managed.flags & (_READ_ONLY | _COPIED) else WRITABLE, owner)


def from_capsule(capsule: object, *, mutable: bool) -> Borrowed:
    """The capsule keeps its name, and so frees the tensor when dropped. An unversioned one cannot say whether it may
    be written, so `mutable` does."""
    name = _capsule_name(capsule) if _is_capsule(capsule) else None
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise ValueError(f"must export an unused DLPack capsule, got {capsule!r}")
    if name == b"dltensor_versioned":
        return _versioned(_capsule_pointer(capsule, name), capsule)
    return Borrowed(_capsule_pointer(capsule, b"dltensor"), WRITABLE if mutable else 0, capsule)


def export(stand_in: Any, device: Device, dtype: str, *, versioned: bool, copied: bool) -> object:
    """A capsule for device memory, given a numpy array of its address and layout.

    numpy's capsule is relabelled, because its deleter is C: unlike a ctypes callback, it is safe in any thread, while
    an exception is pending and at exit.
    """
    capsule = stand_in.__dlpack__(max_version=VERSION) if versioned else stand_in.__dlpack__()
    address = from_capsule(capsule, mutable=True).address
    tensor = Tensor.from_address(address)
    tensor.device_type, tensor.device_id = DLPACK_CODES[device.kind], device.number
    tensor.code, tensor.bits, tensor.lanes = dtypes.TO_DLPACK[dtype]
    if versioned and copied:
        VersionedTensor.from_address(address - _TENSOR_OFFSET).flags |= _COPIED
    return capsule


_ErrorCallback = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)


class ExchangeApi(ctypes.Structure):
    """Any function may be null."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("older", c_void_p),
        ("allocate", PYFUNCTYPE(c_int, POINTER(Tensor), POINTER(c_void_p), c_void_p, _ErrorCallback)),
        ("export", PYFUNCTYPE(c_int, py_object, POINTER(c_void_p))),
        ("wrap", PYFUNCTYPE(c_int, c_void_p, POINTER(c_void_p))),
        ("view", PYFUNCTYPE(c_int, py_object, POINTER(Tensor))),
        ("stream", PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))),
    )

    @staticmethod
    def of(array_type: type) -> "ExchangeApi | None":
        capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
        address = _capsule_pointer(capsule, b"dlpack_exchange_api") if _is_capsule(capsule) else None
        while address and ExchangeApi.from_address(address).major != 1:
            address = ExchangeApi.from_address(address).older
        return ExchangeApi.from_address(address) if address else None

    def borrow_view(self, array: object) -> Borrowed:
        """The quickest way, but it brings no flags: only for a library whose arrays are all writable."""
        _check(self.view(array, tensor := Tensor()))
        return Borrowed(ctypes.addressof(tensor), WRITABLE, (tensor, array))

    def borrow(self, array: object) -> Borrowed:
        _check(self.export(array, address := c_void_p()))
        assert address.value
        if deleter := VersionedTensor.from_address(address.value).deleter:
            weakref.finalize(address, PYFUNCTYPE(None, c_void_p)(deleter), address.value)
        return _versioned(address.value, address)

    def current_stream(self, device: Device) -> int:
        _check(self.stream(DLPACK_CODES[device.kind], device.number, handle := c_void_p()))
        return handle.value or 0

    def empty(self, prototype: Tensor) -> Any:
        messages: list[bytes] = []
        if self.allocate(
            prototype, managed := c_void_p(), None, _ErrorCallback(lambda _, kind, text: messages.append(text))
        ):
            raise MemoryError(b"".join(messages).decode(errors="replace"))
        _check(self.wrap(managed, result := c_void_p()))
        array = ctypes.cast(result, py_object).value
        ctypes.pythonapi.Py_DecRef(result)
        return array


def _check(status: int) -> None:
    if status:  # normally ctypes has raised the producer's own exception by now
        raise BufferError("its DLPack exchange API failed")

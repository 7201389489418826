"""DLPack producers for arrays on an AMD GPU. They have an address and no memory, so any shape will do."""

import ctypes
import itertools
from typing import ClassVar

from aiter_lite.arrays import dlpack, dtypes
from aiter_lite.arrays.device import Device

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME = b"dltensor_versioned"
_addresses = itertools.count(1 << 52, 1 << 52)


class FakeArray:
    def __init__(self, *shape, dtype="bfloat16", device=0, strides=None):
        self.pointer, self.device = next(_addresses), device
        self.streams = []  # that each export was asked to make wait
        strides = strides and [stride * dtypes.itemsize(dtype) for stride in strides]
        tensor = dlpack.Tensor.of(self.pointer, Device("hip", device), dtype, shape, strides)
        self._managed = dlpack.VersionedTensor(major=1, tensor=tensor)

    def __dlpack_device__(self):
        return 10, self.device  # kDLROCM

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return _new_capsule(ctypes.addressof(self._managed), _NAME, None)


def _export(array, managed):
    managed[0] = ctypes.addressof(array._managed)
    return 0


def _current_stream(device_type, device, stream):
    stream[0] = FrameworkArray.current_streams.get(device, 0)
    return 0


_types = dict(dlpack.ExchangeApi._fields_)
_api = dlpack.ExchangeApi(major=1, export=_types["export"](_export), stream=_types["stream"](_current_stream))
_API_NAME = b"dlpack_exchange_api"


class FrameworkArray(FakeArray):
    """Of a library that, like torch, has a current stream for each device, and tells it through the exchange API."""

    current_streams: ClassVar = {}
    __dlpack_c_exchange_api__ = _new_capsule(ctypes.addressof(_api), _API_NAME, None)

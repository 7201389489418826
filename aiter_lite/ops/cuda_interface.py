"""Arrays that offer only __cuda_array_interface__. It does not name the device, so the runtimes are asked."""

import ctypes
import operator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .. import gpu_queries
from ..arrays import dtypes
from ..arrays.device import Device
from ..arrays.dlpack import WRITABLE, Borrowed, Tensor
from ..arrays.producers import Producer
from ..arrays.view import Shape
from ..jit.runtimes import visible_gpus


def _read(array: Any) -> dict[str, Any]:
    interface: dict[str, Any] = array.__cuda_array_interface__
    if lacking := {"data", "shape", "typestr"} - set(interface):
        raise ValueError(f"must have a whole __cuda_array_interface__, got one without {', '.join(sorted(lacking))}")
    if interface.get("mask") is not None:
        raise ValueError("must have no mask, got a masked array")
    return interface


def _dtype(array: Any, interface: dict[str, Any]) -> str:
    dtype = np.dtype(interface["typestr"])
    own = getattr(array, "dtype", None)
    if isinstance(own, np.dtype) and own.str == interface["typestr"]:  # the text cannot spell bfloat16 or an fp8 type
        dtype = own
    return dtypes.name_of(dtype)


class CudaInterface(Producer):
    def device(self, array: Any) -> Device:
        if pointer := _read(array)["data"][0]:
            return gpu_queries.device_of(operator.index(pointer))
        if not (gpus := visible_gpus()):
            raise ValueError("must be on a GPU, got __cuda_array_interface__ in a process that sees none")
        return Device.parse(next(iter(gpus)))

    def is_anywhere(self, array: Any) -> bool:
        return not _read(array)["data"][0]

    def current_stream(self, array: Any, device: Device) -> int:
        stream = operator.index(_read(array).get("stream") or 0)
        return 0 if stream == 1 else stream  # its spelling of the default stream

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed:
        interface = _read(array)
        dtype, (pointer, read_only) = _dtype(array, interface), interface["data"]
        tensor = Tensor.of(pointer or 0, device, dtype, interface["shape"], interface.get("strides"))
        return Borrowed(ctypes.addressof(tensor), 0 if read_only else WRITABLE, (tensor, array))

    def allocating_for(self, like: Any, stream: Any) -> AbstractContextManager[Any]:
        from ..gpu.streams import as_stream

        return as_stream(self.device(like), stream)

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        """The protocol has no way to allocate, so results are this library's device arrays."""
        from ..gpu import empty

        return empty(shape, dtypes.numpy_dtype(dtype), self.device(like))


CUDA_INTERFACE = CudaInterface()

"""One GPU, through hip-python or cuda-bindings. This is the only file of the package that tells them apart."""

import functools
import importlib
import os
from typing import Any, ClassVar, NamedTuple

from ..arrays.device import Device
from ..errors import AiterLiteError, LaunchError
from ..jit.runtimes import runtime

_OUT_OF_MEMORY = 2  # for both vendors


class Rows(NamedTuple):
    pointer: int
    pitch: int  # bytes


class Driver:
    """Functions go by their CUDA driver names, less the prefix. The device is current only during a call."""

    api: Any
    prefix: str
    renamed: ClassVar[dict[str, str]] = {}
    relaxed_capture: Any

    def __init__(self, device: Device) -> None:
        if device.number >= (count := runtime(device.kind).device_count()):
            raise ValueError(f"there is no device {device}: the runtime sees {count}")
        self.device = device

    def __call__(self, name: str, *arguments: object) -> Any:
        saved = self._enter()
        try:
            return self._call(name, *arguments)
        finally:
            self._leave(saved)

    def _call(self, name: str, *arguments: object) -> Any:
        function = self.prefix + self.renamed.get(name, name)
        status, *results = getattr(self.api, function)(*arguments)
        if status := int(status):
            self._clear_error()
            error = MemoryError if status == _OUT_OF_MEMORY else LaunchError
            raise error(f"{function} failed on {self.device}: {runtime(self.device.kind)._text(status)} ({status})")
        return results[0] if results else None

    def _enter(self) -> Any:
        raise NotImplementedError

    def _leave(self, saved: Any) -> None:
        raise NotImplementedError

    def _clear_error(self) -> None:
        """So that a framework in the process does not take our failure for its own."""

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        """Either address may be the host's."""
        raise NotImplementedError

    def clear(self, to: int, nbytes: int, stream: int) -> None:
        self("MemsetD8Async", to, 0, nbytes, stream)

    def copy_rows(self, to: Rows, source: Rows, width: int, height: int, stream: int) -> None:
        """Within the device. `width` is in bytes."""
        raise NotImplementedError


def _bindings(module: str, device: Device) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AiterLiteError(
            f"arrays, streams and graphs on {device} need an extra: pip install 'aiter-lite[{device.kind}]' ({error})"
        ) from None


class _Hip(Driver):
    prefix = "hip"
    _steered = False
    renamed: ClassVar = {
        "MemAlloc": "Malloc",
        "MemFree": "Free",
        "MemsetD8Async": "MemsetAsync",
        "CtxSynchronize": "DeviceSynchronize",
        "StreamCreate": "StreamCreateWithFlags",
        "EventCreate": "EventCreateWithFlags",
        "GraphInstantiate": "GraphInstantiateWithFlags",
    }

    def __init__(self, device: Device) -> None:
        self.api = _bindings("rocm.bindings.hip", device)
        self.relaxed_capture = self.api.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        super().__init__(device)
        # hip-python looks for the runtime at its first call, and by itself could load a second copy beside ours.
        paths: Any = importlib.import_module("rocm.bindings.util.paths")
        search, ours = paths.get_library_path, os.fsencode(runtime("hip").library._name)
        asked = []

        def find(name: str, *rest: object) -> Any:
            asked.append(name)
            return ours if name == "amdhip64" else search(name, *rest)

        paths.get_library_path = find
        try:
            self._call("GetDevice")
        finally:
            paths.get_library_path = search
        _Hip._steered |= "amdhip64" in asked
        if not _Hip._steered:  # it had chosen already
            with open("/proc/self/maps", errors="surrogateescape") as maps:
                copies = sorted({line[line.index("/") :].strip() for line in maps if "/libamdhip64" in line})
            if len(copies) > 1:
                raise LaunchError(
                    f"this process holds two HIP runtimes, {' and '.join(copies)}, and hip-python may be using either; "
                    "make the first call of aiter_lite's device arrays before the first call of hip-python"
                )

    def _enter(self) -> int:
        if (current := int(self._call("GetDevice"))) != self.device.number:
            self._call("SetDevice", self.device.number)
        return current

    def _leave(self, saved: int) -> None:
        if saved != self.device.number:
            self._call("SetDevice", saved)

    def _clear_error(self) -> None:
        self.api.hipGetLastError()

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self("MemcpyAsync", to, source, nbytes, self.api.hipMemcpyKind.hipMemcpyDefault, stream)

    def copy_rows(self, to: Rows, source: Rows, width: int, height: int, stream: int) -> None:
        self("Memcpy2DAsync", *to, *source, width, height, self.api.hipMemcpyKind.hipMemcpyDeviceToDevice, stream)


class _Cuda(Driver):
    prefix = "cu"

    def __init__(self, device: Device) -> None:
        self.api = _bindings("cuda.bindings.driver", device)
        self.relaxed_capture = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        super().__init__(device)
        self._context = self._call("DevicePrimaryCtxRetain", device.number)

    def _enter(self) -> None:
        self._call("CtxPushCurrent", self._context)

    def _leave(self, saved: None) -> None:
        self._call("CtxPopCurrent")

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self("MemcpyAsync", to, source, nbytes, stream)

    def copy_rows(self, to: Rows, source: Rows, width: int, height: int, stream: int) -> None:
        rows = self.api.CUDA_MEMCPY2D()
        rows.dstMemoryType = rows.srcMemoryType = self.api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        rows.dstDevice, rows.dstPitch = to
        rows.srcDevice, rows.srcPitch = source
        rows.WidthInBytes, rows.Height = width, height
        self("Memcpy2DAsync", rows, stream)


@functools.cache
def driver(device: Device) -> Driver:
    return _Hip(device) if device.kind == "hip" else _Cuda(device)

"""The few questions that a call must ask of the GPU runtime about other libraries' pointers and streams."""

import contextlib
from collections.abc import Iterable, Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

from .arrays.device import Device
from .errors import LaunchError
from .jit.runtimes import runtime

_DEVICE_ORDINAL = 9  # a pointer attribute, for both vendors
_PREFIX = {"cuda": "cu", "hip": "hip"}
_vendors = ["cuda", "hip"]  # the last to answer comes first, since looking for an absent runtime is slow
_contexts: dict[int, c_void_p] = {}


def _call(device: Device, name: str, *arguments: object) -> None:
    runtime(device.kind)._call(_PREFIX[device.kind] + name, *arguments)


@contextlib.contextmanager
def _entered(device: Device) -> Iterator[None]:
    """The default stream's handle means that of the current device."""
    call, saved = runtime(device.kind)._call, c_int()
    if device.kind == "hip":
        call("hipGetDevice", byref(saved))
        call("hipSetDevice", device.number)
    else:
        if device.number not in _contexts:
            call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device.number)
            _contexts[device.number] = context
        call("cuCtxPushCurrent_v2", _contexts[device.number])
    try:
        yield
    finally:
        call(*(("hipSetDevice", saved) if device.kind == "hip" else ("cuCtxPopCurrent_v2", byref(c_void_p()))))


def synchronize(device: Device, stream: int) -> None:
    with _entered(device):
        _call(device, "StreamSynchronize", c_void_p(stream))


def copy(device: Device, copies: Iterable[tuple[int, int, int]]) -> None:
    """Each is where to, where from and its bytes. Either address may be the host's. They are done when this returns."""
    by_address = [4] * (device.kind == "hip")  # hipMemcpyDefault
    with _entered(device):
        for to, source, size in copies:
            _call(device, "Memcpy", c_void_p(to), c_void_p(source), c_size_t(size), *by_address)
        _call(device, "StreamSynchronize", None)


def is_capturing(device: Device, stream: int) -> bool:
    if not stream:
        return False
    with _entered(device):
        _call(device, "StreamIsCapturing", c_void_p(stream), byref(state := c_int()))
    return bool(state.value)


@contextlib.contextmanager
def outside_capture_rules(device: Device) -> Iterator[None]:
    """Lets this thread allocate while a framework captures a graph, which would otherwise break the graph."""
    name, mode = "ThreadExchangeStreamCaptureMode", c_int(2)  # relaxed
    with _entered(device):
        _call(device, name, byref(mode))  # hip-python's binding drops the argument
        try:
            yield
        finally:
            _call(device, name, byref(mode))


def device_of(pointer: int) -> Device:
    global _vendors
    for vendor in _vendors:
        try:
            library = runtime(vendor).library
        except LaunchError:
            continue
        ask = library[f"{_PREFIX[vendor]}PointerGetAttribute"]
        if not ask(byref(number := c_int()), _DEVICE_ORDINAL, c_void_p(pointer)) and number.value >= 0:
            _vendors = sorted(_vendors, key=vendor.__ne__)
            return Device(vendor, number.value)
        if vendor == "hip":
            library.hipGetLastError()  # or a framework would take the failure for its own
    raise ValueError(f"must point to the memory of a ROCm or CUDA GPU, got {pointer:#x}")

"""Where an array lives, and which stream a call runs on."""

import numbers
import re
import sys
import threading
from typing import Any, NamedTuple

# Pinned memory (3, 11) is the CPU's, and managed memory (13) the GPU's.
_KINDS = {1: "cpu", 3: "cpu", 11: "cpu", 2: "cuda", 13: "cuda", 10: "hip"}
DLPACK_CODES = {"cpu": 1, "cuda": 2, "hip": 10}


class Device(NamedTuple):
    kind: str  # "cpu", "cuda" or "hip"
    number: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.number}"

    @staticmethod
    def from_dlpack(code: int, number: int) -> "Device":
        if code not in _KINDS:
            raise ValueError(f"must be on the CPU or a ROCm or CUDA GPU, got DLPack device type {int(code)}")
        return CPU if _KINDS[code] == "cpu" else Device(_KINDS[code], int(number))

    @staticmethod
    def parse(name: object) -> "Device":
        """From "cpu", "hip:0", "cuda" and so on, or anything that prints as one, such as a torch.device."""
        if not (match := re.fullmatch(r"cpu(?::0)?|(cuda|hip)(?::(\d+))?", str(name))):
            raise ValueError(f'device must be "cpu", "hip:N" or "cuda:N", got {name!r}')
        if not match[1]:
            return CPU
        is_rocm = type(name).__module__ == "torch" and sys.modules["torch"].version.hip  # it calls its GPUs cuda
        return Device("hip" if is_rocm else match[1], int(match[2] or 0))


CPU = Device("cpu")


class _Recording(threading.local):
    active = False  # whether this thread is capturing a Graph of this library


recording = _Recording()


def stream_handle(stream: Any) -> int:
    """From a raw handle, or a stream object of torch, CuPy, hip-python, cuda-bindings or this library."""
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif type(stream) is not bool and (
        isinstance(stream, numbers.Integral) or (hasattr(stream, "__int__") and not hasattr(stream, "__float__"))
    ):
        handle = stream
    else:
        raise TypeError(f"must be a stream or its handle, got {type(stream).__name__}")
    if not 0 <= (handle := int(handle)) < 1 << 63:
        raise ValueError(f"must be a stream or its handle, got {handle}")
    return handle

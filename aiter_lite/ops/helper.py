"""The Python side of the call helper, csrc/helper."""

import ctypes
import sys
import threading

import numpy as np

from ..arrays.device import stream_handle
from ..arrays.dlpack import Borrowed
from ..arrays.of_torch import Torch
from ..arrays.producers import Numpy, Producer
from ..errors import AiterLiteError
from ..jit import targets
from ..jit.config import helper_spec
from ..jit.loader import Library, Request

# As Kind in csrc/helper/call.h.
_NUMPY, _TORCH, INTEGER, REAL, OPTION, _LENT = range(1, 7)


class _Simulation(threading.local):
    target: str | None = None  # interned, as the helper keys plans on its address


simulation = _Simulation()
MAX_KINDS = 1024
_kinds: dict[type, tuple[object, ...]] = {}  # never evicted: the helper borrows the entries
_library: Library | None = None


def request() -> Request:
    return Request(helper_spec(), {}, targets.host())


def learn(value_type: type, kind: int | Producer) -> None:
    """Lets the helper read values of this type by itself from now on, if it can."""
    if value_type in _kinds or len(_kinds) >= MAX_KINDS:
        return
    if isinstance(kind, int):
        entry: tuple[object, ...] = (kind,)
    elif isinstance(kind, Numpy):
        entry = (_NUMPY,)
    elif isinstance(kind, Torch):
        torch, api, written = kind.torch, ctypes.addressof(kind.api) if kind.api else 0, kind.written
        bump = torch._C._increment_version if api else lambda tensors: written(*tensors)
        entry = (_TORCH, kind.lend, api, torch.is_grad_enabled, bump, torch.autograd.forward_ad)
    elif kind.lend:
        entry = (_LENT, kind.lend)
    else:
        return
    _kinds.setdefault(value_type, entry)


def start(library: Library) -> None:
    global _library
    if _library is None:
        if "t" in sys.abiflags:
            raise AiterLiteError("free-threaded Python is not supported")
        names = map(sys.intern, ("target", "requires_grad", "is_neg", "_current_level"))
        library.dll.al_helper_start(ctypes.py_object((np.ndarray, Borrowed, _kinds, stream_handle, simulation, *names)))
        _library = library


def is_started() -> bool:
    return _library is not None


def bind(op: object, plans: object) -> None:
    """Replaces op.dispatch and op.dispatch_new with the helper's functions."""
    assert _library
    _library.dll.al_helper_bind(ctypes.py_object((op, plans)))

"""Which library an array is of.

One is recognised by its array type, and reached through sys.modules, which holds it once such an array exists.
"""

import functools
import numbers
import sys
from collections.abc import Callable

import numpy as np

from .device import Device
from .dlpack import WRITABLE, Borrowed, ExchangeApi
from .of_cupy import CuPy
from .of_jax import Jax
from .of_torch import Dispatching, Symbolic, Torch
from .producers import Exchange, Fresh, Lent, Numpy, Producer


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


def _classify(array_type: type) -> Producer | None:
    """None if the type is no array."""
    if issubclass(array_type, numbers.Number | np.generic):
        return None  # numpy's scalars export DLPack, but the call helper reads all values of a type in one way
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
        return Torch(api) if getattr(array_type, "__torch_dispatch__", plain) is plain else Dispatching()
    if libraries & {"jax", "jaxlib"} and hasattr(array_type, "__dlpack__"):
        return Jax()
    if api and api.export:
        return Exchange(api)
    return None if not exports else CuPy() if "cupy" in libraries else Producer()


producer_of: Callable[[type], Producer | None] = functools.lru_cache(256)(_classify)

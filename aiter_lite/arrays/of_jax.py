"""JAX's arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import dtypes, host_scratch
from .device import CPU, DLPACK_CODES, Device, recording
from .dlpack import UNORDERED, Borrowed
from .producers import Fresh, Lent, Producer
from .view import Shape

_DEFAULT_STREAMS = {DLPACK_CODES["cuda"]: 1, DLPACK_CODES["hip"]: 0}  # as DLPack spells them


@functools.lru_cache(1024)
def _jax_allocator(shape: Shape, dtype: str, device: Any, wide: bool) -> Callable[[], Any]:
    """Compiled, it is ten times as quick as jnp.empty, and runs even while a caller is being traced."""
    jax = sys.modules["jax"]
    make = functools.partial(jax.lax.empty, shape, dtypes.numpy_dtype(dtype))
    return jax.jit(make, out_shardings=jax.sharding.make_single_device_sharding(device)).lower().compile()  # type: ignore[no-any-return]


class Jax(Producer):
    """Immutable, whatever its capsules say, and silent about its streams."""

    @staticmethod
    def lend(array: Any, stream: int | None, flags: int = 0) -> Lent:
        """The quick way is for the default stream, on which nothing is captured. The export makes that wait."""
        if stream or recording.active:
            raise ValueError
        return array.__dlpack__(stream=_DEFAULT_STREAMS.get(array.__dlpack_device__()[0])), 0, 0, flags | UNORDERED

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
        return host_scratch.take(size) if self.device(like) == CPU else super().scratch(like, 1 << size.bit_length())

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return self.empty(like, shape, like.dtype.type.__name__)

    def empty_like(self, like: Any) -> Any:
        return self.empty_as(like, like.shape)

"""torch's tensors: real ones, and those with which it traces."""

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from . import dlpack, host_scratch
from .device import CPU, Device, stream_handle
from .dlpack import WRITABLE, Borrowed, ExchangeApi
from .producers import Lent, Producer
from .view import Shape

NEEDS_GRADIENT = "requires a gradient, which this op does not give; call it under torch.no_grad(), or detach"


class Torch(Producer):
    """Before 2.10 there is no exchange API, and the call helper reads tensors through `lend`."""

    # torch's Tensor, empty_like and contiguous_format, once a tensor has been seen: Op's short way to a result.
    plain: type | None = None
    allocate: Callable[..., Any]
    contiguous: object

    def __init__(self, api: ExchangeApi | None) -> None:
        self.api = api if api and api.view and api.stream else None
        self.torch = sys.modules["torch"]
        self.lend = self._lend
        Torch.allocate, Torch.contiguous = self.torch.empty_like, self.torch.contiguous_format
        Torch.plain = self.torch.Tensor

    def device(self, array: Any) -> Device:
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"must be on the CPU or a ROCm or CUDA GPU, got {array.device}")
        return CPU if array.is_cpu else Device("hip" if self.torch.version.hip else "cuda", array.device.index)

    def current_stream(self, array: Any, device: Device) -> int:
        return self.api.current_stream(device) if self.api else self._current_stream(array)

    def _current_stream(self, array: Any) -> int:
        return int(self.torch._C._cuda_getCurrentRawStream(array.get_device())) if array.is_cuda else 0

    def _lend(self, array: Any, stream: int | None) -> Lent:
        capsule = self.torch.utils.dlpack.to_dlpack(array.detach() if array.requires_grad else array)
        return capsule, 0, self._current_stream(array), WRITABLE

    def _check(self, array: Any) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ValueError(NEEDS_GRADIENT)
        if self.torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise ValueError("requires a forward-mode gradient, which this op does not give; detach it")
        if array.layout != self.torch.strided or array.is_nested:
            raise ValueError(f"must be a dense tensor, got {'a nested one' if array.is_nested else array.layout}")
        if array.is_neg() or array.is_conj():
            raise ValueError("must hold its values, got a lazy view; call resolve_neg() or resolve_conj()")

    def borrow(self, array: Any, device: Device, wait_on: int | None) -> Borrowed:
        self._check(array)
        if self.api:
            return self.api.borrow_view(array)
        return dlpack.from_capsule(self._lend(array, None)[0], mutable=True)

    def written(self, *arrays: Any) -> None:
        for array in arrays:
            if not array.is_inference():
                self.torch.autograd.graph.increment_version(array)

    def allocating_for(self, like: Any, stream: Any) -> AbstractContextManager[Any]:
        cuda, handle = self.torch.cuda, stream_handle(stream)
        if not like.is_cuda or handle == self._current_stream(like):
            return contextlib.nullcontext()
        if not isinstance(stream, cuda.Stream):
            stream = cuda.ExternalStream(handle, like.device) if handle else cuda.default_stream(like.device)
        return cuda.stream(stream)  # type: ignore[no-any-return]

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return like.new_empty(*(shape or [()]), dtype=getattr(self.torch, dtype))  # a tuple is slower to parse

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return like.new_empty(*(shape or [()]))

    def scratch(self, like: Any, size: int) -> Any:
        return host_scratch.take(size) if like.is_cpu else like.new_empty(size, dtype=self.torch.uint8)

    def empty_like(self, like: Any) -> Any:
        try:
            return self.torch.empty_like(like, memory_format=self.torch.contiguous_format)
        except RuntimeError:
            self._check(like)
            raise


class Dispatching(Producer):
    """A torch subclass that computes its own values, such as a distributed tensor. Its pointer is no guide."""

    def device(self, array: Any) -> Device:
        raise ValueError(f"must hold data of its own, got a {type(array).__name__}")


class Symbolic(Dispatching):
    """A tensor with which torch traces a program. An op is recorded, not run."""

    def empty(self, like: Any, shape: Shape, dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def empty_as(self, like: Any, shape: Shape) -> Any:
        return like.new_empty(shape)

    def empty_like(self, like: Any) -> Any:
        return like.new_empty(like.shape)

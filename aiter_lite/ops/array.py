"""An array argument as an op's checks see it."""

import copy
import functools
import math

from ..arrays.view import View
from .trace import Int, Sym, Trace


class Array:
    """The pointer, lengths and strides are traced; the dtype, rank and device are fixed for a plan."""

    def __init__(self, name: str, view: View, trace: Trace) -> None:
        self.name, self.trace = name, trace
        self.dtype, self.itemsize, self.device = view.dtype, view.itemsize, view.device
        self.writable, self.unordered = view.writable, view.unordered
        self.pointer = trace.input(view.pointer)
        self.shape = tuple(map(trace.input, view.shape))
        self.byte_strides = tuple(map(trace.input, view.strides))

    def after(self, size: Int, dtype: str = "") -> "Array":
        """With its pointer so many bytes further on. Only to pass to a function."""
        moved = copy.copy(self)
        moved.pointer, moved.dtype = self.pointer + size, dtype or self.dtype
        return moved

    @property
    def strides(self) -> tuple[Sym, ...]:
        return tuple(stride // self.itemsize for stride in self.byte_strides)

    @property
    def broadcast_strides(self) -> list[Sym]:
        """Zero along an axis of one element."""
        return [stride * (length != 1) for length, stride in zip(self.shape, self.strides, strict=True)]

    @functools.cached_property
    def size(self) -> Sym:
        return self.trace.sym(math.prod(reversed(self.shape)))

    @property
    def nbytes(self) -> Sym:
        return self.size * self.itemsize

    @functools.cached_property
    def contiguous(self) -> bool:
        inside: Int = 1
        for length, stride in zip(reversed(self.shape), reversed(self.byte_strides), strict=True):
            if not (stride == inside * self.itemsize or length == 1):
                return not self.size
            inside = inside * length
        return True

    @functools.cached_property
    def extent(self) -> tuple[Sym, Sym]:
        """The lowest address that it covers, and one past the highest."""
        if self.contiguous:
            return self.pointer, self.pointer + self.nbytes
        low, high = self.pointer, self.pointer + self.itemsize
        for length, stride in zip(self.shape, self.byte_strides, strict=True):
            reach = (length - 1) * stride
            low, high = low + reach.min(0), high + reach.max(0)
        return low, high

"""The repack module, which makes the packed form of 4-bit weights where their arrays live."""

import functools
from typing import Any, NamedTuple

from . import int4
from .module import Module, load_module


class Matrix(NamedTuple):
    """An array of any library, or its transpose. Strides count elements."""

    array: Any
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def T(self) -> "Matrix":
        return Matrix(self.array, self.shape[::-1], self.strides[::-1])


class Nibbles(NamedTuple):
    """A matrix of 4-bit values. A word holds 8 columns, or 8 rows if they go `down`."""

    words: Matrix
    down: bool = False
    interleaved: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.words.shape
        return (8 * rows, columns) if self.down else (rows, 8 * columns)

    @property
    def arguments(self) -> tuple[Any, tuple[int, ...]]:
        return self.words.array, (*self.words.strides, int(self.down), int(self.interleaved))


@functools.cache
def _module() -> Module:
    return load_module("repack")


def repack_into(
    codes: Any,
    groups: Any,
    group_size: int,
    source: Nibbles,
    k: int,
    scales: Matrix,
    zeros: Nibbles | None,
    zero_offset: int,
    order: Any,
) -> None:
    sizes = scales.shape[0], k, int4.shift_of(group_size)
    points = zeros.arguments if zeros else (None, None)
    _module().al_int4_repack(
        codes, groups, *sizes, *source.arguments, scales.array, scales.strides, *points, zero_offset, order
    )


def quantize_into(codes: Any, groups: Any, group_size: int, weight: Any, symmetric: bool, fault: Any) -> None:
    _module().al_int4_quantize(codes, groups, int4.shift_of(group_size), weight, symmetric, fault)

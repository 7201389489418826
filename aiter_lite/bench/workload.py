"""What a family tells the harness."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..arrays.view import Shape

Arrays = Mapping[str, Any]  # numpy or device arrays, by operand


class Operand(NamedTuple):
    """`in` and `out` operands rotate among copies, to defeat the caches. A `shared` one is an input that does not."""

    role: Literal["in", "out", "shared"]
    shape: Shape
    dtype: np.dtype[Any]
    pattern: Callable[[], np.ndarray[Any, Any]] | None = None  # values to repeat, in place of noise

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Workload(NamedTuple):
    mode: str
    shape: Shape
    dtype: str
    operands: Mapping[str, Operand]  # inputs are filled with standard normal values
    call: Callable[[Arrays], object]
    # Takes the operands, inputs as they were before the call, and says what is wrong. `strict` is off for a peer,
    # which may round differently.
    fault: Callable[[Arrays, bool], str | None]
    flops: int = 0  # of a workload that arithmetic limits
    read_bytes: int = 0  # of one that writes next to nothing, or reads only a part; its ceiling is then a read

    @property
    def nbytes(self) -> int:
        return self.read_bytes or sum(operand.nbytes for operand in self.operands.values())

    def __str__(self) -> str:
        return f"{self.mode} {'x'.join(map(str, self.shape))} {self.dtype}"


class Family(NamedTuple):
    workload: Callable[[str, Shape, str], Workload]  # from a mode, a shape and a dtype; ValueError if they do not fit
    modes: Sequence[str]
    usual_modes: Sequence[str]
    usual_shapes: Sequence[Shape]
    sweep_shapes: Sequence[Shape]  # to plot: the first number varies along a line
    awkward_shapes: Sequence[Shape]  # for the self-test: between them they reach every kernel
    dtypes: Sequence[str]
    optional_modes: Sequence[str] = ()  # that not every target or shape allows, so the self-test leaves them out

"""Trellis-coded weights: one layer, and the layers of some experts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from . import exl3
from . import trellis as coding
from .arguments import check_array
from .host import from_host, joined, to_host
from .trellis import CODEBOOKS, SPAN, TILE, padded

_OWNER = "Exl3Weight"


def check_trellis(owner: str, name: str, trellis: Any, codebook: str) -> tuple[int, int]:
    """Returns its outputs and its inputs, padding included."""
    check_array(owner, name, trellis, ["int16"])
    shape = tuple(trellis.shape)
    if len(shape) != 3 or 0 in shape or shape[0] * TILE % SPAN or shape[1] * TILE % SPAN:
        raise ValueError(
            f"{owner}: {name} must be [K / 16, outputs / 16, 16 * bits], for multiples of {SPAN}, got shape {shape}"
        )
    if shape[2] / 8 not in (allowed := coding.half_bits_of(codebook)):
        rates = ", ".join(f"{half_bits / 2:g}" for half_bits in allowed)
        raise ValueError(f"{owner}: {name} must have {rates} bits a weight for {codebook}, got {shape[2] / 16:g}")
    return shape[1] * TILE, shape[0] * TILE


class Exl3Weight:
    """A layer in exllamav3's format, which stands for a matrix [outputs, K]. No array is copied or changed.

    `trellis` is int16 [K / 16, outputs / 16, 16 * bits]. `suh` [K], `svh` [outputs] and `bias` are fp16. Those
    lengths are padded to multiples of 128, and `shape` gives the true (outputs, K). Ops add the layer's own `bias`.
    """

    def __init__(
        self,
        trellis: Any,
        suh: Any,
        svh: Any,
        codebook: str = "3inst",
        *,
        bias: Any = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        if codebook not in CODEBOOKS:
            raise ValueError(f"{_OWNER}: codebook must be one of {', '.join(CODEBOOKS)}, got {codebook!r}")
        whole = outputs, k = check_trellis(_OWNER, "trellis", trellis, codebook)
        check_array(_OWNER, "suh", suh, ["float16"], (k,))
        check_array(_OWNER, "svh", svh, ["float16"], (outputs,))
        if bias is not None:
            check_array(_OWNER, "bias", bias, ["float16"], (outputs,))
        self.shape = whole if shape is None else tuple(map(operator.index, shape))
        if tuple(map(padded, self.shape)) != whole:
            raise ValueError(
                f"{_OWNER}: shape must be {whole}, or up to {SPAN - 1} less on each axis, got {self.shape}"
            )
        self.trellis, self.suh, self.svh, self.bias, self.codebook = trellis, suh, svh, bias, codebook

    @property
    def bits(self) -> float:
        return float(self.trellis.shape[2] / 16)

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The weight with `function` applied to each of its arrays: to move it to a device, say."""
        trellis, suh, svh, bias = _mapped(function, self.trellis, self.suh, self.svh, self.bias)
        return type(self)(trellis, suh, svh, self.codebook, bias=bias, shape=self.shape)

    def workspace_bytes(self, tokens: int) -> int:
        """What `linear` allocates."""
        return exl3.linear_workspace_bytes(tokens, self.shape[0], self.shape[1])

    def dequantize(self) -> Any:
        """In fp32, of the trellis's library and device. The bias is no part of it."""
        host, (outputs, k) = self.map(lambda array: to_host(_OWNER, "an array", array)), self.shape
        values = coding.dequantize(host.trellis, host.suh, host.svh, self.codebook)
        return from_host(_OWNER, values[:outputs, :k], self.trellis)


def _mapped(function: Callable[[Any], Any], *arrays: Any) -> list[Any]:
    return [None if array is None else function(array) for array in arrays]


class Exl3Stack:
    """One or two layers of each expert, whose formats may all differ. Its `shape` is [experts, sides * outputs, K].

    `trellis` has them all in a row. The other arrays are [experts, sides, ...], and `formats` has the C ABI's
    fields as pairs of int32, since JAX holds no int64 by default.
    """

    def __init__(self, arrays: Sequence[Any], shape: tuple[int, int, int]) -> None:
        self.arrays, self.shape = tuple(arrays), shape  # trellis, formats, suh, svh and any bias

    @classmethod
    def of(cls, experts: Sequence[Sequence[Exl3Weight]]) -> Self:
        """Copies layers of one shape."""
        first, sides = experts[0][0], len(experts[0])
        given = [layer for own in experts for layer in own]
        starts = np.cumsum([0, *(np.prod(layer.trellis.shape) for layer in given)])
        formats = [
            (
                start,
                layer.trellis.shape[1] * layer.trellis.shape[2],
                int(2 * layer.bits),
                CODEBOOKS.index(layer.codebook),
            )
            for start, layer in zip(starts, given, strict=False)
        ]

        def table(arrays: Sequence[Any]) -> Any:
            return joined("Experts", "the scales", arrays, (len(experts), sides, *arrays[0].shape))

        bias = None
        if any(layer.bias is not None for layer in given):
            zeros = from_host("Experts", np.zeros(first.svh.shape, np.float16), first.trellis)
            bias = table([zeros if layer.bias is None else layer.bias for layer in given])
        arrays = [
            joined("Experts", "the trellises", [layer.trellis for layer in given], (int(starts[-1]),)),
            from_host("Experts", np.array(formats, np.int64).view(np.int32).reshape(-1, sides, 8), first.trellis),
            table([layer.suh for layer in given]),
            table([layer.svh for layer in given]),
            bias,
        ]
        return cls(arrays, (len(experts), sides * first.shape[0], first.shape[1]))

    def map(self, function: Callable[[Any], Any]) -> Self:
        return type(self)(_mapped(function, *self.arrays), self.shape)

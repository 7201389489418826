"""4-bit weights for `linear` and `moe`, and the checkpoints that they come from."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..arrays.dtypes import FLOATS
from ..arrays.producers import finished
from ..arrays.view import Host
from . import int4
from .arguments import check_array, shape_of
from .host import allocate, described, from_host, to_host
from .int4 import packed_shapes
from .repack import Matrix, Nibbles, quantize_into, repack_into

_WORDS = ("int32", "uint32")


class Int4Weight:
    """(code - zero point) * scale, with 4-bit codes and a scale for each group of K. Use the class methods.

    They repack the checkpoint once, into arrays of its own library and device. The constructor takes such arrays back,
    as saved from `codes`, `groups` and `order`. `group_size` is a power of two from 32 up, or -1 for one in each row.
    """

    def __init__(self, codes: Any, groups: Any, k: int, group_size: int, order: Any = None) -> None:
        self.codes, self.groups, self.order = codes, groups, order
        self.shape = (*shape_of("Int4Weight", "codes", codes)[:-1], operator.index(k))
        self.group_size = _group_size("Int4Weight", group_size)
        if len(self.shape) not in (2, 3) or self.shape[-1] < 0:
            raise ValueError(f"Int4Weight: it must be [outputs, K] or [experts, outputs, K], got shape {self.shape}")
        *stack, rows, k = self.shape
        shapes = *packed_shapes(rows, k, self.group_size), (k,)
        for name, array, shape in zip(("codes", "groups", "order"), (codes, groups, order), shapes, strict=True):
            if array is not None or name != "order":
                check_array("Int4Weight", name, array, ["int32"], (*stack, *shape))

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The weight with `function` applied to each of its arrays: to move it to a device, say."""
        order = None if self.order is None else function(self.order)
        return type(self)(function(self.codes), function(self.groups), self.shape[-1], self.group_size, order)

    def dequantize(self) -> Any:
        """In fp32, of the codes' library and device."""
        host = self.map(lambda array: to_host("Int4Weight", "an array", array))
        values = int4.dequantize(host.codes, host.groups, self.shape[-1], self.group_size, host.order)
        return from_host("Int4Weight", values, self.codes)

    @classmethod
    def quantize(cls, weight: Any, group_size: int, *, symmetric: bool = False) -> Self:
        """Rounds a float [outputs, K] to nearest, with a zero point for each group unless `symmetric`."""
        owner = "Int4Weight.quantize"
        values, size = _matrix(owner, "weight", weight, FLOATS), _group_size(owner, group_size)
        if 0 in values.shape:
            raise ValueError(f"{owner}: weight must be finite and not empty, got {values.shape}")
        made = [allocate(owner, weight, shape, "int32") for shape in packed_shapes(*values.shape, size)]
        fault = allocate(owner, weight, (1,), "int32", np.zeros(1, np.int32))
        quantize_into(made[0], made[1], size, values.array, symmetric, fault)
        if to_host(owner, "weight", finished(fault))[0]:
            raise ValueError(f"{owner}: weight must be finite and not empty, got NaN or infinity")
        return cls(finished(made[0]), finished(made[1]), values.shape[1], size)

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        checkpoint_format: str,
        group_size: int | None = None,
    ) -> Self:
        """`checkpoint_format` is that of the checkpoint's config: "gptq" stores each zero point less one, and "gptq_v2"
        as it is. Without `g_idx`, `group_size` is needed if it does not divide K."""
        owner = "Int4Weight.from_gptq"
        if checkpoint_format not in ("gptq", "gptq_v2"):
            raise ValueError(f'{owner}: checkpoint_format must be "gptq" or "gptq_v2", got {checkpoint_format!r}')
        codes = Nibbles(_matrix(owner, "qweight", qweight).T)
        steps = _matrix(owner, "scales", scales, FLOATS, columns=codes.shape[0]).T
        words = _matrix(owner, "qzeros", qzeros, rows=steps.shape[1], columns=-(-codes.shape[0] // 8))
        zeros = Nibbles(words.T, down=True), int(checkpoint_format == "gptq")
        return cls._packed(owner, codes, codes.shape[1], steps, zeros, "g_idx", g_idx, group_size)

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> Self:
        """The GEMM layout. `group_size` is needed if it does not divide K."""
        owner = "Int4Weight.from_awq"
        codes = Nibbles(_matrix(owner, "qweight", qweight).T, down=True, interleaved=True)
        steps = _matrix(owner, "scales", scales, FLOATS, columns=codes.shape[0]).T
        words = _matrix(owner, "qzeros", qzeros, rows=steps.shape[1], columns=codes.shape[0] // 8)
        return cls._packed(
            owner, codes, codes.shape[1], steps, (codes._replace(words=words.T), 0), "", None, group_size
        )

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Any,
        weight_scale: Any,
        weight_zero_point: Any = None,
        weight_g_idx: Any = None,
        *,
        group_size: int | None = None,
        weight_shape: Any = None,
    ) -> Self:
        """The pack-quantized format. Without `weight_g_idx`, `group_size` is needed if it does not divide K.
        `weight_shape` is needed if K is no multiple of 8."""
        owner = "Int4Weight.from_compressed_tensors"
        codes = Nibbles(_matrix(owner, "weight_packed", weight_packed))
        shape: tuple[int, ...] = codes.shape
        if weight_shape is not None:
            given = weight_shape if isinstance(weight_shape, Sequence) else to_host(owner, "weight_shape", weight_shape)
            shape = tuple(map(operator.index, given))
            if len(shape) != 2 or (shape[0], -(-shape[1] // 8) * 8) != codes.shape:
                raise ValueError(f"{owner}: weight_shape must be {codes.shape}, or up to 7 columns fewer, got {shape}")
        steps = _matrix(owner, "weight_scale", weight_scale, FLOATS, rows=shape[0])
        zeros: tuple[Nibbles | None, int] = None, 8
        if weight_zero_point is not None:
            words = _matrix(
                owner, "weight_zero_point", weight_zero_point, rows=-(-shape[0] // 8), columns=steps.shape[1]
            )
            zeros = Nibbles(words, down=True), 0
        return cls._packed(owner, codes, shape[1], steps, zeros, "weight_g_idx", weight_g_idx, group_size)

    @classmethod
    def _packed(
        cls,
        owner: str,
        codes: Nibbles,
        k: int,
        scales: Matrix,
        zeros: tuple[Nibbles | None, int],
        name: str,
        g_idx: Any,
        size: int | None,
    ) -> Self:
        size, sorting = _grouping(owner, k, scales.shape[1], name, g_idx, size)
        like = codes.words.array
        order = None if sorting is None else from_host(owner, sorting, like)
        made = [allocate(owner, like, shape, "int32") for shape in packed_shapes(scales.shape[0], k, size)]
        repack_into(made[0], made[1], size, codes, k, scales, *zeros, order)
        return cls(finished(made[0]), finished(made[1]), k, size, order)


def _grouping(owner: str, k: int, count: int, name: str, g_idx: Any, size: int | None) -> tuple[int, Host | None]:
    """The group size and, for activation order, the columns sorted by group. x is gathered to match."""
    index = None if g_idx is None else to_host(owner, name, g_idx)
    if index is not None and (index == -1).all():  # how compressed-tensors, and vLLM with an empty one, say none
        index = None
    if index is not None and (index.shape != (k,) or index.dtype.kind not in "iu"):
        raise ValueError(f"{owner}: {name} must have {k} integers, got shape {index.shape} of {index.dtype}")
    if size is None and count > 1:
        if index is None and k % count:
            raise ValueError(f"{owner}: {count} groups do not divide K = {k}; pass group_size")
        size = k // count if index is None else int(np.count_nonzero(index == 0))
    size = _group_size(owner, int4.PER_CHANNEL if size is None else size)
    groups = int4.group_of(k, size)
    if not k or groups[-1] + 1 != count:
        raise ValueError(f"{owner}: the scales must have a group for each {size} of K = {k}, got {count} groups")
    if index is None or np.array_equal(index, groups):
        return size, None
    order = np.argsort(index, kind="stable").astype(np.int32)
    if not np.array_equal(index[order], groups):
        raise ValueError(f"{owner}: {name} must give {size} columns to each of the groups 0 to {count - 1}")
    return size, order


def _group_size(owner: str, size: int) -> int:
    size = operator.index(size)
    if size != int4.PER_CHANNEL and not (32 <= size <= 1 << 30 and size.bit_count() == 1):
        raise ValueError(f"{owner}: the group size must be -1 or a power of two from 32 up, got {size}")
    return size


def _matrix(
    owner: str,
    name: str,
    array: Any,
    dtypes: Sequence[str] = _WORDS,
    rows: int | None = None,
    columns: int | None = None,
) -> Matrix:
    array, at = described(owner, name, array)
    if at.dtype not in dtypes:
        raise TypeError(f"{owner}: {name} must have dtype {' or '.join(dtypes)}, got {at.dtype}")
    if len(at.shape) != 2 or rows not in (None, at.shape[0]) or columns not in (None, at.shape[1]):
        wanted = ", ".join("any" if length is None else str(length) for length in (rows, columns))
        raise ValueError(f"{owner}: {name} must have shape ({wanted}), got {at.shape}")
    return Matrix(array, (at.shape[0], at.shape[1]), (at.strides[0] // at.itemsize, at.strides[1] // at.itemsize))

"""fp8 weights for `linear` and `moe`: a matrix [outputs, K], or a stack of them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..arrays.view import Host
from .arguments import check_array, shape_of
from .host import from_host, to_host

FP8 = ("float8_e4m3fn", "float8_e4m3fnuz")
FP8_BLOCK = 128


def fp8_scale_axes(shape: Sequence[Any], scale: Sequence[Any]) -> tuple[bool, bool] | None:
    """Whether scales of this shape cover blocks of rows, and blocks of columns. None if they do not fit the weight."""
    *stack, rows, columns = shape
    if len(scale) > len(shape) or tuple(scale[: len(stack)]) != tuple(stack):
        return None
    down, across = (*scale[len(stack) :], 1, 1)[:2]
    blocks = (rows + FP8_BLOCK - 1) // FP8_BLOCK, (columns + FP8_BLOCK - 1) // FP8_BLOCK
    if across != 1 and across != blocks[1]:
        return None
    if down == 1 or down == rows:
        return False, bool(across != 1)
    return (True, bool(across != 1)) if len(scale) == len(shape) and down == blocks[0] and across == blocks[1] else None


class Fp8Weight:
    """data * scale. Neither array is copied or changed.

    `data` is e4m3fn or e4m3fnuz. `scale` is fp32: one value, [outputs] or [outputs, 1] for one in each row, or
    [ceil(outputs / 128), ceil(K / 128)] for blocks. In a stack, both have the experts' axis first.
    """

    def __init__(self, data: Any, scale: Any) -> None:
        self.shape = shape_of("Fp8Weight", "data", data)
        if isinstance(scale, float | int | np.floating):
            scale = from_host("Fp8Weight", np.full((*self.shape[:-2], 1), scale, np.float32), data)
        check_array("Fp8Weight", "data", data, FP8)
        if len(self.shape) not in (2, 3):
            raise ValueError(f"Fp8Weight: data must be [outputs, K] or [experts, outputs, K], got shape {self.shape}")
        if fp8_scale_axes(self.shape, given := shape_of("Fp8Weight", "scale", scale)) is None:
            raise ValueError(
                f"Fp8Weight: scale must have one value, one for each output, or one for each 128 x 128 block of "
                f"{self.shape}, got shape {given}"
            )
        check_array("Fp8Weight", "scale", scale, ["float32"])
        self.data, self.scale = data, scale

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The weight with `function` applied to each of its arrays: to move it to a device, say."""
        return type(self)(function(self.data), function(self.scale))

    @property
    def has_whole_blocks(self) -> bool:
        """Whether it has block scales that stay right if other rows follow its own."""
        return self.shape[-2] % FP8_BLOCK == 0 and fp8_scale_axes(self.shape, self.scale.shape) == (True, True)

    def row_scales(self) -> Host:
        """On the host, with a row for each output, and a column for each block of K if they differ."""
        scale, axes = to_host("Fp8Weight", "scale", self.scale), fp8_scale_axes(self.shape, self.scale.shape)
        assert axes
        scale = scale.reshape(*scale.shape, *[1] * (len(self.shape) - scale.ndim))
        rows = np.arange(self.shape[-2]) // FP8_BLOCK if axes[0] else np.arange(self.shape[-2]) % scale.shape[-2]
        return scale[..., rows, :]

    def dequantize(self) -> Any:
        """In fp32, of the data's library and device."""
        codes, scales = to_host("Fp8Weight", "data", self.data), self.row_scales()
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)[codes.view(np.uint8)]
        width = FP8_BLOCK if scales.shape[-1] > 1 else self.shape[-1]
        for block in range(scales.shape[-1]):
            values[..., block * width : (block + 1) * width] *= scales[..., block, None]
        return from_host("Fp8Weight", values, self.data)

"""The formats of a KV cache: the one description of what their arrays hold, and of where those lie in a block."""

from typing import NamedTuple

HEAD_SIZES = (64, 96, 128, 256)
GROUP_SIZES = (32, 64, 128)


class Plane(NamedTuple):
    """One array's part of a block, as [slots, heads, items]. Offsets and strides count bytes."""

    dtype: str
    items: int
    offset: int
    strides: tuple[int, int, int]


class Format(NamedTuple):
    variant: str  # of the module
    code_dtypes: tuple[str, ...]  # the first is its own; an engine may hold the same bytes as another
    bits: int
    scale_dtypes: tuple[str, ...] = ()  # of the scales that each slot has, if any
    group_size: int = 0  # its default; 0 for one scale in each row

    @property
    def is_fp8(self) -> bool:
        """Its scales belong to heads, and lie outside the blocks."""
        return self.variant.startswith("e4m3")

    def codes(self, head_size: int) -> int:
        return head_size // 2 if self.bits == 4 else head_size

    def planes(self, slots: int, heads: int, head_size: int, group_size: int) -> tuple[list[Plane], int]:
        """The keys and the values, then their scales if slots have any; and the bytes of a block."""
        size = 2 if self.bits == 16 else 1
        row = self.codes(head_size) * size
        count, scale_size = (head_size // group_size, 2) if self.group_size else (1, 4 * bool(self.scale_dtypes))
        scales = count * scale_size
        record = row + scales
        if self.variant == "int8":  # [heads, slots, 2, record]
            side, strides = record, [(2 * record, 2 * slots * record)] * 2
        elif self.variant == "int4":  # [2, slots, heads, record]
            side, strides = slots * heads * record, [(heads * record, record)] * 2
        else:  # [2, heads], each with the codes of its slots and then their scales
            side, strides = slots * heads * record, [(row, slots * record), (scales, slots * record)]
            row *= slots
        planes = [Plane(self.code_dtypes[0], self.codes(head_size), at, (*strides[0], size)) for at in (0, side)]
        if self.scale_dtypes:
            planes += [Plane(self.scale_dtypes[0], count, at + row, (*strides[1], scale_size)) for at in (0, side)]
        return planes, 2 * slots * heads * record


_BYTES = ("int8", "uint8")
FORMATS = {
    "float16": Format("dense", ("float16",), 16),
    "bfloat16": Format("dense", ("bfloat16",), 16),
    "fp8_e4m3fn": Format("e4m3fn", ("float8_e4m3fn", *_BYTES), 8),
    "fp8_e4m3fnuz": Format("e4m3fnuz", ("float8_e4m3fnuz", *_BYTES), 8),
    "int8_per_token_head": Format("int8", _BYTES, 8, ("float32",)),
    "int8_fp16_block": Format("int8_groups", _BYTES, 8, ("float16",), 64),
    "int4_fp16_block": Format("int4", _BYTES[::-1], 4, ("uint16", "int16", "float16"), 32),
}

"""Dtypes go by their numpy or ml_dtypes names. This maps them to and from DLPack's (code, bits, lanes)."""

import functools
from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")  # in the order of the C ABIs
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

TO_DLPACK: dict[str, tuple[int, int, int]] = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (64, 128)},
    "bool": (6, 8, 1),
    **{f"float8_{name}": (code, 8, 1) for code, name in enumerate(_FLOAT8, 7)},
    "float4_e2m1fn_x2": (17, 4, 2),
}
FROM_DLPACK = {triple: name for name, triple in TO_DLPACK.items()}


def itemsize(name: str) -> int:
    _, bits, lanes = TO_DLPACK[name]
    return bits * lanes // 8


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # its import can take ten times as long as numpy's

    return np.dtype(getattr(ml_dtypes, name, name))


def name_of(dtype: np.dtype[Any]) -> str:
    """The messages of its TypeError follow an argument's name."""
    if not dtype.isnative:
        raise TypeError(f"must be in native byte order, got {dtype.str}")
    if dtype.name not in TO_DLPACK:
        raise TypeError(f"must have a numeric dtype that DLPack knows, got {dtype}")
    return dtype.name

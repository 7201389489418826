"""Trellis-coded layers and experts in float64, and how near a kernel must come."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..arrays.view import Host
from ..ops import trellis
from ..ops.exl3_weight import Exl3Weight
from .linear import swiglu

RELATIVE_RMS = 3e-3
WORST = 3e-3  # of its row's RMS, for any element, before the last rounding


def layer(x: Host, weight: Exl3Weight) -> Host:
    """`weight` has numpy arrays. Its own bias is added."""
    outputs, k = weight.shape
    wide = np.pad(x.astype(np.float64), [(0, 0)] * (x.ndim - 1) + [(0, len(weight.suh) - k)])
    product = trellis.hadamard(wide * weight.suh) @ trellis.decode(weight.trellis, weight.codebook).astype(np.float64)
    result: Host = trellis.hadamard(product) * weight.svh + (0 if weight.bias is None else weight.bias)
    return result[..., :outputs]


def moe(x: Host, experts: Sequence[Sequence[Exl3Weight]], ids: Host, weights: Host, **activation: Any) -> Host:
    """x is [tokens, hidden], and each expert a gate, an up and a down."""
    total = np.zeros(x.shape)
    for number, (gate, up, down) in enumerate(experts):
        tokens, choices = np.nonzero(ids == number)
        if len(tokens):
            part = layer(swiglu(layer(x[tokens], gate), layer(x[tokens], up), **activation), down)
            np.add.at(total, tokens, part * weights[tokens, choices].astype(np.float64)[:, None])
    return total


def fault(got: Host, exact: Host, looser: float = 1) -> str | None:
    """Says what is wrong with a result whose rows each have channels of like size."""
    if got.shape != exact.shape:
        return f"the shape is {got.shape}, not {exact.shape}"
    error, info = np.abs(got.astype(np.float64) - exact), ml_dtypes.finfo(got.dtype)
    if not np.linalg.norm(error) <= looser * RELATIVE_RMS * np.linalg.norm(exact):
        return f"the relative RMS error is {np.linalg.norm(error) / np.linalg.norm(exact):.2g}"
    rounding = np.maximum(np.abs(exact), float(info.smallest_normal)) * float(info.eps) / 2
    wrong = error > looser * (WORST * np.sqrt(np.mean(exact**2, axis=-1, keepdims=True)) + rounding)
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        return f"{np.count_nonzero(wrong)} of {got.size} are wrong; {at} is {float(got[at]):.6g}, not {exact[at]:.6g}"
    return None

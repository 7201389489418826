"""The reference for the RMSNorm family."""

from typing import Any, NamedTuple

import numpy as np

from ..arrays.view import Host


class Normalised(NamedTuple):
    out: Host  # float64, before the last rounding
    residual_out: Host | None  # in the input's dtype


def rms_norm(
    input: Host,
    weight: Host,
    epsilon: float,
    *,
    residual: Host | None = None,
    t5: bool = False,
    gemma: bool = False,
    nudge: float = 0.0,
) -> Normalised:
    """The sum and weight + 1 are fp32, as the op defines them. A row that is not finite becomes NaN.

    `nudge` is a relative change just before T5 mode rounds the normalised value, to find where that is a tie.
    """
    with np.errstate(all="ignore"):
        z = input.astype(np.float32)
        residual_out = None
        if residual is not None:
            z = z + residual.astype(np.float32)
            residual_out = z.astype(input.dtype)
            z = residual_out if t5 else z
        wide = z.astype(np.float64)
        mean_square = np.square(wide).sum(axis=-1, keepdims=True) / max(1, input.shape[-1])
        unit = np.where(np.isfinite(mean_square), wide / np.sqrt(mean_square + np.float32(epsilon)), np.nan)
        if t5:
            unit = (unit * (1 + nudge)).astype(np.float32).astype(input.dtype).astype(np.float64)
        scale = weight.astype(np.float32)
        return Normalised(unit * (scale + np.float32(1) if gemma else scale), residual_out)


def tolerance(dtype: np.dtype[Any], *, t5: bool = False) -> float:
    """How many ulps an op may be from `out`. fp32 arithmetic is good to a few of its own ulps, which barely shows in a
    16-bit result, unless it tips T5's inner rounding by one step; the weight can make that two."""
    return 8.0 if dtype == np.float32 else 2.51 if t5 else 0.51

"""The reference for quantising, the layouts of scales, and a check that allows only what rounding ties allow."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..arrays.view import Host

LARGEST = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e4m3fnuz": 240.0, "float4_e2m1fn": 6.0}
SMALLEST_PEAK = 1e-10
PRECISION = 2e-6  # relative; how far fp32 arithmetic may move a value or a scale


class Quantised(NamedTuple):
    codes: Host  # of the format's dtype, one to an element
    scales: Host  # [..., groups] in float64; NaN for a group that is not finite


def silu_multiply(x: Host) -> Host:
    gate, up = np.split(x.astype(np.float64), 2, axis=-1)
    with np.errstate(all="ignore"):
        product: Host = gate / (1 + np.exp(-gate)) * up
    return product


def _scales(sizes: Host, format: str, group_size: int, e8m0: bool) -> Host:
    size = group_size or max(1, sizes.shape[-1])
    peaks = sizes.reshape(*sizes.shape[:-1], sizes.shape[-1] // size, size).max(axis=-1)
    scales = np.where(np.isfinite(peaks), np.maximum(peaks, SMALLEST_PEAK), np.nan) / LARGEST[format]
    return np.asarray(np.exp2(np.ceil(np.log2(scales))) if e8m0 else scales)


def _per_column(scales: Host, columns: int) -> Host:
    return np.repeat(scales, columns // max(1, scales.shape[-1]), axis=-1)


def round_to(values: Host, format: str) -> Host:
    """Nearest, ties to even, straight from float64; saturating. The result is float64."""
    values = np.clip(values, -LARGEST[format], LARGEST[format])
    if format == "int8":
        return np.asarray(np.rint(values))
    info = ml_dtypes.finfo(getattr(ml_dtypes, format))
    step = np.exp2(np.floor(np.log2(np.maximum(np.abs(values), float(info.smallest_normal)))) - info.nmant)
    rounded: Host = np.rint(values / step) * step
    return rounded


def quantize(values: Host, format: str, group_size: int = 0, *, e8m0: bool = False) -> Quantised:
    with np.errstate(invalid="ignore"):
        scales = _scales(np.abs(values), format, group_size, e8m0)
        codes = round_to(values / _per_column(scales, values.shape[-1]), format)
        return Quantised(codes.astype(getattr(ml_dtypes, format, format)), scales)


def unpack_codes(out: Host) -> Host:
    """An op's output with one code to an element: uint8 holds two of fp4, the first in its low half."""
    if out.dtype != np.uint8:
        return out
    pairs = np.stack([out & 15, out >> 4], axis=-1).reshape(*out.shape[:-1], out.shape[-1] * 2)
    return np.asarray(pairs.view(ml_dtypes.float4_e2m1fn))


def scale_places(rows: int, groups: int, *, shuffled: bool, tiled: bool) -> Host:
    """[rows, groups]: the index of each scale in the flat buffer."""
    if not shuffled:
        return np.arange(rows * groups).reshape(rows, groups)
    if not tiled:
        return np.arange(rows * groups).reshape(groups, rows).T
    down, across = -(-rows // 32), -(-groups // 8)
    tiles = np.arange(down * across * 256).reshape(down, across, 4, 16, 2, 2)
    return tiles.transpose(0, 5, 3, 1, 4, 2).reshape(down * 32, across * 8)[:rows, :groups]


def decode_e8m0(codes: Host) -> Host:
    return np.asarray(codes.view(ml_dtypes.float8_e8m0fnu), np.float64)


def fault(got: Quantised, low: Host, high: Host, group_size: int, *, e8m0: bool) -> str | None:
    """What is wrong with a result, if anything. `low` and `high` bound the values: they differ only where an earlier
    rounding was a tie. A code or an e8m0 scale may differ from the reference only if a relative change of PRECISION
    would make the reference differ so too."""
    format = got.codes.dtype.name
    with np.errstate(invalid="ignore"):
        least = _scales(np.minimum(np.abs(low), np.abs(high)) * (1 - PRECISION), format, group_size, e8m0)
        most = _scales(np.maximum(np.abs(low), np.abs(high)) * (1 + PRECISION), format, group_size, e8m0)
        floor = SMALLEST_PEAK / LARGEST[format]  # which the factors above have not moved
        right = (least <= got.scales) & (got.scales <= most) | (np.isnan(most) & np.isnan(got.scales))
        right |= (most == floor) & (np.abs(got.scales / floor - 1) <= PRECISION)
        if not right.all():
            at = tuple(np.argwhere(~right)[0].tolist())
            return f"scale {at} is {got.scales[at]}, not from {least[at]} to {most[at]}"
        scales = _per_column(got.scales, low.shape[-1])
        slack = PRECISION * np.maximum(np.abs(low), np.abs(high))
        least, most = round_to((low - slack) / scales, format), round_to((high + slack) / scales, format)
        codes = got.codes.astype(np.float64)
        right = (least <= codes) & (codes <= most) | np.isnan(scales)
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        return f"code {at} is {codes[at]}, not from {least[at]} to {most[at]}"
    return None

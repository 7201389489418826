"""`linear` and `moe` in float64, on weights that are already dequantised, with bounds on a kernel's error."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..arrays.view import Host

# Of the sum of the products' magnitudes. Matrix instructions truncate, and int4 codes are summed with an offset.
SUM_ERROR = 2.0**-19
# Hopper's instruction for fp8 on both sides keeps about 14 bits, within each 128 columns. cuBLAS uses it too.
HOPPER_FP8_SUM_ERROR = 2.0**-11


class Expected(NamedTuple):
    """`slack` is how far a kernel may be from `exact` before its last rounding."""

    exact: Host
    slack: Host

    def fault(self, got: Host, looser: float = 1) -> str | None:
        """Says what is wrong with a result. NaN and overflow must be matched."""
        if got.shape != self.exact.shape:
            return f"the shape is {got.shape}, not {self.exact.shape}"
        with np.errstate(all="ignore"):
            wide, rounded = got.astype(np.float64), self.exact.astype(got.dtype).astype(np.float64)
            allowed = looser * (self.slack + _rounding(np.abs(self.exact) + self.slack, got.dtype))
            right = np.where(np.isfinite(rounded), np.abs(wide - self.exact) <= allowed, ~np.isfinite(wide))
        if right.all():
            return None
        at = tuple(map(int, np.argwhere(~right)[0]))
        first = f"{at} is {wide[at]:.8g}, not {self.exact[at]:.8g} ± {allowed[at]:.2g}"
        return f"{np.count_nonzero(~right)} of {got.size} are wrong; {first}"


def _rounding(size: Host, dtype: Any) -> Host:
    """The most that rounding to nearest changes a value of this size."""
    info = ml_dtypes.finfo(dtype)
    half: Host = np.exp2(np.floor(np.log2(np.maximum(size, float(info.smallest_normal)))) - info.nmant - 1)
    return half


def _rounded(value: Expected, dtype: Any) -> Expected:
    """The slack is zero wherever every value within it rounds alike."""
    low, middle, high = ((value.exact + side * value.slack).astype(dtype).astype(np.float64) for side in (-1, 0, 1))
    return Expected(middle, np.maximum(high - middle, middle - low))


def _silu(x: Host) -> Expected:
    exact = x / (1 + np.exp(-x))
    return Expected(exact, np.abs(exact) * (4e-7 + 1e-7 * np.abs(x)) + 1e-35)


def _product(x: Expected, weight: Host, sum_error: float = SUM_ERROR) -> Expected:
    weight = weight.astype(np.float64)
    return Expected(x.exact @ weight.T, (x.slack + sum_error * np.abs(x.exact)) @ np.abs(weight.T))


def linear(
    x: Host,
    weight: Host,
    bias: Host | None = None,
    *,
    silu: bool = False,
    gate: Host | None = None,
    out_dtype: Any = None,
    sum_error: float = SUM_ERROR,
) -> Expected:
    """`gate` broadcasts against the result, which is rounded to `out_dtype` before it is multiplied."""
    with np.errstate(all="ignore"):
        value = Expected(x.astype(np.float64), np.zeros(x.shape))
        if silu:
            first, up = np.split(value.exact, 2, axis=-1)
            activated = _rounded(_silu(first), x.dtype)
            value = _rounded(Expected(activated.exact * up, activated.slack * np.abs(up)), x.dtype)
        value = _product(value, weight, sum_error)
        if bias is not None:
            value = value._replace(exact=value.exact + bias.astype(np.float64))
        value = value._replace(slack=value.slack + 2.0**-24 * np.abs(value.exact))
        if gate is not None:
            value, factor = _rounded(value, out_dtype or x.dtype), gate.astype(np.float64)
            value = Expected(value.exact * factor, (value.slack + 2.0**-24 * np.abs(value.exact)) * np.abs(factor))
        return value


def _gating(gate: Host, activation: str, most: float) -> Expected:
    slope = 1.702 if activation == "gpt_oss" else 1
    raised = _silu(slope * (gate if activation == "silu_then_clamp" else np.minimum(gate, most)))
    return Expected(np.minimum(raised.exact / slope, most), raised.slack * slope)


def _linear_part(up: Host, activation: str, most: float) -> Host:
    clamped: Host = up.clip(-most, most) + (activation == "gpt_oss")
    return clamped


def swiglu(gate: Host, up: Host, activation: str = "silu", limit: float | None = None) -> Host:
    most = np.inf if limit is None else limit
    with np.errstate(all="ignore"):
        result: Host = _gating(gate, activation, most).exact * _linear_part(up, activation, most)
    return result


def moe(
    x: Host, gate_up: Any, down: Any, ids: Host, weights: Host, limit: float | None = None, activation: str = "silu"
) -> Expected:
    """x is [tokens, hidden]. `gate_up` and `down` are indexed only by the experts in use."""
    total, most = Expected(np.zeros(x.shape), np.zeros(x.shape)), np.inf if limit is None else limit
    for expert in np.unique(ids[(ids >= 0) & (ids < len(down))]):
        tokens, choices = np.nonzero(ids == expert)
        both = linear(x[tokens], gate_up[expert])
        (gate, up), (gate_slack, up_slack) = np.split(both.exact, 2, axis=1), np.split(both.slack, 2, axis=1)
        with np.errstate(all="ignore"):
            activated, up = _gating(gate, activation, most), _linear_part(up, activation, most)
            slack = (activated.slack + 1.1 * gate_slack) * (np.abs(up) + up_slack) + np.abs(activated.exact) * up_slack
            part = _product(_rounded(Expected(activated.exact * up, slack), x.dtype), down[expert])
        factor = weights[tokens, choices].astype(np.float64)[:, None]
        np.add.at(total.exact, tokens, part.exact * factor)
        np.add.at(total.slack, tokens, (part.slack + SUM_ERROR * np.abs(part.exact)) * np.abs(factor))
    return total

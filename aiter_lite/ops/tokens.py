"""The operands of `linear` and `moe` that have a row for each token, whatever the weights are."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.dtypes import FLOATS, HALVES
from .array import Array
from .plan import Call
from .trace import Int, Sym

MOST_RUNS = 512  # each is a launch, and takes some of a plan's registers
MOST_CHOICES = 512  # of a token
ACTIVATIONS = ("silu", "silu_then_clamp", "gpt_oss")  # in the order of the C ABI


class Rows(NamedTuple):
    array: Array | None  # from its first token on
    strides: list[Int]

    @property
    def is_float32(self) -> bool:
        return bool(self.array and self.array.dtype == "float32")

    def after(self, elements: Int) -> "Rows":
        return self._replace(array=self.array and self.array.after(elements * self.array.itemsize))


Runs = list[tuple[Int, dict[str, Rows]]]


def token_runs(call: Call, leading: Sequence[Sym], operands: Mapping[str, tuple[Array | None, Sequence[Int]]]) -> Runs:
    """So many tokens at a time as are evenly spaced in every operand. Nearly always the leading axes merge into one.
    If they do not, runs go along the longest."""
    merged: list[tuple[Int, int]] = []  # lengths, and the axes of their strides
    for axis in reversed([axis for axis in range(len(leading)) if len(leading) == 1 or leading[axis] != 1]):
        if merged and all(own[axis] == own[merged[-1][1]] * merged[-1][0] for _, own in operands.values()):
            merged[-1] = merged[-1][0] * leading[axis], merged[-1][1]
        else:
            merged.append((leading[axis], axis))
    tokens, along = merged.pop(max(range(len(merged)), key=lambda i: merged[i][0])) if merged else (1, None)
    runs = [{name: Rows(a, [0 if along is None else own[along], own[-1]]) for name, (a, own) in operands.items()}]
    if (count := math.prod(int(length) for length, _ in merged)) > MOST_RUNS:
        raise call.error("x", f"have, like the result, rows that fall in at most {MOST_RUNS} evenly spaced runs", count)
    for length, axis in merged:
        steps, last, runs = {name: own[axis] for name, (_, own) in operands.items()}, runs, []
        for _ in range(length):
            runs, last = runs + last, [{name: rows.after(steps[name]) for name, rows in run.items()} for run in last]
    return [(tokens, run) for run in runs]


def typed_arguments(run: Mapping[str, Rows]) -> dict[str, Any]:
    """Each one's array and layout, for a module that takes dtypes as arguments."""
    layouts = {
        f"{name}_layout": [*rows.strides, FLOATS.index(rows.array.dtype) if rows.array else 0]
        for name, rows in run.items()
    }
    return {name: rows.array for name, rows in run.items()} | layouts


def broadcast(call: Call, array: Array | None, shape: Sequence[Int], per_token: bool = False) -> list[Int]:
    """The strides that give it this shape. With `per_token`, it may lack the last axis."""
    if array is None:
        return [0] * len(shape)
    lengths: list[Int] = [*array.shape]
    strides: list[Int] = [*array.broadcast_strides]
    if per_token and len(lengths) == len(shape) - 1:
        lengths, strides = [*lengths, 1], [*strides, 0]
    if len(lengths) > len(shape) or not all(
        (own == 1) | (own == length) for own, length in zip(lengths[::-1], shape[::-1], strict=False)
    ):
        raise call.error(array.name, f"broadcast to shape {tuple(shape)}", f"shape {array.shape}")
    return [0] * (len(shape) - len(strides)) + strides


def linear_rows(call: Call, outputs: Int, k: Int, **more: tuple[Array | None, Sequence[Int]]) -> tuple[str, Runs]:
    """Checks them. Returns the call's 16-bit dtype, and runs of `out`, `x`, `bias`, `gate` and any more."""
    names = "out", "x", "bias", "out_gate", "out_dtype", "input_activation", "workspace"
    out, x, bias, gate, out_dtype, activation, workspace = (call.arguments[name] for name in names)
    if not x.shape:
        raise call.error("x", "have at least one axis", "a 0-d array")
    if activation not in (None, "silu"):
        raise call.error("input_activation", 'be None, or "silu"', repr(activation))
    leading = x.shape[:-1]
    call.check_shape(x, (*leading, 2 * k if activation else k))
    call.check_shape(out, (*leading, outputs))
    if bias and not bias.size and out.size:  # as in vLLM
        bias = None
    others = [array for array in (out, bias, gate) if array]
    dtype = next((array.dtype for array in (x, *others) if array.dtype in HALVES), "bfloat16")
    if out_dtype not in (None, dtype, "float32"):
        raise call.error("out_dtype", f"be {dtype} or float32", out_dtype, TypeError)
    for array in others:
        call.check_dtype(array, *([out_dtype] if array is out and out_dtype else [dtype, "float32"]))
    call.check_apart(out, workspace, among=[value for value in call.arguments.values() if value is not bias])
    operands = {
        "out": (out, out.strides),
        "x": (x, x.strides),
        "bias": (bias, broadcast(call, bias, out.shape)),
        "gate": (gate, broadcast(call, gate, [*leading, 1], per_token=True)),
    }
    return dtype, token_runs(call, leading, operands | more)


def moe_rows(call: Call, hidden: Int) -> tuple[Sym, Runs]:
    """Checks them. Returns how many choices a token has, and runs of `out`, `x`, `ids` and `weights`."""
    out, x, ids, weights, workspace = (
        call.arguments[name] for name in ("out", "x", "topk_ids", "topk_weights", "workspace")
    )
    leading = x.shape[:-1]
    call.check_shape(x, (*leading, hidden))
    call.check_dtype(out, x.dtype)
    call.check_shape(out, x.shape)
    call.check_dtype(ids, "int32", "int64")
    call.check_dtype(weights, x.dtype, "float32")
    if not ids.shape or not 1 <= ids.shape[-1] <= MOST_CHOICES:
        raise call.error("topk_ids", f"have from 1 to {MOST_CHOICES} ids for each token", f"shape {ids.shape}")
    call.check_shape(ids, (*leading, ids.shape[-1]))
    call.check_shape(weights, ids.shape)
    call.check_apart(out, workspace)
    operands = {"out": out, "x": x, "ids": ids, "weights": weights}
    return ids.shape[-1], token_runs(call, leading, {name: (array, array.strides) for name, array in operands.items()})


def checked_activation(call: Call) -> int:
    """Checks its limit too."""
    activation, limit = call.arguments["activation"], call.arguments["limit"]
    if activation not in ACTIVATIONS:
        raise call.error("activation", "be " + ", or ".join(f'"{name}"' for name in ACTIVATIONS), repr(activation))
    if not (limit.bits > 0) & (limit.bits <= 0x7FF << 52):
        raise call.error("limit", "be positive or None", limit.value)
    return ACTIVATIONS.index(activation)

"""The workloads of `linear` and `moe`.

A mode of `linear` is a weight format, and takes a shape TOKENSxOUTPUTSxK. fp8 has 128 x 128 scales, but `w8a8t` has one
for each operand. A suffix gates the input (`-silu`); transposes in memory the weight, x, both, or the scales of x
(`-wt`, `-xt`, `-tt`, `-st`); or overrides gemm's cost model (see OVERRIDES). A mode of `moe` takes
TOKENSxHIDDENxINNERxEXPERTSxTOPK, and counts the bytes of the experts in use.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..arrays.dtypes import numpy_dtype
from ..arrays.view import Shape
from ..gpu import to_numpy
from ..jit.config import ModuleSpec, module_spec
from ..ops import int4, linear
from ..ops.arguments import Kind
from ..ops.experts import Experts, workspace_bytes
from ..ops.fp8_weight import Fp8Weight
from ..ops.int4_weight import Int4Weight
from ..ops.moe import moe
from ..ops.op import Op
from ..ops.operands import parts_of
from ..reference import linear as reference
from ..reference.int4 import group_words
from .workload import Arrays, Operand, Workload

GROUPS = {"int4": 128, "int4g64": 64, "int4g32": 32}
MODES = [
    "w8a8",
    "w8a8t",
    "float32",
    *(name.format(form) for name in ("{}", "{}-silu", "moe-{}") for form in ("dense", "fp8", *GROUPS)),
]
# As AL_GEMM_CASE, AL_GEMM_TILE, AL_GEMM_PAIRS and AL_GEMM_SPLIT.
OVERRIDES = {"portable": (0, -1, -1, -1), "whole": (-1, -1, -1, 1), "streamk": (-1, -1, -1, 0)}
CHECKED_ROWS = 64  # of the weight and of x, from each end
PEER_SLACK = 0.02  # of the largest result: a peer may round weights to 16 bits

_TRANSPOSED = {"x": ("xt", "tt"), "x_scale": ("st",), "weight": ("wt", "tt")}
_UNSCALED = ("dense", "float32")
_PATTERN = (1 << 18) + 4099
_FP8, _SINGLE, _WORD = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(np.float32), np.dtype(np.int32)


@functools.cache
def random_words() -> Any:
    return np.random.default_rng(1).integers(-(1 << 31), 1 << 31, _PATTERN, np.int32)


@functools.cache
def _groups() -> Any:
    rng = np.random.default_rng(2)
    return group_words(rng.uniform(0.1, 0.3, _PATTERN).astype(ml_dtypes.bfloat16), rng.integers(6, 10, _PATTERN))


def _weight_operands(name: str, form: str, shape: Shape, dtype: str) -> dict[str, Operand]:
    *stack, rows, k = shape
    if form in _UNSCALED:
        return {name: Operand("in", shape, _SINGLE if form == "float32" else numpy_dtype(dtype))}
    if form in GROUPS:
        codes, groups = ((*stack, *own) for own in int4.packed_shapes(rows, k, GROUPS[form]))
        return {name: Operand("in", codes, _WORD, random_words), f"{name}_scale": Operand("in", groups, _WORD, _groups)}
    return {
        name: Operand("in", shape, _FP8),
        f"{name}_scale": Operand("in", (1, 1) if form == "w8a8t" else (*stack, -(-rows // 128), -(-k // 128)), _SINGLE),
    }


def weight_of(form: str, k: int, data: Any, scale: Any) -> Any:
    return (
        data
        if form in _UNSCALED
        else Int4Weight(data, scale, k, GROUPS[form])
        if form in GROUPS
        else Fp8Weight(data, scale)
    )


def _values(form: str, k: int, data: Any, scale: Any, rows: slice = slice(None)) -> Any:
    """Some rows of a weight, dequantised on the host."""
    if form in _UNSCALED:
        return to_numpy(data[rows])
    if form in GROUPS:
        groups = int4.pack_groups(int4.unpack_groups(to_numpy(scale), data.shape[0])[rows])
        return weight_of(form, k, to_numpy(data[rows]), groups).dequantize()
    return Fp8Weight(
        to_numpy(data[rows]), to_numpy(scale)[np.arange(data.shape[0])[rows] // 128 % scale.shape[0]]
    ).dequantize()


def _operands(mode: str, a: Arrays) -> tuple[Any, Any, Any]:
    """x, its scales, and the weight's data."""
    suffix = mode.partition("-")[2]
    x, scale, weight = (a[name].T if suffix in turned else a.get(name) for name, turned in _TRANSPOSED.items())
    return x, scale, weight


def _ends(array: Any) -> Any:
    return np.concatenate([to_numpy(array[:CHECKED_ROWS]), to_numpy(array[-CHECKED_ROWS:])])


def corners(out: Any) -> Any:
    """The part of a result that is checked."""
    return _ends(_ends(out).T).T


def expected(mode: str, k: int, a: Arrays) -> reference.Expected:
    form, _, suffix = mode.partition("-")
    given, scale, data = _operands(mode, a)
    ends = slice(CHECKED_ROWS), slice(-CHECKED_ROWS, None)
    weight = np.concatenate([_values(form, k, data, a.get("weight_scale"), rows) for rows in ends])
    x, error = _ends(given), reference.SUM_ERROR
    if "x_scale" in a:
        x = x.astype(np.float64) * (_ends(scale).repeat(128, axis=1) if form == "w8a8" else to_numpy(scale))
        if str(given.device).startswith("cuda") and "workspace" in a:
            error = reference.HOPPER_FP8_SUM_ERROR
    return reference.linear(x, weight, silu=suffix == "silu", sum_error=error)


@functools.cache
def chosen_linear(spec: ModuleSpec) -> Callable[[str, int, Arrays, Sequence[int]], None]:
    """Runs a workload of `linear` on this module, with its C function's `choice`."""
    op = Op(
        "linear", functools.partial(linear.plan, spec=spec), **linear.PARAMETERS, choice=Kind("in", or_integers=True)
    )

    def call(mode: str, k: int, a: Arrays, choice: Sequence[int]) -> None:
        x, scale, data = _operands(mode, a)
        parts = parts_of(weight_of(mode.partition("-")[0], k, data, a.get("weight_scale")))
        op.call(None, a["out"], x, *parts, None, scale, None, None, None, a.get("workspace"), tuple(choice))

    return call


def judged(wanted: reference.Expected, got: Any, strict: bool) -> str | None:
    return (wanted if strict else wanted._replace(slack=PEER_SLACK * np.abs(wanted.exact).max() + wanted.slack)).fault(
        got
    )


def _linear(mode: str, shape: Shape, dtype: str) -> Workload:
    form, _, suffix = mode.partition("-")
    if len(shape) != 3 or (form == "w8a8" and shape[2] % 128):
        raise ValueError(f"{mode} takes a shape TOKENSxOUTPUTSxK" + ", with K a multiple of 128" * (form == "w8a8"))
    tokens, outputs, k = shape
    silu, element = suffix == "silu", _SINGLE if form == "float32" else numpy_dtype(dtype)
    operands = {
        "x": Operand("shared", (tokens, 2 * k if silu else k), _FP8 if form.startswith("w8a8") else element),
        **_weight_operands("weight", form, (outputs, k), dtype),
        "out": Operand("out", (tokens, outputs), element),
    }
    if form.startswith("w8a8"):
        operands["x_scale"] = Operand("shared", (tokens, k // 128) if form == "w8a8" else (1, 1), _SINGLE)
    for name in (name for name, turned in _TRANSPOSED.items() if suffix in turned):
        operands[name] = operands[name]._replace(shape=operands[name].shape[::-1])
    read = sum(operand.nbytes for operand in operands.values() if operand.role != "out")
    if silu or tokens > linear.FEW_TOKENS:
        size = linear.workspace_bytes(tokens, outputs, k, silu)
        operands["workspace"] = Operand("shared", (size,), np.dtype(np.uint8))

    def call(a: Arrays) -> None:
        if suffix in OVERRIDES:
            chosen_linear(module_spec("gemm"))(mode, k, a, OVERRIDES[suffix])
            return
        x, scale, data = _operands(mode, a)
        linear.linear(
            x,
            weight_of(form, k, data, a.get("weight_scale")),
            x_scale=scale,
            input_activation="silu" if silu else None,
            out=a["out"],
            workspace=a.get("workspace"),
        )

    def fault(a: Arrays, strict: bool) -> str | None:
        return judged(expected(mode, k, a), corners(a["out"]), strict)

    flops = 2 * tokens * outputs * k * (tokens > linear.FEW_TOKENS)
    return Workload(mode, shape, dtype, operands, call, fault, flops, read)


def random_choices(tokens: int, count: int, top_k: int) -> Any:
    return np.argsort(np.random.default_rng(3).random((tokens, count)), axis=1)[:, :top_k].astype(np.int32)


def _moe(mode: str, shape: Shape, dtype: str) -> Workload:
    if len(shape) != 5 or shape[4] > shape[3]:
        raise ValueError(f"{mode} takes a shape TOKENSxHIDDENxINNERxEXPERTSxTOPK, with TOPK at most EXPERTS")
    form, element = mode.removeprefix("moe-"), numpy_dtype(dtype)
    tokens, hidden, inner, count, top_k = shape
    rng, ids = np.random.default_rng(5), random_choices(tokens, count, top_k)
    x = (rng.standard_normal(tokens * hidden) / hidden**0.5).astype(element)
    weights = {
        **_weight_operands("gate_up", form, (count, 2 * inner, hidden), dtype),
        **_weight_operands("down", form, (count, hidden, inner), dtype),
    }
    lengths = {"gate_up": hidden, "down": inner}

    def experts_of(a: Arrays) -> Experts:
        return Experts.from_stacked(
            *(weight_of(form, k, a[name], a.get(f"{name}_scale")) for name, k in lengths.items())
        )

    operands = {
        **weights,
        "x": Operand("shared", (tokens, hidden), element, lambda: x),
        "ids": Operand("shared", ids.shape, _WORD, ids.ravel),
        "weights": Operand("shared", ids.shape, _SINGLE),
        "out": Operand("out", (tokens, hidden), element),
        "workspace": Operand("shared", (workspace_bytes(tokens * top_k, hidden, inner, count),), np.dtype(np.uint8)),
    }

    def call(a: Arrays) -> None:
        moe(a["x"], experts_of(a), a["ids"], a["weights"], out=a["out"], workspace=a["workspace"])

    def fault(a: Arrays, strict: bool) -> str | None:
        """Of the last token."""
        gate_up, down = (
            [_values(form, k, a[name][e], a[f"{name}_scale"][e] if form != "dense" else None) for e in ids[-1].tolist()]
            for name, k in lengths.items()
        )
        wanted = reference.moe(
            to_numpy(a["x"][-1:]), gate_up, down, np.arange(top_k)[None], to_numpy(a["weights"][-1:])
        )
        return judged(wanted, to_numpy(a["out"][-1:]), strict)

    read = sum(operand.nbytes for operand in weights.values()) // count * len(np.unique(ids))
    flops = 6 * tokens * top_k * hidden * inner * (tokens > linear.FEW_TOKENS)
    return Workload(mode, shape, dtype, operands, call, fault, flops, read)


def workload(mode: str, shape: Shape, dtype: str) -> Workload:
    return (_moe if mode.startswith("moe") else _linear)(mode, shape, dtype)

"""`linear`: x times a weight transposed, summed in fp32 and rounded once."""

import math
from collections.abc import Sequence
from typing import Any

from ..arrays.dtypes import FLOATS, HALVES
from ..arrays.producers import finished
from ..jit.config import ModuleSpec, module_spec
from . import capture, exl3
from .arguments import IN, INT, OPTION, OPTIONAL_IN, OPTIONAL_OUT, OUT, dtype_name, shape_of
from .array import Array
from .exl3_weight import Exl3Weight
from .fp8_weight import FP8
from .op import Op
from .operands import WHOLE, Weight, checked_weight, parts_of, weight_parameters
from .plan import Call, target_of
from .product import launch_product
from .tokens import broadcast, linear_rows
from .trace import Int, Sym

FEW_TOKENS = 16  # more go to gemm
FEW_ON_THE_CPU = {"dense": 12, "float32": 12, "int4": 12, "fp8": 8, "w8a8": 8}
SPLIT_BYTES = 36 << 20  # of partial sums: two of the largest tiles for each of an H100's compute units

PARAMETERS = {
    "out": OUT,
    "x": IN,
    **weight_parameters("weight"),
    "bias": OPTIONAL_IN,
    "x_scale": OPTIONAL_IN,
    "out_dtype": OPTION,
    "input_activation": OPTION,
    "out_gate": OPTIONAL_IN,
    "workspace": OPTIONAL_OUT,
}


def _x_scales(call: Call, x: Array, scale: Array | None) -> tuple[list[Int], int]:
    """Their strides, and the shift from a column to its group."""
    if (scale is None) == (x.dtype in FP8):
        raise call.error("x_scale", "be given exactly when x is fp8", f"{'an array' if scale else None} for {x.dtype}")
    if scale is None:
        return [0] * len(x.shape), WHOLE
    call.check_dtype(scale, "float32", "float8_e8m0fnu", "uint8")
    *leading, k = x.shape
    if len(scale.shape) != len(x.shape) or scale.shape[-1] == 1:
        return broadcast(call, scale, [*leading, 1], per_token=True), WHOLE
    for shift in (7, 6, 5):
        if scale.shape[-1] * (1 << shift) == k:
            return broadcast(call, scale, [*leading, scale.shape[-1]]), shift
    raise call.error("x_scale", f"have one column, or one for each 32, 64 or 128 of K = {k}", f"shape {scale.shape}")


def _takes_gemm(call: Call, tokens: Int, weight: Weight, prepares: bool, workspace: Array | None) -> bool:
    """gemm cannot do without a workspace in which to prepare x. skinny_gemm can, and is slow on a transposed weight."""
    if prepares and (not workspace or workspace.nbytes < _prepared_bytes(tokens, weight.shape[1])):
        return False
    few = FEW_ON_THE_CPU[weight.kind] if target_of(call.device).kind == "cpu" else FEW_TOKENS
    return bool((tokens > few) | ((weight.data.strides[0] == 1) & (weight.data.strides[1] > 1)))


def _prepared_bytes(tokens: Any, k: Any) -> Any:
    return tokens * ((k + 7) // 8 * 16)


def workspace_bytes(tokens: int, outputs: int, k: int, prepares: bool = False) -> int:
    """What `linear` allocates. It `prepares` x for a SiLU, and for activation order.

    torch may trace the lengths, so nothing here branches on them, and the size is never 0 or 1.
    """
    most = min(max(tokens - FEW_TOKENS, 0), 1) * SPLIT_BYTES
    size: int = min(most, (tokens + 32) * min(SPLIT_BYTES // 256, 64 * (outputs + 128)))
    return size + (_prepared_bytes(tokens, k) if prepares else 0) + 16


def plan(
    call: Call,
    *,
    x: Array,
    x_scale: Array | None,
    input_activation: str | None,
    workspace: Array | None,
    spec: ModuleSpec | None = None,
    choice: Sequence[Sym] | None = None,
    **_: Any,
) -> None:
    """The tuner gives `spec`, with its candidates built in, and the `choice` among them."""
    call.check_dtype(x, *FLOATS, *FP8)
    if input_activation and x.dtype not in HALVES:
        raise call.error("input_activation", 'be None, or "silu" for a 16-bit x', repr(input_activation))
    if x.dtype in FP8 and call.arguments["weight"].dtype not in FP8:
        raise call.error("x", "be float16 or bfloat16 unless the weight is an Fp8Weight", x.dtype, TypeError)
    if x.dtype == "float32" and call.arguments["weight_scale"]:
        raise call.error("x", "be float16 or bfloat16 for a quantised weight", x.dtype, TypeError)
    weight = checked_weight(call, "weight", ("outputs", "K"), HALVES[1] if x.dtype in FP8 else x.dtype)
    outputs, k = weight.shape
    scale_strides, shift = _x_scales(call, x, x_scale) if x.shape else ([], 0)
    dtype, runs = linear_rows(call, outputs, k, x_scale=(x_scale, scale_strides))
    if workspace:
        call.check_workspace(workspace, 0)
    variant = {"dtype": dtype, "weight": "w8a8" if x_scale else "float32" if x.dtype == "float32" else weight.kind}
    for tokens, rows in runs:
        many = _takes_gemm(call, tokens, weight, bool(input_activation or weight.order), workspace)
        module = spec or module_spec("gemm" if many else "skinny_gemm")
        silu = input_activation is not None
        launch_product(
            call, module, variant, tokens, rows, weight, x_shift=shift, silu=silu, workspace=workspace, choice=choice
        )


_linear = Op("linear", plan, **PARAMETERS)
_wv_split_k = Op("wvSplitK", plan, **PARAMETERS, cu_count=INT)


def _result_dtype(x: Any, bias: Any, asked: str | None) -> str:
    """Whatever is wrong with the arguments is left for the planner to say."""
    if asked in FLOATS:
        return asked
    if (own := dtype_name(getattr(x, "dtype", ""))) in FLOATS:
        return own
    return "float16" if dtype_name(getattr(bias, "dtype", "")) == "float16" else "bfloat16"


def _allocated(
    op: Op, x: Any, weight: Any, dtype: str, prepares: int, out: Any, workspace: Any, stream: Any
) -> tuple[Any, Any]:
    """The output, and the workspace if the call has a use for one. It `prepares` 0, 1 or 2 columns of x for each
    of K; for EXL3, that is whether it may decode the layer there."""
    try:
        *leading, k = x.shape
        outputs = weight.shape[0]
    except (AttributeError, IndexError, TypeError, ValueError):
        shape_of(op.name, "x", x), shape_of(op.name, "weight", weight)
        leading, k, outputs = [], 0, 0  # the planner refuses an array with no axis
    if out is None:
        out = op.empty(x, "x", stream, (*leading, outputs), dtype)
    if workspace is None:
        tokens = math.prod(leading)
        if op is exl3.linear_op:
            size = (exl3.linear_workspace_bytes if prepares else exl3.workspace_bytes)(tokens, *weight.shape)
            workspace = op.scratch(x, "x", stream, size)
        elif prepares or not capture.is_fixed(tokens) or tokens > FEW_TOKENS:
            workspace = op.scratch(
                x, "x", stream, workspace_bytes(tokens, outputs, k // max(prepares, 1), prepares > 0)
            )
    return out, workspace


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    x_scale: Any = None,
    out_dtype: Any = None,
    input_activation: str | None = None,
    out_gate: Any = None,
    path: str | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
) -> Any:
    """(x @ weight.T + bias) * out_gate. Returns `out`, or a new array of the library and device of x.

    `weight` is an array [outputs, K] of the dtype of x, an Fp8Weight, an Int4Weight or an Exl3Weight. An fp8 x needs
    `x_scale`. With input_activation="silu", a row of x is a gate half and an up half, and stands for silu(gate) * up.
    path="portable" keeps an Exl3Weight off the matrix instructions.
    """
    asked = None if out_dtype is None else dtype_name(out_dtype)
    dtype = "" if asked is None and x_scale is None else _result_dtype(x, bias, asked)
    if isinstance(weight, Exl3Weight):
        if x_scale is not None:
            raise ValueError("linear: x_scale must be None for an Exl3Weight, which takes no fp8 x")
        out, workspace = _allocated(exl3.linear_op, x, weight, dtype, path is None, out, workspace, stream)
        layer = weight.trellis, weight.suh, weight.svh, weight.bias, weight.codebook, *weight.shape
        exl3.linear_op.call(stream, out, x, *layer, bias, asked, input_activation, out_gate, path, workspace)
        return finished(out)
    if path is not None:
        raise ValueError(f"linear: path must be None unless the weight is an Exl3Weight, got {path!r}")
    data, scale, order, k, group = parts_of(weight)
    prepares = 2 if input_activation is not None else 0 if order is None else 1
    out, workspace = _allocated(_linear, x, weight, dtype, prepares, out, workspace, stream)
    _linear.call(
        stream, out, x, data, scale, order, k, group, bias, x_scale, asked, input_activation, out_gate, workspace
    )
    return finished(out)


def wvSplitK(weight: Any, x: Any, cu_count: int, bias: Any = None, *, out: Any = None, stream: Any = None) -> Any:
    """`linear` under the name and argument order of vLLM. `cu_count` has no effect: the launch rows size the grid."""
    result, workspace = _allocated(_wv_split_k, x, weight, "", 0, out, None, stream)
    _wv_split_k.call(stream, result, x, weight, None, None, 0, 0, bias, None, None, None, None, workspace, cu_count)
    return finished(result)

"""A mixture of experts: each token goes through the gated MLPs that a router chose, and their results are added."""

import math
from typing import Any

from ..arrays.dtypes import HALVES
from ..jit.config import module_spec
from . import exl3
from .arguments import FLOAT, IN, OPTION, OUT, shape_of
from .array import Array
from .exl3_weight import Exl3Stack
from .experts import Experts, workspace_bytes
from .linear import FEW_TOKENS
from .op import Op
from .operands import checked_weight, layout, parts_of, weight_parameters
from .plan import Call
from .tokens import checked_activation, moe_rows
from .trace import Real

MOST_SLOTS = 512  # AL_MOE_MOST_SLOTS


def _plan(
    call: Call,
    *,
    x: Array,
    topk_ids: Array,
    topk_weights: Array,
    limit: Real,
    workspace: Array,
    **_: Any,
) -> None:
    call.check_dtype(x, *HALVES)
    up = checked_weight(call, "gate_up", ("experts", "2 * inner", "hidden"), x.dtype)
    down = checked_weight(call, "down", ("experts", "hidden", "inner"), x.dtype)
    (count, hidden, inner), leading = down.shape, x.shape[:-1]
    if up.shape != (count, 2 * inner, hidden) or up.kind != down.kind:
        raise call.error("gate_up", f"be {down.kind} of shape {(count, 2 * inner, hidden)}", f"{up.kind} of {up.shape}")
    (top_k, runs), activation = moe_rows(call, hidden), checked_activation(call)
    call.check_workspace(workspace, workspace_bytes(top_k * math.prod(leading), hidden, inner, count))
    for tokens, rows in runs:
        weights = {
            name + suffix: value
            for name, weight in (("gate_up", up), ("down", down))
            for suffix, value in zip(("", "_scale", "_order", "_layout"), weight[2:], strict=True)
        }
        slots = tokens * top_k
        many = (tokens > FEW_TOKENS) & ((slots > MOST_SLOTS) | (slots > 8 * count))
        module = module_spec("gemm" if many else "skinny_gemm")
        call.launch(
            module,
            {"dtype": x.dtype, "weight": up.kind},
            "al_gemm_moe" if module.name == "gemm" else "al_moe",
            tokens=tokens,
            hidden=hidden,
            inner=inner,
            experts=count,
            top_k=top_k,
            **{name: own.array for name, own in rows.items()},
            out_strides=rows["out"].strides,
            x_layout=layout([rows["x"].strides[0] * (tokens != 1), x.strides[-1]]),
            **weights,
            ids_strides=rows["ids"].strides,
            ids_are_int64=topk_ids.dtype == "int64",
            weights_strides=rows["weights"].strides,
            weights_are_float32=topk_weights.dtype == "float32",
            activation=activation,
            limit=limit,
            workspace=workspace,
            workspace_bytes=workspace.nbytes,
        )


_moe = Op(
    "moe",
    _plan,
    out=OUT,
    x=IN,
    **weight_parameters("gate_up"),
    **weight_parameters("down"),
    topk_ids=IN,
    topk_weights=IN,
    activation=OPTION,
    limit=FLOAT,
    workspace=OUT,
)


def moe(
    x: Any,
    experts: Experts,
    topk_ids: Any,
    topk_weights: Any,
    *,
    activation: str = "silu",
    limit: float | None = None,
    path: str | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
) -> Any:
    """The sum, over each token's choices, of topk_weights * down(activation(gate(x), up(x))).

    An id that names no expert, such as -1, adds nothing. With g the gate, and u the up clamped to within `limit`:

        "silu"              silu(min(g, limit)) * u
        "silu_then_clamp"   min(silu(g), limit) * u
        "gpt_oss"           c * sigmoid(1.702 * c) * (u + 1), where c = min(g, limit)

    `path` is as for `linear`. Returns `out`, or a new array like x.
    """
    if not isinstance(experts, Experts):
        raise TypeError(f"moe: experts must be an Experts, got {type(experts).__name__}")
    if workspace is None:
        size = experts.workspace_bytes(math.prod(shape_of("moe", "topk_ids", topk_ids)), 1)
        workspace = _moe.scratch(x, "x", stream, size)
    clamp = math.inf if limit is None else limit
    values: tuple[Any, ...]
    if isinstance(experts.down, Exl3Stack):
        op, weights = (
            exl3.moe_op,
            (*experts.gate_up.arrays, *experts.down.arrays, experts.count, experts.hidden, experts.inner),
        )
        values = (x, *weights, topk_ids, topk_weights, activation, clamp, path, workspace)
    elif path is None:
        op, weights = _moe, (*parts_of(experts.gate_up), *parts_of(experts.down))
        values = (x, *weights, topk_ids, topk_weights, activation, clamp, workspace)
    else:
        raise ValueError(f"moe: path must be None unless the experts are of Exl3Weight, got {path!r}")
    if out is None:
        return op.call_into_new(x, "x", stream, *values)
    op.call(stream, out, *values)
    return out

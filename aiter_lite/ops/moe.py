"""A mixture of experts: each token goes through the gated MLPs that a router chose, and their results are added."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..jit.config import ModuleSpec, module_spec
from . import exl3, int4
from .arguments import FLOAT, IN, OPTION, OUT
from .array import Array
from .exl3_weight import Exl3Stack, Exl3Weight
from .host import Host, from_host, to_host
from .linear import FEW_TOKENS
from .op import Op
from .operands import DTYPES, check_workspace, checked_weight, layout, least, weight_parameters
from .plan import Call
from .tokens import checked_activation, moe_rows
from .trace import Real
from .weights import Fp8Weight, Int4Weight, dtype_name, parts_of, shape_of

MOST_SLOTS = 512  # AL_MOE_MOST_SLOTS
MOST_GEMM_SLOTS = 32768  # AL_GEMM_MOE_MOST_SLOTS
_QUANTISED = (Fp8Weight, Int4Weight, Exl3Stack)


def workspace_bytes(slots: Any, hidden: Any, inner: Any, count: Any) -> Any:
    """Of integers, or of a planner's traced ones."""
    return least(slots, MOST_GEMM_SLOTS) * (256 + 6 * hidden + 4 * inner) + 16 * count + 2048


def _format(weight: Any) -> str:
    if isinstance(weight, Exl3Weight | Exl3Stack):
        return "EXL3"
    if isinstance(weight, Int4Weight):
        return f"int4 in groups of {weight.group_size}"
    return dtype_name(parts_of(weight)[0].dtype)


def _stack(name: str, experts: Sequence[Sequence[Any]]) -> Any:
    """One weight [experts, rows, K], where each expert has the rows of its matrices in turn."""
    first = experts[0][0]

    def host(array: Any) -> Host:
        return to_host("Experts", name, array)

    def joined(rows_of: Callable[[Any], Host], pack: Callable[[Host], Host] = np.asarray) -> Any:
        matrices = [pack(np.concatenate(list(map(rows_of, own)))) for own in experts]
        return from_host("Experts", np.stack(matrices), parts_of(first)[0])

    if isinstance(first, Exl3Weight):
        return Exl3Stack.of(experts)
    if isinstance(first, Fp8Weight):
        width = max(weight.row_scales().shape[1] for own in experts for weight in own)
        scales = joined(lambda weight: np.broadcast_to(weight.row_scales(), (weight.shape[0], width)))
        return Fp8Weight(joined(lambda weight: host(weight.data)), scales)
    if not isinstance(first, Int4Weight):
        return joined(host)
    order, k = None, first.shape[1]
    if any(weight.order is not None for own in experts for weight in own):
        orders = np.array(
            [[np.arange(k) if w.order is None else host(w.order) for w in own] for own in experts], np.int32
        )
        if (orders != orders[:, :1]).any():
            raise ValueError("Experts: an expert's gate and up must have the same activation order")
        order = from_host("Experts", orders[:, 0], first.codes)
    groups = joined(lambda weight: int4.unpack_groups(host(weight.groups), weight.shape[0]), int4.pack_groups)
    return Int4Weight(joined(lambda weight: host(weight.codes)), groups, k, first.group_size, order)


class Experts:
    """The weights of a layer's experts. The constructor copies three sequences of weights into `gate_up` and `down`.

    Gates and ups are [inner, hidden], and downs [hidden, inner]. All are arrays, Fp8Weight, Int4Weight or Exl3Weight
    alike. Those of the last kind may differ in bitrate and codebook.
    """

    gate_up: Any
    down: Any

    def __init__(self, gate: Sequence[Any], up: Sequence[Any], down: Sequence[Any]) -> None:
        if not len(gate) == len(up) == len(down) > 0:
            raise ValueError(
                f"Experts: gate, up and down must each have a weight for every expert, "
                f"got {len(gate)}, {len(up)} and {len(down)}"
            )
        shape = shape_of("Experts", "gate[0]", gate[0])
        if len(shape) != 2:
            raise ValueError(f"Experts: gate[0] must have shape [inner, hidden], got {shape}")
        for name, weights, model, wanted in (
            ("gate", gate, gate, shape),
            ("up", up, gate, shape),
            ("down", down, down, shape[::-1]),
        ):
            for index, weight in enumerate(weights):
                if (got := shape_of("Experts", f"{name}[{index}]", weight)) != wanted:
                    raise ValueError(f"Experts: {name}[{index}] must have shape {wanted}, got {got}")
                if _format(weight) != _format(model[0]):
                    raise TypeError(f"Experts: {name}[{index}] must be {_format(model[0])}, got {_format(weight)}")
        self._set(_stack("gate and up", list(zip(gate, up, strict=True))), _stack("down", [[each] for each in down]))

    @classmethod
    def from_stacked(cls, gate_up: Any, down: Any) -> Self:
        """Uses [experts, 2 * inner, hidden], the gate's rows first, and [experts, hidden, inner] with no copy."""
        experts = cls.__new__(cls)
        experts._set(gate_up, down)
        return experts

    def _set(self, gate_up: Any, down: Any) -> None:
        first, second = shape_of("Experts", "gate_up", gate_up), shape_of("Experts", "down", down)
        if len(second) != 3 or first != (second[0], 2 * second[2], second[1]):
            raise ValueError(
                f"Experts: gate_up must be [experts, 2 * inner, hidden] and down [experts, hidden, inner], "
                f"got {first} and {second}"
            )
        if any(isinstance(gate_up, kind) != isinstance(down, kind) for kind in _QUANTISED):
            raise TypeError(f"Experts: down must be quantised as gate_up is, {_format(gate_up)}, got {_format(down)}")
        self.gate_up, self.down = gate_up, down
        self.count, self.hidden, self.inner = second

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The experts with `function` applied to each of their arrays: to move them to a device, say."""
        quantised = isinstance(self.down, _QUANTISED)
        return self.from_stacked(*(w.map(function) if quantised else function(w) for w in (self.gate_up, self.down)))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """What `moe` needs, if it is given a workspace."""
        of = exl3.moe_workspace_bytes if isinstance(self.down, Exl3Stack) else workspace_bytes
        size: int = of(tokens * top_k, self.hidden, self.inner, self.count)
        return size


def _plan(
    call: Call,
    *,
    x: Array,
    topk_ids: Array,
    topk_weights: Array,
    limit: Real,
    workspace: Array,
    spec: ModuleSpec | None = None,
    **_: Any,
) -> None:
    call.check_dtype(x, *DTYPES)
    up = checked_weight(call, "gate_up", ("experts", "2 * inner", "hidden"), x.dtype)
    down = checked_weight(call, "down", ("experts", "hidden", "inner"), x.dtype)
    (count, hidden, inner), leading = down.shape, x.shape[:-1]
    if up.shape != (count, 2 * inner, hidden) or up.kind != down.kind:
        raise call.error("gate_up", f"be {down.kind} of shape {(count, 2 * inner, hidden)}", f"{up.kind} of {up.shape}")
    (top_k, runs), activation = moe_rows(call, hidden), checked_activation(call)
    check_workspace(call, workspace, workspace_bytes(top_k * math.prod(leading), hidden, inner, count))
    for tokens, rows in runs:
        weights = {
            name + suffix: value
            for name, weight in (("gate_up", up), ("down", down))
            for suffix, value in zip(("", "_scale", "_order", "_layout"), weight[2:], strict=True)
        }
        slots = tokens * top_k
        many = (tokens > FEW_TOKENS) & ((slots > MOST_SLOTS) | (slots > 8 * count))
        module = spec or module_spec("gemm" if many else "skinny_gemm")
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
        workspace = _moe.empty(x, "x", stream, (size,), "uint8")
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

"""A mixture of experts: each token goes through the gated MLPs that a router chose, and their results are added."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..jit.config import ModuleSpec, module_spec
from . import int4
from .arguments import FLOAT, IN, OPTION, OUT
from .array import Array
from .host import Host, from_host, to_host
from .linear import FEW_TOKENS
from .op import Op
from .operands import DTYPES, check_apart, check_workspace, checked_weight, layout, token_runs, weight_parameters
from .plan import Call
from .trace import Real, Sym
from .weights import Fp8Weight, Int4Weight, dtype_name, parts_of, shape_of

MOST_SLOTS = 512  # AL_MOE_MOST_SLOTS
MOST_GEMM_SLOTS = 32768  # AL_GEMM_MOE_MOST_SLOTS


def workspace_bytes(slots: Any, hidden: Any, inner: Any, count: Any) -> Any:
    """Of integers, or of a planner's traced ones."""
    most = slots.min(MOST_GEMM_SLOTS) if isinstance(slots, Sym) else min(slots, MOST_GEMM_SLOTS)
    return most * (256 + 6 * hidden + 4 * inner) + 16 * count + 2048


def _format(weight: Any) -> str:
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

    Gates and ups are [inner, hidden], and downs [hidden, inner]. All are arrays, Fp8Weight or Int4Weight alike.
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
        if any(isinstance(gate_up, kind) != isinstance(down, kind) for kind in (Fp8Weight, Int4Weight)):
            raise TypeError(f"Experts: down must be quantised as gate_up is, {_format(gate_up)}, got {_format(down)}")
        self.gate_up, self.down = gate_up, down
        self.count, self.hidden, self.inner = second

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The experts with `function` applied to each of their arrays: to move them to a device, say."""
        quantised = isinstance(self.down, Fp8Weight | Int4Weight)
        return self.from_stacked(*(w.map(function) if quantised else function(w) for w in (self.gate_up, self.down)))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """What `moe` needs, if it is given a workspace."""
        size: int = workspace_bytes(tokens * top_k, self.hidden, self.inner, self.count)
        return size


def _plan(
    call: Call,
    *,
    out: Array,
    x: Array,
    topk_ids: Array,
    topk_weights: Array,
    activation: str | None,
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
    call.check_shape(x, (*leading, hidden))
    call.check_dtype(out, x.dtype)
    call.check_shape(out, x.shape)
    call.check_dtype(topk_ids, "int32", "int64")
    call.check_dtype(topk_weights, x.dtype, "float32")
    if not topk_ids.shape or not 1 <= topk_ids.shape[-1] <= MOST_SLOTS:
        raise call.error("topk_ids", f"have from 1 to {MOST_SLOTS} ids for each token", f"shape {topk_ids.shape}")
    top_k = topk_ids.shape[-1]
    call.check_shape(topk_ids, (*leading, top_k))
    call.check_shape(topk_weights, topk_ids.shape)
    if activation != "silu":
        raise call.error("activation", 'be "silu"', repr(activation))
    if not (limit.bits > 0) & (limit.bits <= 0x7FF << 52):
        raise call.error("limit", "be positive or None", limit.value)
    check_apart(call, [out, workspace])
    check_workspace(call, workspace, workspace_bytes(top_k * math.prod(leading), hidden, inner, count))

    operands = [(array, array.strides) for array in (out, x, topk_ids, topk_weights)]
    for tokens, (out_at, x_at, ids_at, weights_at), steps in token_runs(leading, operands):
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
            out=out_at,
            out_strides=[steps[0], out.strides[-1]],
            x=x_at,
            x_layout=layout([steps[1] * (tokens != 1), x.strides[-1]]),
            **weights,
            ids=ids_at,
            ids_strides=[steps[2], topk_ids.strides[-1]],
            ids_are_int64=topk_ids.dtype == "int64",
            weights=weights_at,
            weights_strides=[steps[3], topk_weights.strides[-1]],
            weights_are_float32=topk_weights.dtype == "float32",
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
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
) -> Any:
    """The sum, over each token's choices, of topk_weights * down(silu(gate(x)) * up(x)).

    An id that names no expert, such as -1, adds nothing. With `limit`, the gate is first clamped to at most that, and
    the up to within it. Returns `out`, or a new array like x.
    """
    if not isinstance(experts, Experts):
        raise TypeError(f"moe: experts must be an Experts, got {type(experts).__name__}")
    if workspace is None:
        size = experts.workspace_bytes(math.prod(shape_of("moe", "topk_ids", topk_ids)), 1)
        workspace = _moe.empty(x, "x", stream, (size,), "uint8")
    clamp = math.inf if limit is None else limit
    values = (
        x,
        *parts_of(experts.gate_up),
        *parts_of(experts.down),
        topk_ids,
        topk_weights,
        activation,
        clamp,
        workspace,
    )
    if out is None:
        return _moe.call_into_new(x, "x", stream, *values)
    _moe.call(stream, out, *values)
    return out

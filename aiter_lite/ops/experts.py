"""The weights of a layer's experts, stacked."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..arrays.view import Host
from . import exl3, int4
from .arguments import dtype_name, shape_of
from .exl3_weight import Exl3Stack, Exl3Weight
from .fp8_weight import Fp8Weight
from .host import from_host, joined, to_host
from .int4_weight import Int4Weight
from .operands import parts_of
from .trace import least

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
    return dtype_name(parts_of(weight)[0].dtype) + " with scales" * isinstance(weight, Fp8Weight)


def _stack(name: str, experts: Sequence[Sequence[Any]]) -> Any:
    """One weight [experts, rows, K], where each expert has the rows of its matrices in turn."""
    first, weights = experts[0][0], [weight for own in experts for weight in own]
    if isinstance(first, Exl3Weight):
        return Exl3Stack.of(experts)

    def stacked(arrays: Sequence[Any]) -> Any:
        rows, *rest = arrays[0].shape
        return joined("Experts", name, arrays, (len(experts), len(experts[0]) * rows, *rest))

    def host(array: Any) -> Host:
        return to_host("Experts", name, array)

    if isinstance(first, Fp8Weight):
        data, scales = stacked([weight.data for weight in weights]), [weight.scale for weight in weights]
        if all(weight.has_whole_blocks for weight in weights):
            return Fp8Weight(data, stacked(scales))
        rows = np.reshape(np.broadcast_arrays(*map(Fp8Weight.row_scales, weights)), (*data.shape[:2], -1))
        return Fp8Weight(data, from_host("Experts", rows, first.data))
    if not isinstance(first, Int4Weight):
        return stacked(weights)
    order, (outputs, k) = None, first.shape
    if any(weight.order is not None for weight in weights):
        orders = np.array(
            [[np.arange(k) if w.order is None else host(w.order) for w in own] for own in experts], np.int32
        )
        if (orders != orders[:, :1]).any():
            raise ValueError("Experts: an expert's gate and up must have the same activation order")
        order = from_host("Experts", orders[:, 0], first.codes)
    if outputs % int4.SCALE_ROWS:  # a tile of scales then has rows of two matrices
        words = [np.concatenate([int4.unpack_groups(host(w.groups), outputs) for w in own]) for own in experts]
        groups = from_host("Experts", np.stack(list(map(int4.pack_groups, words))), first.codes)
    else:
        groups = stacked([weight.groups for weight in weights])
    return Int4Weight(stacked([weight.codes for weight in weights]), groups, k, first.group_size, order)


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

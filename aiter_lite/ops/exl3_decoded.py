"""A trellis-coded layer for many tokens: it is decoded once, into the workspace, and `gemm` multiplies by that."""

from collections.abc import Sequence
from typing import Any

from ..jit.config import module_spec
from .array import Array
from .operands import layout, least
from .plan import Call
from .tokens import Rows, Runs, typed_layout
from .trace import Int, Sym
from .trellis import padded

LEAST_TOKENS = 192
_PART, _MOST_PARTS = 2048, 8  # tokens at a time, unless that would make more parts
_NOTE = 16  # bytes


def workspace_bytes(tokens: Any, outputs: Any, k: Any) -> Any:
    """Of integers, or of traced ones."""
    beyond = tokens - least(tokens, _PART * _MOST_PARTS)
    rows = least(tokens, _PART) + (beyond + _MOST_PARTS - 1) // _MOST_PARTS
    return 2 * padded(outputs) * padded(k) + rows * (2 * padded(k) + 4 * padded(outputs) + _NOTE)


def launch(call: Call, runs: Runs, outputs: Sym, k: Sym, form: Sequence[Int], workspace: Array) -> None:
    given, spec, n, depth = call.arguments, module_spec("exl3"), padded(outputs), padded(k)
    decoded = workspace
    call.launch(
        spec, {}, "al_exl3_decode", outputs=outputs, k=k, decoded=decoded, trellis=given["trellis"], format=form
    )
    for tokens, rows in runs:
        parts = int(least((tokens + _PART - 1) // _PART, _MOST_PARTS))
        most = (tokens + parts - 1) // parts
        sums = decoded.after(2 * n * depth)
        rotated = sums.after(4 * n * most)
        notes = rotated.after(2 * depth * most)
        for part in range(parts):
            count = most if part + 1 < parts else tokens - part * most
            own = {name: _from(each, part * most) for name, each in rows.items()}
            x = own.pop("x")
            call.launch(
                spec,
                {},
                "al_exl3_rotate",
                tokens=count,
                k=k,
                rotated=rotated,
                notes=notes,
                x=x.array,
                x_layout=typed_layout(x),
                suh=given["suh"],
                silu=given["input_activation"] is not None,
            )
            call.launch(
                module_spec("gemm"),
                {"dtype": "float16", "weight": "dense"},
                "al_gemm",
                tokens=count,
                outputs=n,
                k=depth,
                out=sums,
                out_strides=[n, 1],
                out_is_float32=True,
                x=rotated,
                x_layout=layout([depth, 1], shifts=(0, 31)),
                weight=decoded,
                weight_layout=layout([depth, 1]),
                bias_strides=[0, 0],
                **dict.fromkeys(("x_scale", "weight_scale", "order", "bias", "gate", "workspace", "choice")),
                **dict.fromkeys(("bias_is_float32", "gate_stride", "gate_is_float32", "silu", "workspace_bytes"), 0),
            )
            call.launch(
                spec,
                {},
                "al_exl3_finish",
                tokens=count,
                outputs=outputs,
                **{name: each.array for name, each in own.items()},
                **{f"{name}_layout": typed_layout(each) for name, each in own.items()},
                sums=sums,
                notes=notes,
                svh=given["svh"],
                own_bias=given["own_bias"],
            )


def _from(rows: Rows, token: Int) -> Rows:
    return rows._replace(array=rows.array and rows.array.after(token * rows.strides[0] * rows.array.itemsize))

"""The two halves of trellis-coded experts, for an engine that sorts its rows by expert itself.

Expert e has the sorted rows from bounds[e] up to bounds[e + 1]. A call works on a window of them: its row r is the
sorted row row_offset + r. A row that no expert has gives zeros.
"""

import math
from typing import Any

from ..arrays.dtypes import FLOATS
from ..arrays.producers import finished
from . import exl3
from .arguments import dtype_name, shape_of
from .exl3_weight import Exl3Stack
from .experts import Experts
from .op import Op


def _check(op: Op, experts: Experts, row_offset: int) -> None:
    if not isinstance(experts, Experts) or not isinstance(experts.down, Exl3Stack):
        raise TypeError(f"{op.name}: experts must be an Experts of Exl3Weight")
    if not hasattr(row_offset, "__index__"):
        raise TypeError(f"{op.name}: row_offset must be an integer, got {type(row_offset).__name__}")


def _run(
    op: Op,
    stack: Exl3Stack,
    x: Any,
    rows: int,
    dtype: str,
    options: tuple[Any, ...],
    out: Any,
    workspace: Any,
    stream: Any,
) -> Any:
    sides = 2 if op is exl3.gate_up_op else 1
    count, outputs, k = stack.shape[0], stack.shape[1] // sides, stack.shape[2]
    if out is None:
        out = op.empty(x, "x", stream, (rows, outputs), dtype)
    else:
        rows = math.prod(shape_of(op.name, "out", out)[:1])
    if workspace is None:
        workspace = op.scratch(x, "x", stream, exl3.grouped_workspace_bytes(rows, outputs, k, sides, count))
    op.call(stream, out, x, *stack.arrays, count, outputs, k, *options, workspace)
    return finished(out)


def grouped_gate_up(
    x: Any,
    experts: Experts,
    bounds: Any,
    row_index: Any,
    *,
    row_offset: int = 0,
    activation: str = "silu",
    limit: float | None = None,
    path: str | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
) -> Any:
    """activation(gate(x[t]), up(x[t])) for each sorted row, where t is its entry of `row_index`.

    The window has the rows of `out`. Without that, it runs to the end of `row_index`, and has the dtype of x.
    """
    op = exl3.gate_up_op
    _check(op, experts, row_offset)
    rows = max(math.prod(shape_of(op.name, "row_index", row_index)) - max(row_offset, 0), 0)
    dtype = dtype_name(getattr(x, "dtype", ""))
    options = (bounds, row_index, row_offset, activation, math.inf if limit is None else limit, path)
    return _run(
        op,
        experts.gate_up,
        x,
        rows,
        dtype if dtype in FLOATS else "float32",
        options,
        out,
        workspace,
        stream,
    )


def grouped_down(
    x: Any,
    experts: Experts,
    bounds: Any,
    *,
    row_offset: int = 0,
    path: str | None = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
) -> Any:
    """down(x[r]) for each row of the window, without any routing weight. It is fp32, unless `out` has another dtype."""
    op = exl3.down_op
    _check(op, experts, row_offset)
    rows, options = math.prod(shape_of(op.name, "x", x)[:1]), (bounds, None, row_offset, "silu", math.inf, path)
    return _run(op, experts.down, x, rows, "float32", options, out, workspace, stream)

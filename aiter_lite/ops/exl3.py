"""The ops behind `linear` and `moe` for trellis-coded weights, and the two halves of an expert for sorted rows."""

import functools
import math
from typing import Any

from ..arrays.device import Device
from ..arrays.dtypes import FLOATS
from ..jit.config import module_spec
from . import exl3_decoded
from .arguments import FLOAT, IN, INT, OPTION, OPTIONAL_IN, OUT, Kind
from .array import Array
from .module import Module
from .op import Op
from .plan import Call, target_of
from .tokens import Rows, checked_activation, linear_rows, moe_rows, typed_arguments
from .trace import Int, Real, Sym, least
from .trellis import CODEBOOKS, TILE, padded

MOST_TOKENS, MOST_SLOTS, MOST_BLOCKS = 2048, 16384, 1024  # as in exl3.h
MOST_WEIGHTS, MOST_EXPERTS, MOST_ROWS = 1 << 34, 1 << 16, 1 << 30
PATHS = (None, "portable")
_CODED = {"weights": "coded"}
_STACK_PARTS = {"": IN, "_formats": IN, "_suh": IN, "_svh": IN, "_bias": OPTIONAL_IN}


def workspace_bytes(rows: Any, outputs: Any, k: Any, sides: int = 1, most: int = MOST_TOKENS) -> Any:
    """These take integers, or traced ones."""
    return (
        least(rows, most) * sides * (2 * padded(k) + 4 * padded(outputs) + 16)
        + least(rows, 32) * 512 * MOST_BLOCKS
        + 1024
    )


def linear_workspace_bytes(tokens: int, outputs: int, k: int) -> int:
    """What is fastest. torch may trace `tokens`, so nothing branches on it."""
    many = min(max(tokens + 1 - exl3_decoded.LEAST_TOKENS, 0), 1)
    size: int = max(workspace_bytes(tokens, outputs, k), many * exl3_decoded.workspace_bytes(tokens, outputs, k))
    return size


def grouped_workspace_bytes(rows: Any, outputs: Any, k: Any, sides: int, count: Any) -> Any:
    return workspace_bytes(rows, outputs, k, sides, MOST_SLOTS) + least(rows, MOST_SLOTS) * 64 + 4 * count + 1024


def moe_workspace_bytes(slots: Any, hidden: Any, inner: Any, count: Any) -> Any:
    """The first half needs more than the second."""
    return grouped_workspace_bytes(slots, inner, hidden, 2, count) + least(slots, MOST_SLOTS) * 4 * inner


def exl3_path(device: object, path: str | None = None) -> str:
    """How a call with this `path` multiplies on a device, or under `simulate`: "matrix" or "portable"."""
    if path not in PATHS:
        raise ValueError(f'exl3_path: path must be None or "portable", got {path!r}')
    module = Module(module_spec("exl3"), _CODED, Device.parse(device))
    return "matrix" if module.al_exl3_uses_matrix(path is not None) else "portable"


def _is_portable(call: Call) -> bool:
    if (path := call.arguments["path"]) not in PATHS:
        raise call.error("path", 'be None or "portable"', repr(path))
    return path is not None


def _check_array(call: Call, array: Array | None, dtype: str, shape: tuple[Int, ...], contiguous: bool = True) -> None:
    if array:
        call.check_dtype(array, dtype)
        call.check_shape(array, shape)
        if contiguous and not array.contiguous:
            raise call.error(array.name, "be contiguous", f"strides {array.strides}")
        if array.name not in ("bounds", "row_index") and target_of(call.device).kind != "cpu" and array.pointer % 16:
            raise call.error(array.name, "be aligned to 16 bytes", hex(array.pointer.value))


def _check_size(call: Call, name: str, outputs: Int, k: Int) -> None:
    if outputs < 1 or k < 1 or outputs > 1 << 24 or k > 1 << 24 or padded(outputs) * padded(k) > MOST_WEIGHTS:
        raise call.error(name, f"have 1 to {MOST_WEIGHTS} weights in a layer, and no axis over 2^24", (outputs, k))


def _plan_linear(
    call: Call,
    *,
    x: Array,
    trellis: Array,
    suh: Array,
    svh: Array,
    own_bias: Array | None,
    codebook: str,
    outputs: Sym,
    k: Sym,
    bias: Array | None,
    input_activation: str | None,
    workspace: Array,
    **_: Any,
) -> None:
    """Exl3Weight has checked the weight's shapes already, but an array can be changed in place."""
    call.check_dtype(x, *FLOATS)
    _check_size(call, trellis.name, outputs, k)
    words = trellis.shape[-1] if trellis.shape else 0
    _check_array(call, trellis, "int16", (padded(k) // TILE, padded(outputs) // TILE, words), contiguous=False)
    down, across, along = trellis.strides
    if across != words or along != 1 or down % 8 or not 0 <= down < 1 << 30:
        raise call.error(
            trellis.name, "have contiguous rows of tiles, a multiple of 8 apart", f"strides {trellis.strides}"
        )
    for array, length in (suh, k), (svh, outputs), (own_bias, outputs):
        _check_array(call, array, "float16", (padded(length),))
    if own_bias and bias and len(bias.shape) == 1 and bias.size:
        raise call.error("bias", "be None, or have an axis of tokens, for a layer whose own bias is added", bias.shape)
    _dtype, runs = linear_rows(call, outputs, k)
    form: list[Int] = [0, down, words // 8, CODEBOOKS.index(codebook)]
    call.check_workspace(workspace, workspace_bytes(math.prod(x.shape[:-1]), outputs, k))
    many = runs and not _is_portable(call) and runs[0][0] >= exl3_decoded.LEAST_TOKENS
    if many and workspace.nbytes >= exl3_decoded.workspace_bytes(runs[0][0], outputs, k):
        exl3_decoded.launch(call, runs, outputs, k, form, workspace)
        return
    for tokens, rows in runs:
        call.launch(
            module_spec("exl3"),
            _CODED,
            "al_exl3_linear",
            tokens=tokens,
            outputs=outputs,
            k=k,
            **typed_arguments(rows),
            trellis=trellis,
            format=form,
            suh=suh,
            svh=svh,
            own_bias=own_bias,
            silu=input_activation is not None,
            portable=_is_portable(call),
            workspace=workspace,
            workspace_bytes=workspace.nbytes,
        )


linear_op = Op(
    "linear_exl3",
    _plan_linear,
    out=OUT,
    x=IN,
    trellis=IN,
    suh=IN,
    svh=IN,
    own_bias=OPTIONAL_IN,
    codebook=OPTION,
    outputs=INT,
    k=INT,
    bias=OPTIONAL_IN,
    out_dtype=OPTION,
    input_activation=OPTION,
    out_gate=OPTIONAL_IN,
    path=OPTION,
    workspace=OUT,
)


def _stack_parameters(name: str) -> dict[str, Kind]:
    """For the arrays of an Exl3Stack."""
    return {name + part: kind for part, kind in _STACK_PARTS.items()}


def _checked_stack(call: Call, name: str, count: Int, sides: int, outputs: Int, k: Int) -> dict[str, Any]:
    arrays = {part: call.arguments[part] for part in _stack_parameters(name)}
    trellis, formats, suh, svh, bias = arrays.values()
    _check_size(call, name, sides * outputs, k)
    if count > MOST_EXPERTS:
        raise call.error(name, f"have at most {MOST_EXPERTS} experts", count)
    _check_array(call, trellis, "int16", (trellis.size,))
    _check_array(call, formats, "int32", (count, sides, 8))
    for array, length in (suh, k), (svh, outputs), (bias, outputs):
        _check_array(call, array, "float16", (count, sides, padded(length)))
    return arrays


def _plan_moe(
    call: Call, *, x: Array, count: Sym, hidden: Sym, inner: Sym, limit: Real, workspace: Array, **_: Any
) -> None:
    call.check_dtype(x, *FLOATS)
    stacks = _checked_stack(call, "gate_up", count, 2, inner, hidden) | _checked_stack(
        call, "down", count, 1, hidden, inner
    )
    top_k, runs = moe_rows(call, hidden)
    call.check_workspace(workspace, moe_workspace_bytes(top_k * math.prod(x.shape[:-1]), hidden, inner, count))
    for tokens, rows in runs:
        ids = rows.pop("ids")
        call.launch(
            module_spec("exl3"),
            _CODED,
            "al_exl3_moe",
            tokens=tokens,
            hidden=hidden,
            inner=inner,
            experts=count,
            top_k=top_k,
            **typed_arguments(rows),
            **stacks,
            ids=ids.array,
            ids_strides=ids.strides,
            ids_are_int64=call.arguments["topk_ids"].dtype == "int64",
            activation=checked_activation(call),
            limit=limit,
            portable=_is_portable(call),
            workspace=workspace,
            workspace_bytes=workspace.nbytes,
        )


_OPTIONS = {"activation": OPTION, "limit": FLOAT, "path": OPTION, "workspace": OUT}

moe_op = Op(
    "moe_exl3",
    _plan_moe,
    out=OUT,
    x=IN,
    **_stack_parameters("gate_up"),
    **_stack_parameters("down"),
    count=INT,
    hidden=INT,
    inner=INT,
    topk_ids=IN,
    topk_weights=IN,
    **_OPTIONS,
)


def _plan_grouped(
    sides: int,
    call: Call,
    *,
    out: Array,
    x: Array,
    count: Sym,
    outputs: Sym,
    k: Sym,
    bounds: Array,
    row_index: Array | None,
    row_offset: Sym,
    limit: Real,
    workspace: Array,
    **_: Any,
) -> None:
    trellis, formats, suh, svh, bias = _checked_stack(call, "experts", count, sides, outputs, k).values()
    for array, width in (x, k), (out, outputs):
        call.check_dtype(array, *FLOATS)
        if len(array.shape) != 2 or array.shape[1] != width or array.shape[0] > MOST_ROWS:
            raise call.error(array.name, f"have shape [rows, {width}]", array.shape)
    rows = out.shape[0]
    if not 0 <= row_offset <= MOST_ROWS - rows:
        raise call.error("row_offset", f"be from 0 to {MOST_ROWS - rows}", row_offset)
    _check_array(call, bounds, "int32", (count + 1,))
    if row_index:
        _check_array(call, row_index, "int32", (row_index.size,))
        if row_index.size < row_offset + rows:
            raise call.error(row_index.name, f"have row_offset + rows = {row_offset + rows} entries", row_index.size)
    else:
        call.check_shape(x, (rows, k))
    call.check_apart(out, workspace)
    call.check_workspace(workspace, grouped_workspace_bytes(rows, outputs, k, sides, count))
    call.launch(
        module_spec("exl3"),
        _CODED,
        "al_exl3_grouped",
        rows=rows,
        outputs=outputs,
        k=k,
        experts=count,
        sides=sides,
        **typed_arguments({"out": Rows(out, [*out.strides]), "x": Rows(x, [*x.strides])}),
        x_rows=x.shape[0],
        trellis=trellis,
        formats=formats,
        suh=suh,
        svh=svh,
        own_bias=bias,
        bounds=bounds,
        row_index=row_index,
        index_count=row_index.size if row_index else 0,
        row_offset=row_offset,
        activation=checked_activation(call),
        limit=limit,
        portable=_is_portable(call),
        workspace=workspace,
        workspace_bytes=workspace.nbytes,
    )


gate_up_op, down_op = (
    Op(
        name,
        functools.partial(_plan_grouped, sides),
        out=OUT,
        x=IN,
        **_stack_parameters("experts"),
        count=INT,
        outputs=INT,
        k=INT,
        bounds=IN,
        row_index=OPTIONAL_IN,
        row_offset=INT,
        **_OPTIONS,
    )
    for name, sides in (("grouped_gate_up", 2), ("grouped_down", 1))
)

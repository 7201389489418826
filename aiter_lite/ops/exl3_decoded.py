"""A trellis-coded layer for many tokens: it is decoded once, into the workspace, and `gemm` multiplies by that."""

from collections.abc import Sequence
from typing import Any

from ..jit.config import module_spec
from .array import Array
from .operands import Weight, layout
from .plan import Call
from .product import launch_product
from .tokens import Rows, Runs, typed_arguments
from .trace import Int, Sym, least
from .trellis import padded

LEAST_TOKENS = 192
GEMM = {"dtype": "float16", "weight": "dense"}
_DECODED = {"weights": "decoded"}
_PART, _MOST_PARTS = 2048, 8  # tokens at a time, unless that would make more parts
_NOTE = 16  # bytes


def workspace_bytes(tokens: Any, outputs: Any, k: Any) -> Any:
    """Of integers, or of traced ones."""
    beyond = tokens - least(tokens, _PART * _MOST_PARTS)
    rows = least(tokens, _PART) + (beyond + _MOST_PARTS - 1) // _MOST_PARTS
    return 2 * padded(outputs) * padded(k) + rows * (2 * padded(k) + 4 * padded(outputs) + _NOTE)


def launch(call: Call, runs: Runs, outputs: Sym, k: Sym, form: Sequence[Int], workspace: Array) -> None:
    given, spec, n, depth = call.arguments, module_spec("exl3"), padded(outputs), padded(k)
    decoded, matrix = workspace, Weight("dense", (n, depth), workspace, None, None, layout([depth, 1]))
    call.launch(
        spec, _DECODED, "al_exl3_decode", outputs=outputs, k=k, decoded=decoded, trellis=given["trellis"], format=form
    )
    for tokens, rows in runs:
        parts = int(least((tokens + _PART - 1) // _PART, _MOST_PARTS))
        most = (tokens + parts - 1) // parts
        sums = Rows(decoded.after(2 * n * depth, "float32"), [n, 1])
        rotated = Rows(decoded.after(2 * n * depth + 4 * n * most, "float16"), [depth, 1])
        notes = decoded.after(2 * n * depth + (4 * n + 2 * depth) * most)
        for part in range(parts):
            count = most if part + 1 < parts else tokens - part * most
            own = {name: each.after(part * most * each.strides[0]) for name, each in rows.items()}
            before = {"rotated": rotated.array, "suh": given["suh"], "silu": given["input_activation"] is not None}
            before |= typed_arguments({"x": own.pop("x")})
            call.launch(spec, _DECODED, "al_exl3_rotate", tokens=count, k=k, notes=notes, **before)
            launch_product(call, module_spec("gemm"), GEMM, count, {"out": sums, "x": rotated}, matrix)
            after = {"sums": sums.array, "svh": given["svh"], "own_bias": given["own_bias"], **typed_arguments(own)}
            call.launch(spec, _DECODED, "al_exl3_finish", tokens=count, outputs=outputs, notes=notes, **after)

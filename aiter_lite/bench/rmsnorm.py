"""The workloads of the RMSNorm family.

A mode is a source, alone or with an output: `add`, `norm-fp8`, `silu-mxfp4`. `g128` marks groups with fp32 scales.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..arrays.dtypes import FLOATS, numpy_dtype
from ..arrays.view import Shape
from ..gpu import to_numpy
from ..ops import quantize, rmsnorm, rmsnorm_quant
from ..reference import quantize as quantize_reference
from ..reference import rmsnorm as reference
from ..reference.compare import ulps
from .workload import Arrays, Family, Operand, Workload

EPSILON = 1e-6
CHECKED_COLUMNS = 1 << 15  # rows from each end are checked, up to about this many elements


class Output(NamedTuple):
    dtype: str
    group: int = 0
    scale: str = "float32"


OUTPUTS = {
    **{
        name + (f"g{group}" if group else ""): Output(dtype, group)
        for name, dtype in {"int8": "int8", "fp8": "float8_e4m3fn", "fnuz": "float8_e4m3fnuz"}.items()
        for group in (0, 32, 64, 128)
    },
    "mxfp8": Output("float8_e4m3fn", 32, "uint8"),
    "mxfp4": Output("uint8", 32, "uint8"),
}
SOURCES = ("norm", "add", "smooth", "addsmooth", "quantize", "silu")


def _call(source: str, output: Output | None, a: Arrays) -> None:
    added = (a["residual"], a["total"]) if "residual" in a else ()
    if output is None:
        op: Any = rmsnorm.add_rmsnorm if added else rmsnorm.rmsnorm
        op(a["out"], a["x"], *added, a["weight"], EPSILON)
    elif "weight" not in a:
        quantize.quantize(
            a["out"], a["x"], a["scale"], group_size=output.group, activation="silu" if source == "silu" else None
        )
    else:
        op = {
            "norm": rmsnorm_quant.rmsnorm_quant,
            "add": rmsnorm_quant.add_rmsnorm_quant,
            "smooth": rmsnorm_quant.rmsnorm2d_fwd_with_smoothquant,
            "addsmooth": rmsnorm_quant.rmsnorm2d_fwd_with_add_smoothquant,
        }[source]
        smooth = (a["xscale"],) if "xscale" in a else ()
        op(a["out"], a["x"], *added, *smooth, a["scale"], a["weight"], EPSILON, group_size=output.group)


def _fault(source: str, output: Output | None, arrays: Arrays, strict: bool) -> str | None:
    count = max(1, CHECKED_COLUMNS // arrays["x"].shape[-1])
    a = {
        name: np.concatenate([to_numpy(array[:count]), to_numpy(array[-count:])]) if array.ndim > 1 else to_numpy(array)
        for name, array in arrays.items()
    }
    if "weight" in a:
        exact, total = reference.rms_norm(a["x"], a["weight"], EPSILON, residual=a.get("residual"))
        exact = exact * a.get("xscale", 1)
        if total is not None and total.tobytes() != a["total"].tobytes():
            return "the stored sum differs"
    else:
        exact = quantize_reference.silu_multiply(a["x"]) if source == "silu" else a["x"].astype(np.float64)
    if output is None:
        error = ulps(a["out"], exact)
        return f"{error:.3g} ulps off" if error > reference.tolerance(a["out"].dtype) * (1 if strict else 8) else None

    e8m0 = output.scale != "float32"
    scales = quantize_reference.decode_e8m0(a["scale"]) if e8m0 else a["scale"].astype(np.float64)
    got = quantize_reference.Quantised(quantize_reference.unpack_codes(a["out"]), scales)
    slack = np.abs(exact) * (0 if strict else 2**-6)  # a peer may round to 16 bits on the way
    return quantize_reference.fault(got, exact - slack, exact + slack, output.group, e8m0=e8m0)


def _workload(mode: str, shape: Shape, dtype: str) -> Workload:
    source, _, name = mode.partition("-")
    output, element, single = OUTPUTS.get(name), numpy_dtype(dtype), np.dtype(np.float32)
    if len(shape) != 2 or (output and shape[1] % max(1, output.group)):
        raise ValueError(f"{mode} takes a shape ROWSxHIDDEN, with a hidden size that its groups divide")
    rows, n = shape
    operands = {
        "x": Operand("in", (rows, 2 * n if source == "silu" else n), element),
        "out": Operand("out", shape, element),
    }
    if source not in ("quantize", "silu"):
        operands["weight"] = Operand("shared", (n,), element)
    if "add" in source:
        operands |= {"residual": Operand("in", shape, element), "total": Operand("out", shape, element)}
    if "smooth" in source:
        operands["xscale"] = Operand("shared", (n,), single)
    if output:
        operands["out"] = Operand("out", (rows, n // 2 if output.dtype == "uint8" else n), numpy_dtype(output.dtype))
        operands["scale"] = Operand("out", (rows, n // (output.group or n)), np.dtype(output.scale))
    return Workload(
        mode,
        shape,
        dtype,
        operands,
        functools.partial(_call, source, output),
        functools.partial(_fault, source, output),
    )


FAMILY = Family(
    _workload,
    modes=["norm", "add", *(f"{source}-{output}" for source in SOURCES for output in OUTPUTS)],
    usual_modes=["norm", "add", "add-fp8", "add-fp8g128", "norm-mxfp4"],
    usual_shapes=[
        (1, 4096),
        (32, 7168),
        (256, 5120),
        (2048, 2560),
        (4096, 7168),
        (16384, 4096),
        (65536, 128),
        (1024, 65536),
    ],
    sweep_shapes=[
        (rows, n) for n in (1024, 2048, 2560, 4096, 5120, 6144, 7168) for rows in (1, 4, 16, 64, 256, 1024, 4096, 16384)
    ],
    awkward_shapes=[(37, 96), (5, 1001), (3, 5120), (1100, 4096), (65, 65536), (2, 600_064)],
    dtypes=FLOATS,
)

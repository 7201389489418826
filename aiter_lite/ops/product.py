"""The launch of one product, by `gemm` or `skinny_gemm`."""

from collections.abc import Mapping, Sequence

from ..jit.config import ModuleSpec, Variant
from .array import Array
from .operands import WHOLE, Weight, layout
from .plan import Call
from .tokens import Rows
from .trace import Int, Sym

_ABSENT = Rows(None, [0, 0])


def launch_product(
    call: Call,
    module: ModuleSpec,
    variant: Variant,
    tokens: Int,
    rows: Mapping[str, Rows],
    weight: Weight,
    *,
    x_shift: int = WHOLE,
    silu: bool = False,
    workspace: Array | None = None,
    choice: Sequence[Sym] | None = None,
) -> None:
    """`rows` has `out` and `x`, and may have `x_scale`, `bias` and `gate`."""
    out, x, x_scale, bias, gate = (rows.get(name, _ABSENT) for name in ("out", "x", "x_scale", "bias", "gate"))
    assert x.array
    e8m0 = bool(x_scale.array and x_scale.array.itemsize == 1)
    call.launch(
        module,
        variant,
        "al_gemm" if module.name == "gemm" else "al_linear",
        tokens=tokens,
        outputs=weight.shape[0],
        k=weight.shape[1],
        out=out.array,
        out_strides=out.strides,
        out_is_float32=out.is_float32,
        x=x.array,
        x_scale=x_scale.array,
        x_layout=layout(
            [x.strides[0] * (tokens != 1), x.strides[1]], x_scale.strides, (0, x_shift), x.array.dtype, e8m0
        ),
        weight=weight.data,
        weight_scale=weight.scale,
        weight_layout=weight.layout,
        order=weight.order,
        bias=bias.array,
        bias_strides=bias.strides,
        bias_is_float32=bias.is_float32,
        gate=gate.array,
        gate_stride=gate.strides[0],
        gate_is_float32=gate.is_float32,
        silu=silu,
        workspace=workspace,
        workspace_bytes=workspace.nbytes if workspace else 0,
        choice=choice,
    )

"""The RMSNorm family, with the names and argument order of aiter.

Per row, in fp32: z = input + residual_in; out = z * rsqrt(mean(z * z) + epsilon) * weight. A non-zero
`use_model_sensitive_rmsnorm` (T5 mode) rounds z and the normalised value to the input's dtype first, as transformers
does. `gemma_norm` multiplies by weight + 1.
"""

from typing import Any

from ..arrays.dtypes import FLOATS
from ..jit.config import module_spec
from .arguments import FLAG, FLOAT, IN, OUT
from .array import Array
from .op import Op
from .plan import Call
from .trace import Real

MODES = {"weight": IN, "epsilon": FLOAT, "use_model_sensitive_rmsnorm": FLAG, "gemma_norm": FLAG}


def check_input(call: Call, input: Array) -> None:
    call.check_dtype(input, *FLOATS)
    if not input.shape:
        raise call.error(input.name, "have at least one axis", "a 0-d array")


def norm_arguments(
    call: Call,
    alike: dict[str, Array | None],
    *,
    input: Array,
    weight: Array,
    epsilon: Real,
    use_model_sensitive_rmsnorm: bool,
    gemma_norm: bool,
    residual_in: Array | None = None,
    residual_out: Array | None = None,
) -> dict[str, Any]:
    """Checks what the whole family shares, and names it as the C header does. `alike` are further arrays of the
    input's shape and dtype."""
    check_input(call, input)
    call.check_dtype(weight, input.dtype, "float32")
    call.check_shape(weight, input.shape[-1:])
    rows = {"input": input, "residual_in": residual_in, "residual_out": residual_out, **alike}
    for array in filter(None, rows.values()):
        call.check_dtype(array, input.dtype)
        call.check_shape(array, input.shape)
    if residual_out and len(input.shape) == 1:
        call.check_apart(residual_out, among=[weight, call.arguments.get("xscale")])
    if not epsilon.is_finite_and_not_negative():
        raise call.error("epsilon", "be finite and not negative", epsilon.value)
    return {
        "rank": len(input.shape),
        "shape": input.shape,
        **rows,
        **{f"{name}_strides": array and array.strides for name, array in rows.items()},
        "weight": weight,
        "weight_stride": weight.strides[0],
        "weight_is_float32": weight.dtype == "float32",
        "epsilon": epsilon,
        "t5": use_model_sensitive_rmsnorm,
        "gemma": gemma_norm,
    }


def _plan(call: Call, *, out: Array, input: Array, **rest: Any) -> None:
    arguments = norm_arguments(call, {"out": out}, input=input, **rest)
    call.launch(module_spec("rmsnorm"), {"dtype": input.dtype, "output": "plain"}, "al_rmsnorm", **arguments)


def _plan_in_place(call: Call, *, input: Array, residual_in: Array, **rest: Any) -> None:
    _plan(call, out=input, input=input, residual_in=residual_in, residual_out=residual_in, **rest)


_rms_norm, _rmsnorm2d_fwd, _rms_norm_cu, _rmsnorm = (
    Op(name, _plan, out=OUT, input=IN, **MODES) for name in ("rms_norm", "rmsnorm2d_fwd", "rms_norm_cu", "rmsnorm")
)
_rmsnorm2d_fwd_with_add, _add_rmsnorm = (
    Op(name, _plan, out=OUT, input=IN, residual_in=IN, residual_out=OUT, **MODES)
    for name in ("rmsnorm2d_fwd_with_add", "add_rmsnorm")
)
_fused_add_rms_norm_cu = Op("fused_add_rms_norm_cu", _plan_in_place, input=OUT, residual_in=OUT, **MODES)


def rms_norm[A](
    input: A,
    weight: Any,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    *,
    gemma_norm: bool = False,
    out: A | None = None,
    stream: Any = None,
) -> A:
    """Normalises over the last axis. Returns `out`, or a new contiguous array of the input's library and device."""
    if out is None:
        return _rms_norm.call_into_new(
            input, "input", stream, input, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm
        )
    _rms_norm.call(stream, out, input, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm)
    return out


def rmsnorm2d_fwd[A](
    input: A,
    weight: Any,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    *,
    gemma_norm: bool = False,
    out: A | None = None,
    stream: Any = None,
) -> A:
    """The same as rms_norm, at any rank."""
    if out is None:
        return _rmsnorm2d_fwd.call_into_new(
            input, "input", stream, input, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm
        )
    _rmsnorm2d_fwd.call(stream, out, input, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm)
    return out


def rms_norm_cu(
    out: Any,
    input: Any,
    weight: Any,
    epsilon: float,
    *,
    use_model_sensitive_rmsnorm: int = 0,
    gemma_norm: bool = False,
    stream: Any = None,
) -> None:
    """Writes the normalised input to `out`."""
    _rms_norm_cu.call(stream, out, input, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm)


def rmsnorm(
    out: Any,
    input: Any,
    weight: Any,
    epsilon: float,
    gemma_norm: bool = False,
    *,
    use_model_sensitive_rmsnorm: int = 0,
    stream: Any = None,
) -> None:
    """Writes the normalised input to `out`."""
    _rmsnorm.call(stream, out, input, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm)


def fused_add_rms_norm_cu(
    input: Any,
    residual_in: Any,
    weight: Any,
    epsilon: float,
    *,
    use_model_sensitive_rmsnorm: int = 0,
    gemma_norm: bool = False,
    stream: Any = None,
) -> None:
    """In place: `residual_in` receives the sum of the two, and `input` that sum normalised."""
    _fused_add_rms_norm_cu.call(stream, input, residual_in, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm)


def rmsnorm2d_fwd_with_add(
    out: Any,
    input: Any,
    residual_in: Any,
    residual_out: Any,
    weight: Any,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
    *,
    stream: Any = None,
) -> None:
    """Writes input + residual_in to `residual_out`, and that sum normalised to `out`."""
    _rmsnorm2d_fwd_with_add.call(
        stream, out, input, residual_in, residual_out, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm
    )


def add_rmsnorm(
    out: Any,
    input: Any,
    residual_in: Any,
    residual_out: Any,
    weight: Any,
    epsilon: float,
    gemma_norm: bool = False,
    *,
    use_model_sensitive_rmsnorm: int = 0,
    stream: Any = None,
) -> None:
    """Writes input + residual_in to `residual_out`, and that sum normalised to `out`."""
    _add_rmsnorm.call(
        stream, out, input, residual_in, residual_out, weight, epsilon, use_model_sensitive_rmsnorm, gemma_norm
    )

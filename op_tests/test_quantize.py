"""The quantising ops against the reference, on every target that can run."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import GUARD, LAYOUTS, Guarded, normal

import aiter_lite as al
from aiter_lite.reference import quantize as reference
from aiter_lite.reference import rmsnorm as norm_reference
from aiter_lite.reference.compare import ulps

BF16, FN, FNUZ, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e8m0fnu
FP4 = np.uint8
DTYPES = [BF16, np.float16, np.float32]
EPSILON = 1e-6
GROUPS = (32, 64, 128)

# The output's dtype, the scale's, the group size and whether scales are shuffled: every combination there is.
OUTPUTS = [
    *((out, np.float32, 0, False) for out in (np.int8, FN, FNUZ)),
    *itertools.product((np.int8, FN, FNUZ), [np.float32], GROUPS, (False, True)),
    *itertools.product((FN, FNUZ, FP4), [E8M0], GROUPS, (False, True)),
]
SOURCES = ["norm", "add", "smooth", "add smooth", "quantize", "silu"]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)


def run_and_check(
    backend, shape, dtype, output, source, *, t5=False, gemma=False, wide_weight=False, seed=0, spoil=None, **layouts
):
    out_dtype, scale_dtype, group, shuffled = output
    rng = np.random.default_rng(seed)
    *leading, n = shape
    rows, groups, e8m0 = math.prod(leading), n // group if group else 1, scale_dtype is not np.float32

    def operand(name, values):
        return Guarded(values, layouts.get(name))

    width = 2 * n if source == "silu" else n
    values = normal(rng, (*leading, width), np.float32) * np.exp2(rng.integers(-3, 3, width)).astype(np.float32)
    if spoil:
        spoil(values)
    x = operand("input", values.astype(dtype))
    residual = operand("residual_in", normal(rng, shape, dtype))
    weight = operand("weight", normal(rng, n, np.float32 if wide_weight else dtype))
    xscale = operand("xscale", rng.uniform(0.25, 4, n).astype(np.float32))
    total, before = (operand(name, np.full(shape, np.nan, dtype)) for name in ("residual_out", "before"))
    out = operand("out", np.zeros((*leading, n // 2 if out_dtype is FP4 else n), out_dtype))
    places = reference.scale_places(rows, groups, shuffled=shuffled and group > 0, tiled=e8m0 and group == 32)
    size = -(-rows // 32) * -(-groups // 8) * 256 if shuffled and e8m0 and group == 32 else rows * groups
    blank = np.full(size * np.dtype(scale_dtype).itemsize, GUARD, np.uint8).view(scale_dtype)
    scale = Guarded(blank) if shuffled else operand("scale", blank.reshape(*leading, groups))

    grouping = {"group_size": group, "shuffle_scale": shuffled}
    modes = {**grouping, "use_model_sensitive_rmsnorm": t5, "gemma_norm": gemma}
    added = [residual.array, total.array] if "add" in source else []
    if source in ("quantize", "silu"):
        backend(
            al.quantize, out.array, x.array, scale.array, **grouping, activation="silu" if source == "silu" else None
        )
        low = high = reference.silu_multiply(x.array) if source == "silu" else x.array.astype(np.float64)
    else:
        op = {
            "norm": al.rmsnorm2d_fwd_with_dynamicquant,
            "add": al.rmsnorm2d_fwd_with_add_dynamicquant,
            "smooth": al.rmsnorm2d_fwd_with_smoothquant,
            "add smooth": al.rmsnorm2d_fwd_with_add_smoothquant,
        }[source]
        smooth = [xscale.array] if "smooth" in source else []
        extra = [before.array] if source == "add smooth" else []
        backend(op, out.array, x.array, *added, *smooth, scale.array, weight.array, EPSILON, *extra, **modes)
        ties = reference.PRECISION / 2 * (t5 and dtype is not np.float32)
        bounds = [
            norm_reference.rms_norm(
                x.array, weight.array, EPSILON, residual=added[0] if added else None, t5=t5, gemma=gemma, nudge=nudge
            )
            for nudge in (-ties, ties)
        ]
        ends = [bound.out * (xscale.array if smooth else 1) for bound in bounds]
        low, high = np.minimum(*ends), np.maximum(*ends)
        if added:
            np.testing.assert_array_equal(total.array.astype(np.float32), bounds[0].residual_out.astype(np.float32))
        if extra:
            assert ulps(before.array, low) <= norm_reference.tolerance(np.dtype(dtype), t5=t5)

    flat = scale.array.reshape(-1)
    scales = flat[places].reshape(*leading, groups)
    got = reference.Quantised(
        reference.unpack_codes(out.array), reference.decode_e8m0(scales) if e8m0 else scales.astype(np.float64)
    )
    assert reference.fault(got, low, high, group, e8m0=e8m0) is None
    assert (np.delete(flat, places.ravel()).view(np.uint8) == GUARD).all()  # padding is left alone
    assert all(array.guards_intact() for array in (out, scale, total, before))
    assert all(array.unchanged() for array in (x, residual, weight, xscale))
    return got


@each_dtype
@pytest.mark.parametrize("source", SOURCES)
def test_the_mode_matrix(backend, dtype, source):
    """Every output with every source. The norm's modes take turns, unless the run is a full one."""
    modes = list(itertools.product((False, True), repeat=3)) if source not in ("quantize", "silu") else [(False,) * 3]
    for seed, output in enumerate(OUTPUTS):
        for t5, gemma, wide_weight in modes if support.FULL or not backend.small else [modes[seed * 3 % len(modes)]]:
            run_and_check(
                backend, (3, 384), dtype, output, source, t5=t5, gemma=gemma, wide_weight=wide_weight, seed=seed
            )


@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize(
    "output",
    [(FN, np.float32, 0, False), (np.int8, np.float32, 128, True), (FP4, E8M0, 32, True), (FNUZ, E8M0, 64, False)],
    ids=["fp8", "int8", "mxfp4", "mxfp8"],
)
def test_hidden_sizes(backend, dtype, output):
    sizes = [1, 7, 32, 64, 96, 128, 160, 1000, 1001, 2560, 5120, 6144, 40064]
    sizes += [] if backend.small else [7168, 8192, 16512, 65536, 131072, 300_032]
    for n in (n for n in sizes if n % (output[2] or 1) == 0):
        rows = 37 if n < 200 else 2
        run_and_check(backend, (rows, n), dtype, output, "add smooth", seed=n)
        run_and_check(backend, (rows, n), dtype, output, "silu", seed=n)


@pytest.mark.slow
def test_sizes_that_fill_the_machine(backend):
    shapes = [(2600, 1024)] if backend.small else [(21000, 128), (1100, 5120), (70, 65536)]
    for shape, (output, source) in itertools.product(
        shapes,
        [
            ((FN, np.float32, 0, False), "add"),
            ((FP4, E8M0, 32, True), "norm"),
            ((np.int8, np.float32, 128, False), "silu"),
        ],
    ):
        run_and_check(backend, shape, BF16, output, source)


def test_large_arrays_whose_rows_share_waves(backend):
    """Four rows of 144 lanes make whole waves of 64, but are too many for the quantising kernel's block."""
    run_and_check(backend, (160, 4608), BF16, (FN, np.float32, 128, False), "add smooth")


@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=lambda dtype: dtype.__name__)
def test_silu_of_huge_gates(backend, dtype):
    x = np.ones((1, 16), dtype)
    x[0, :8] = [-3e38, -1e36, -1e30, -200, -100, -88.5, 0, 127]
    x[0, 8:13] = 1e30
    out, scale = np.ones((1, 8), np.int8), np.zeros(1, np.float32)
    backend(al.quantize, out, x, scale, activation="silu")
    assert (out.tolist(), scale.tolist()) == ([[0] * 7 + [127]], [1])


def test_seeded_shapes_layouts_and_modes(backend):
    operands = ["input", "out", "residual_in", "residual_out", "weight", "xscale", "before", "scale"]

    @settings(max_examples=40 if backend.small else 200)
    @given(
        st.lists(st.integers(1, 3), max_size=4),
        st.integers(1, 260),
        st.sampled_from(DTYPES),
        st.sampled_from(OUTPUTS[:3]) | st.sampled_from(OUTPUTS),
        st.sampled_from(SOURCES),
        st.fixed_dictionaries(dict.fromkeys(["t5", "gemma", "wide_weight"], st.booleans())),
        st.dictionaries(st.sampled_from(operands), st.sampled_from(list(LAYOUTS)), max_size=3),
    )
    def holds(leading, length, dtype, output, source, modes, layouts):
        n = (length % 5 + 1) * output[2] or length
        run_and_check(backend, (*leading, n), dtype, output, source, **modes, **layouts)

    holds()


@pytest.mark.parametrize("source", ["add", "quantize", "silu"])
def test_rows_that_are_not_finite_get_a_nan_scale(backend, source):
    def spoil(values):
        values[1, 3], values[3, -1], values[5, 40] = np.nan, np.inf, -np.inf

    for output in [(np.int8, np.float32, 0, False), (FN, np.float32, 64, False), (FP4, E8M0, 32, False)]:
        scales = run_and_check(backend, (7, 256), BF16, output, source, spoil=spoil).scales
        assert np.isnan(scales).any(axis=1).tolist() == [False, True] * 3 + [False]


@pytest.mark.parametrize(
    ("out_dtype", "largest", "byte"), [(np.int8, 127, None), (FN, 448, 85), (FNUZ, 240, 86), (FP4, None, 92)]
)
def test_zeros(backend, out_dtype, largest, byte):
    x, out = np.zeros((2, 64), BF16), np.ones((2, 32 if out_dtype is FP4 else 64), out_dtype)
    if largest:
        backend(al.rmsnorm_quant, out, x, scale := np.zeros((2, 1), np.float32), np.ones(64, BF16), EPSILON)
        np.testing.assert_allclose(scale, 1e-10 / largest, rtol=1e-6)
    if byte:
        backend(al.rmsnorm_quant, out, x, scale := np.zeros((2, 2), np.uint8), np.ones(64, BF16), EPSILON, 32)
        assert scale.tolist() == [[byte] * 2] * 2
    assert not out.view(np.uint8).any()


def test_worked_mxfp4_values(backend):
    x = np.zeros((7, 32), np.float32)
    x[:6, 0] = [1, 3, 4, 6, 6.5, 12]
    x[6, :10] = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -3]
    out, scale = np.zeros((7, 16), np.uint8), np.zeros((7, 1), np.float32)  # fp32 storage holds bytes all the same
    backend(al.quantize, out, x, scale, group_size=32)
    assert scale.view(np.uint8).ravel().tolist() == [125, 126, 127, 127, 128, 128, 127] + [0] * 21
    assert out[6, :5].tolist() == [0x07, 0x22, 0x44, 0x66, 0xD8]


def test_worked_places_of_tiled_scales():
    places = reference.scale_places(40, 16, shuffled=True, tiled=True)
    worked = {(0, 0): 0, (16, 0): 1, (0, 4): 2, (1, 0): 4, (0, 1): 64, (0, 8): 256, (32, 0): 512, (37, 13): 854}
    assert {at: places[at] for at in worked} == worked


@pytest.mark.parametrize("out_dtype", [np.int8, FN, FNUZ, FP4], ids=["int8", "fn", "fnuz", "fp4"])
@each_dtype
def test_converts_equal_ml_dtypes(backend, out_dtype, dtype):
    """Every bf16 and fp16 value in range; for fp32, every tie and its neighbours. A peak in each group fixes the scale
    at exactly 1, so that the codes are those of the values themselves."""
    format = "float4_e2m1fn" if out_dtype is FP4 else np.dtype(out_dtype).name
    element, largest = np.dtype(getattr(ml_dtypes, format, format)), reference.LARGEST[format]
    with np.errstate(invalid="ignore"):
        if dtype is np.float32:
            grid = np.unique(
                np.arange(16 if out_dtype is FP4 else 256, dtype=np.uint8).view(element).astype(np.float32)
            )
            ties = (grid[1:] + grid[:-1]) / 2
            values = np.concatenate(
                [grid, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([-0.0, 1e-40, -1e-40])]
            )
        else:
            values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        values = values[np.abs(values.astype(np.float32)) <= largest]
    x = np.full((-(-len(values) // 127), 128), largest, dtype)
    x[:, 1:] = np.resize(values, (len(x), 127))
    out = np.zeros((len(x), 64 if out_dtype is FP4 else 128), out_dtype)
    scale = np.zeros(len(x), np.float32 if out_dtype is np.int8 else E8M0)
    backend(al.quantize, out, x, scale, group_size=128)
    assert (scale.astype(np.float32) == 1).all()
    expected = (np.rint(x.astype(np.float32)) if out_dtype is np.int8 else x.astype(np.float32)).astype(element)
    np.testing.assert_array_equal(reference.unpack_codes(out).view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("n", [256, 1001, 70016])
def test_the_residual_in_place(backend, n):
    rng = np.random.default_rng(n)
    x, residual, weight = normal(rng, (2, n), BF16), normal(rng, (2, n), BF16), normal(rng, n, BF16)
    expected = norm_reference.rms_norm(x, weight, EPSILON, residual=residual)
    out, scale = np.zeros((2, n), FN), np.zeros(2, np.float32)
    backend(al.add_rmsnorm_quant, out, x, residual, residual, scale, weight, EPSILON)
    assert residual.tobytes() == expected.residual_out.tobytes()
    got = reference.Quantised(out, scale[:, None].astype(np.float64))
    assert reference.fault(got, expected.out, expected.out, 0, e8m0=False) is None


def test_a_column_major_view_of_shuffled_scales(backend):
    x, out = normal(np.random.default_rng(0), (5, 256), BF16), np.zeros((5, 256), FN)
    scale = np.zeros((2, 5), np.float32).T
    backend(al.quantize, out, x, scale, group_size=128, shuffle_scale=True)
    np.testing.assert_allclose(scale, reference.quantize(x.astype(np.float64), "float8_e4m3fn", 128).scales, rtol=2e-6)


def test_the_check_refuses_what_is_no_tie():
    values = normal(np.random.default_rng(0), (4, 64), np.float64)
    codes, scales = right = reference.quantize(values, "int8", 32)
    assert reference.fault(right, values, values, 32, e8m0=False) is None
    assert "scale" in reference.fault(reference.Quantised(codes, scales * (1 + 3e-6)), values, values, 32, e8m0=False)
    codes[2, 5] -= 1
    assert "code (2, 5)" in reference.fault(right, values, values, 32, e8m0=False)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out": np.zeros((4, 64), np.int16)}, TypeError, "out must have dtype int8 or"),
        ({"out": np.zeros((4, 63), np.int8)}, ValueError, r"out must have shape \(4, 64\), got \(4, 63\)"),
        ({"out": np.zeros((4, 64), FP4), "group_size": 32}, ValueError, r"out must have shape \(4, 32\)"),
        ({"out": np.zeros((4, 32), FP4)}, ValueError, "group_size must be one of .* for fp4 output, got 0"),
        ({"scale": np.zeros(3, np.float32)}, ValueError, "scale must hold at least 4 values"),
        ({"scale": np.zeros(4, np.float64)}, TypeError, "scale must have dtype float32"),
        (
            {"scale": np.zeros(8, E8M0), "group_size": 32},
            TypeError,
            "scale must have dtype float32, got float8_e8m0fnu",
        ),
        ({"scale": np.zeros(16, np.float32)[::2]}, ValueError, r"scale must have shape \(4,\)"),
        ({"group_size": 48}, ValueError, "group_size must be one of"),
        ({"group_size": 128}, ValueError, "group_size must divide the row length 64, got 128"),
        ({"group_size": 32.0}, TypeError, "group_size must be an integer, got float"),
        ({"activation": "gelu"}, ValueError, "activation must be None or \"silu\", got 'gelu'"),
        ({"x": np.zeros((4, 129), BF16), "activation": "silu"}, ValueError, "x must have rows of even length"),
        (
            {"out": np.zeros((4, 64), FN), "scale": np.zeros((4, 2), E8M0), "group_size": 32, "shuffle_scale": True},
            ValueError,
            "scale must hold at least 256 bytes",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"out": np.zeros((4, 64), np.int8), "x": np.ones((4, 64), BF16), "scale": np.zeros(4, np.float32)}
    al.quantize(**arguments)
    with pytest.raises(error, match=f"quantize: {message}"):
        al.quantize(**arguments | changes)


def test_scales_may_not_overwrite_the_weight():
    weight = np.ones(4, np.float32)
    with pytest.raises(ValueError, match="scale must not overlap weight"):
        al.rmsnorm_quant(np.zeros((4, 4), np.int8), np.ones((4, 4), np.float32), weight, weight, EPSILON)


@pytest.mark.parametrize("name", ["weight", "xscale"])
def test_the_sum_of_one_row_may_not_overwrite_a_factor(name):
    x, weight, xscale, scale = np.ones((4, 8), np.float32)
    total = weight if name == "weight" else xscale
    with pytest.raises(ValueError, match=f"residual_out must not overlap {name}"):
        al.rmsnorm2d_fwd_with_add_smoothquant(np.zeros(8, np.int8), x, x, total, xscale, scale, weight, EPSILON)


def test_the_fp8_flavour_of_a_device():
    assert al.fp8_dtype("cpu") == FN
    for target, flavour in [("gfx942", FNUZ), ("gfx950", FN)]:
        with al.simulate(target):
            assert al.fp8_dtype("cpu") == flavour

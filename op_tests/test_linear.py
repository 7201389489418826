"""`linear` and `wvSplitK` against float64, on every target that can run."""

import ml_dtypes
import numpy as np
import products
import pytest
import support
from layouts import LAYOUTS, Guarded, normal
from products import BF16, F16, FN, FNUZ, check, make

import aiter_lite as al
from aiter_lite.arrays.device import CPU
from aiter_lite.bench import harness
from aiter_lite.bench.skinny_gemm import FAMILY
from aiter_lite.reference import linear as reference

KINDS = [
    "dense",
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "fnuz-block",
    "int4-32",
    "int4-64",
    "int4-128",
    "int4-channel",
    "int4-128-order",
    "int4-32-order",
]


@pytest.fixture
def rng():
    return np.random.default_rng(6)


@pytest.fixture
def dtype(backend):
    """Each variant is a build, so by default a target on this machine takes one dtype, and the targets differ."""
    return F16 if backend.name in ("sim:gfx1201", "sim:gfx1030", "cpu:x86-64-v3") else BF16


@pytest.fixture
def dtypes(backend, dtype):
    return [BF16, F16] if support.FULL or not backend.name.startswith(("sim", "cpu")) else [dtype]


def linear(backend, x, weight, *rest, **named):
    return products.run(backend, al.linear, x, weight, *rest, **named)


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_at_each_token_count(backend, dtypes, rng, kind):
    shapes = [(1, 19, 2880), (2, 130, 256), (4, 7, 1008), (5, 33, 1000), (9, 17, 768), (16, 18, 1152), (21, 3, 48)]
    if not backend.small:
        most = 100 if backend.name.startswith("cpu") and not support.FULL else 700
        shapes += [
            (tokens, int(rng.integers(1, most)), 16 * int(rng.integers(1, 600))) for tokens in (*range(1, 18), 70)
        ]
    for dtype in dtypes:
        for tokens, outputs, k in shapes:
            weight, exact = make(rng, kind, outputs, k, dtype)
            x, bias = normal(rng, (tokens, k), dtype), normal(rng, outputs, dtype)
            out = Guarded(np.zeros((tokens, outputs), np.float32 if tokens % 2 else dtype))
            assert linear(backend, x, weight, bias, out=out.array) is out.array
            check(out.array, reference.linear(x, exact, bias))
            assert out.guards_intact()


def test_float32(backend, rng):
    for tokens, outputs, k in (1, 19, 2880), (3, 7, 1004), (9, 34, 1100), (2, 5, 77):
        x, weight, bias = (normal(rng, shape, np.float32) for shape in [(tokens, k), (outputs, k), outputs])
        for given in x, Guarded(x, "element-aligned").array:
            got = linear(backend, given, weight, bias, workspace=np.empty(2 * x.size, np.uint8))
            check(got, reference.linear(x, weight, bias))


# What vLLM tests, as (tokens, K, outputs).
UPSTREAM = {
    "dense": [
        *[(1, 32, 16), (1, 64, 64), (2, 256, 256), (3, 1024, 1024), (1, 9216, 512), (2, 10240, 1024), (4, 16384, 8192)],
        *[(1, 64, 8), (2, 128, 8), (4, 256, 8), (5, 768, 65), (5, 1000, 65), (5, 2880, 65), (1, 1001, 9), (3, 7, 5)],
        *[
            (4, k + more, outputs + odd)
            for k, outputs in ((4096, 4096), (32768, 8192))
            for more in (0, 16)
            for odd in (0, 1)
        ],
    ],
    "fp8-tensor": [
        *[(1, 16, 16), (1, 32, 32), (2, 512, 512), (4, 512, 512), (4, 4096, 4096), (1, 14336, 1024), (2, 24576, 2048)],
        *[(4, 32768, 28672), *((tokens, k, outputs) for tokens in (1, 4) for k in (64, 80) for outputs in (64, 80))],
        *[
            (tokens, k, outputs + more)
            for tokens, k, outputs in [
                (3, 512, 512),
                (3, 2048, 2048),
                (4, 2064, 2048),
                (4, 16400, 2048),
                (4, 65536, 28672),
                (4, 65552, 28672),
            ]
            for more in (0, 16)
        ],
    ],
    "int4-32": [(1, 256, 256)],
    "int4-64": [(1, 256, 256), (2, 512, 256), (3, 256, 512)],
    "int4-128": [(1, 512, 256)],
}


@pytest.mark.parametrize("kind", UPSTREAM)
@pytest.mark.slow
def test_the_shapes_of_upstream(backend, dtype, rng, kind):
    """A large weight repeats 37 rows. The simulator, and a default run, take fewer outputs of the largest."""
    most = 1 << (14 if backend.small else 31 if support.FULL else 20 if backend.name.startswith("cpu") else 28)
    for tokens, k, outputs in UPSTREAM[kind]:
        if outputs * k > most:
            outputs = max(most // k // 16, 1) * 16 + outputs % 16 if not backend.small else 3 + outputs % 2
        weight, exact = make(rng, kind, outputs if "int4" in kind else min(outputs, 37), k, dtype)
        rows, named = np.arange(outputs) % len(exact), {}
        x = values = normal(rng, (tokens, k), dtype)
        if kind == "dense":
            weight = weight[rows]
        elif kind == "fp8-tensor":
            weight, x = al.Fp8Weight(weight.data[rows], weight.scale), x.astype(FN)
            values, named = x.astype(np.float64) / 4, {"x_scale": np.full(1, 0.25, np.float32), "out_dtype": dtype}
        got = linear(backend, x, weight, **named)
        assert got.dtype == dtype
        check(got, reference.Expected(*(part[:, rows] for part in reference.linear(values, exact))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_each_operand(backend, dtype, rng, layout):
    shapes = {"x": (2, 3, 72), "weight": (11, 72), "bias": (2, 3, 11), "out_gate": (2, 3, 1), "out": (2, 3, 11)}
    for odd in shapes:
        arrays = {
            name: Guarded(normal(rng, shape, dtype), layout if name == odd else None) for name, shape in shapes.items()
        }
        a = {name: guarded.array for name, guarded in arrays.items()}
        backend(al.linear, **a)
        check(a["out"], reference.linear(a["x"], a["weight"], a["bias"], gate=a["out_gate"]))
        assert arrays.pop("out").guards_intact() and all(guarded.unchanged() for guarded in arrays.values())


def check_awkward_quantised(backend, dtype, rng, layout, tokens, k):
    x = Guarded(normal(rng, (tokens, k), dtype), layout).array
    for kind in ("fp8-block", "int4-32", "int4-128-order"):
        weight, exact = make(rng, kind, 131, k)
        if kind == "fp8-block":
            weight = weight.map(lambda array: Guarded(array, layout).array)
        check(linear(backend, x, weight), reference.linear(x, exact))


@pytest.mark.parametrize("layout", ["padded rows", "element-aligned", "reversed rows", "transposed"])
def test_quantised_weights_with_awkward_operands(backend, dtype, rng, layout):
    check_awkward_quantised(backend, dtype, rng, layout, 3, 400)


@pytest.mark.parametrize("flavour", [FN, FNUZ], ids=str)
@pytest.mark.parametrize(
    ("group", "scales"), [(0, np.float32), (128, np.float32), (64, np.float32), (32, np.float32), (32, np.uint8)]
)
def test_fp8_activations_as_rmsnorm_writes_them(backend, dtype, rng, flavour, group, scales):
    for tokens, kind in (1, "fp8-tensor"), (5, "fp8-block"), (16, "fnuz-channel" if flavour == FNUZ else "fp8-channel"):
        k = 640
        weight, exact = make(rng, kind, 35, k)
        x, scale = np.empty((tokens, k), flavour), np.empty((tokens, k // (group or k)), scales)
        source = (normal(rng, x.shape, np.float32) * np.exp(rng.normal(size=(tokens, k // 32))).repeat(32, 1)).astype(
            BF16
        )
        al.rmsnorm_quant(x, source, scale, np.ones(k, BF16), 1e-6, group_size=group)
        factors = np.exp2(scale - 127.0) if scales == np.uint8 else scale
        values = x.astype(np.float64) * factors.repeat(group or k, 1)
        for given in (scale, np.asfortranarray(scale) if group else scale[:, 0]):
            check(linear(backend, x, weight, x_scale=given, out_dtype=dtype), reference.linear(values, exact))


@pytest.mark.parametrize("flavour", [FN, FNUZ], ids=str)
def test_every_fp8_code_is_exact(backend, dtype, flavour):
    """Each row has one code, in a column of its own modulo 16. NaN stays NaN, and negative zero is not one."""
    codes = np.arange(256, dtype=np.uint8)
    data = np.zeros((256, 16), np.uint8)
    data[codes, codes * 7 % 16] = codes
    data, values, one = data.view(flavour), codes.view(flavour).astype(np.float32), np.ones(1, np.float32)
    for tokens in (1, 8, 17):
        got = linear(backend, np.ones((tokens, 16), dtype), al.Fp8Weight(data, one), out_dtype="float32")
        np.testing.assert_array_equal(got, np.tile(values, (tokens, 1)))
    for part in (np.s_[:], np.s_[:16], np.s_[120:136], np.s_[-16:]):
        got = linear(backend, data[part], al.Fp8Weight(np.ones((1, 16), FN), one), x_scale=one, out_dtype=dtype)
        np.testing.assert_array_equal(got[:, 0].astype(np.float32), values[part])


@pytest.mark.parametrize("kind", ["dense", "fp8-block", "int4-128", "int4-64-order"])
def test_silu_on_the_input_and_a_gate_on_the_output(backend, dtype, rng, kind):
    shapes = [(1, 8, 8), (1, 8, 4096), (1, 29, 504), (1, 20, 1408), (3, 9, 920), (18, 5, 512)]
    if not backend.small:
        shapes += [(1, 2048, 512), (1, 2048, 5632), (1, 3584, 1536), (1, 1008, 504), (1, 920, 920), (1, 4096, 8)]
    for tokens, outputs, k in shapes:
        weight, exact = make(rng, kind, outputs, k, dtype)
        x, bias = normal(rng, (tokens, 2 * k), np.float32) * 3, normal(rng, (1, outputs), np.float32)
        x, gate = x.astype(dtype), rng.uniform(0.1, 1, tokens).astype(dtype)
        check(linear(backend, x, weight, input_activation="silu"), reference.linear(x, exact, silu=True))
        got = linear(backend, x, weight, bias, input_activation="silu", out_gate=gate, workspace=np.empty(0, np.uint8))
        check(got, reference.linear(x, exact, bias, silu=True, gate=gate[:, None]))


@pytest.mark.parametrize("kind", ["dense", "fp8-channel", "int4-128"])
def test_tokens_do_not_touch_each_other_and_runs_agree(backend, dtype, rng, kind):
    weight, exact = make(rng, kind, 20, 1040, dtype)
    x = normal(rng, (6, 1040), dtype)
    x[1, -1], x[5, 0] = np.nan, np.inf
    got = linear(backend, x, weight, out_dtype=np.float32)
    check(got, reference.linear(x, exact))
    assert got.tobytes() == linear(backend, x, weight, out_dtype=np.float32).tobytes()


def test_int4_keeps_its_precision_when_every_input_is_positive(backend, dtype, rng):
    weight, exact = make(rng, "int4-channel", 16, 8192)
    x = rng.uniform(50, 60, (8, 8192)).astype(dtype)
    check(linear(backend, x, weight, out_dtype="float32"), reference.linear(x, exact))


def test_empty_axes_a_vector_and_a_bias_added_in_place(backend, dtype, rng):
    for shape, outputs in ((0, 8), 4), ((3, 8), 0), ((3, 0), 4), ((8,), 4), ((2, 0, 8), 4):
        x, weight = normal(rng, shape, dtype), normal(rng, (outputs, shape[-1]), dtype)
        total = normal(rng, (*shape[:-1], outputs), dtype)
        expected = reference.linear(x, weight, total)
        check(backend(al.linear, x, weight, total, out=total), expected)


def test_wvsplitk_takes_the_biases_of_vllm(backend, dtype, rng):
    x, weight = normal(rng, (4, 256), dtype), normal(rng, (9, 256), dtype)
    for shape in (9,), (1, 9), (4, 9), (0,):
        bias = normal(rng, shape, dtype)
        check(backend(al.wvSplitK, weight, x, 304, bias), reference.linear(x, weight, bias if bias.size else None))


def test_rows_beyond_2_to_the_31_elements(rng):
    """The pages between the rows are never touched."""
    memory = np.zeros((3, 1 << 30), BF16)
    weight, x = memory[:, :64], memory[::2, 64:128]
    weight[...], x[...] = normal(rng, weight.shape, BF16), normal(rng, x.shape, BF16)
    check(al.linear(x, weight), reference.linear(x, weight))
    with al.simulate("gfx950"):
        check(al.linear(x, weight), reference.linear(x, weight))


def test_more_tokens_than_one_launch_takes(backend, dtype, rng):
    if backend.small:
        pytest.skip("too slow to simulate")
    x, weight, bias = (
        normal(rng, (40_000, 32), dtype),
        normal(rng, (5, 16), dtype),
        normal(rng, (40_000, 5), np.float32),
    )
    check(backend(al.linear, x, weight, bias, input_activation="silu"), reference.linear(x, weight, bias, silu=True))


def test_the_benchmark_counts_the_weights_and_notices_a_wrong_result():
    for mode, shape, weights in ("int4", (2, 64, 256), 64 * (128 + 8)), ("moe-fp8", (1, 128, 128, 8, 2), 2 * 3 * 16388):
        work = FAMILY.workload(mode, shape, "bfloat16")
        assert weights <= work.nbytes <= weights + 1024
        assert harness.fault(work, harness.ours(work), CPU) is None
        assert "are wrong" in harness.fault(work, harness.Contender("idle", lambda arrays: lambda: None), CPU)


X, W = np.ones((2, 64), BF16), np.ones((64, 64), BF16)
W8, ONE = al.Fp8Weight(W.astype(FN), 1.0), np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(np.float64)}, TypeError, "x must have dtype float16 or bfloat16 or float32"),
        ({"x": X.astype(np.float32)}, TypeError, "weight must have dtype float32, as x has"),
        ({"x": X.astype(np.float32), "weight": W8}, TypeError, "x must be float16 or bfloat16 for a quantised weight"),
        ({"x": [1.0]}, TypeError, "x must be an array, got list"),
        ({"x": X[:, :32]}, ValueError, r"x must have shape \(2, 64\), got \(2, 32\)"),
        ({"x": X[0, :1].reshape(())}, ValueError, "x must have at least one axis"),
        ({"weight": None}, TypeError, "weight must be an array, got None"),
        ({"weight": W.astype(F16)}, TypeError, "weight must have dtype bfloat16, as x has, or be an Fp8Weight"),
        ({"weight": W8.data}, TypeError, "or be an Fp8Weight"),
        ({"weight": W8.data, "x": X.astype(FN), "x_scale": ONE}, TypeError, "or be an Fp8Weight"),
        ({"weight": W[0]}, ValueError, r"weight must have shape \[outputs, K\]"),
        ({"bias": W[0, :5]}, ValueError, r"bias must broadcast to shape \(2, 64\)"),
        ({"bias": W[0].astype(F16)}, TypeError, "bias must have dtype bfloat16 or float32"),
        ({"out_gate": X}, ValueError, r"out_gate must broadcast to shape \(2, 1\)"),
        ({"out_dtype": ml_dtypes.float8_e4m3fn}, TypeError, "out_dtype must be bfloat16 or float32"),
        ({"out_dtype": "float32", "out": X.copy()}, TypeError, "out must have dtype float32"),
        ({"out": X}, ValueError, "out must not overlap x"),
        ({"input_activation": "gelu"}, ValueError, "input_activation must be None"),
        ({"input_activation": "silu"}, ValueError, r"x must have shape \(2, 128\)"),
        ({"x_scale": ONE}, ValueError, "x_scale must be given exactly when x is fp8"),
        ({"x": X.astype(FN), "weight": W8}, ValueError, "x_scale must be given exactly when x is fp8"),
        ({"x": X.astype(FN), "x_scale": ONE}, TypeError, "unless the weight is an Fp8Weight"),
        ({"x": X.astype(FN), "weight": W8, "x_scale": np.ones((2, 4), np.float32)}, ValueError, "each 32, 64 or 128"),
        ({"workspace": np.empty(64, np.uint8)[::2]}, ValueError, "workspace must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"^linear: .*{message}"):
        al.linear(**{"x": X, "weight": W} | arguments)

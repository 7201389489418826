"""The RMSNorm ops against the reference, on every target that can run."""

import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, Guarded, normal

import aiter_lite as al
from aiter_lite.reference import rmsnorm as reference
from aiter_lite.reference.compare import ulps

BF16 = ml_dtypes.bfloat16
DTYPES = [BF16, np.float16, np.float32]
EPSILON = 1e-6
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)


def check(out, x, weight, residual=None, residual_out=None, t5=False, gemma=False, epsilon=EPSILON):
    expected = reference.rms_norm(x, weight, epsilon, residual=residual, t5=t5, gemma=gemma)
    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    assert ulps(out, expected.out) <= reference.tolerance(x.dtype, t5=t5)
    if t5 and x.dtype != np.float32 and x.size >= 2000:  # only a near tie may round the other way
        assert np.mean(out != expected.out.astype(x.dtype)) < 0.01
    if residual is not None:
        np.testing.assert_array_equal(residual_out.astype(np.float32), expected.residual_out.astype(np.float32))


def run_and_check(backend, shape, dtype, *, add, t5=False, gemma=False, weight_dtype=None, seed=0, **layouts):
    """Each operand takes the layout of its name, else a contiguous one, in the middle of guard bytes."""
    rng = np.random.default_rng(seed)
    x, residual = (Guarded(normal(rng, shape, dtype), layouts.get(name)) for name in ("input", "residual_in"))
    out, residual_out = (Guarded(np.full(shape, np.nan, dtype), layouts.get(name)) for name in ("out", "residual_out"))
    weight = Guarded(normal(rng, shape[-1:], weight_dtype or dtype), layouts.get("weight"))
    if add:
        operands = (out.array, x.array, residual.array, residual_out.array, weight.array)
        backend(al.rmsnorm2d_fwd_with_add, *operands, EPSILON, gemma, int(t5))
        check(out.array, x.array, weight.array, residual.array, residual_out.array, t5, gemma)
    else:
        backend(al.rms_norm, x.array, weight.array, EPSILON, int(t5), gemma_norm=gemma, out=out.array)
        check(out.array, x.array, weight.array, t5=t5, gemma=gemma)
    assert all(operand.guards_intact() for operand in (out, residual_out))
    assert all(operand.unchanged() for operand in (x, residual, weight))


def test_worked_values(backend):
    x, weight = np.array([[3, 4], [0, 0], [-1, 1]], np.float32), np.array([1, 2], np.float32)
    expected = [[3 / 13**0.5, 8 / 13**0.5], [0, 0], [-(1.5**-0.5), 2 * 1.5**-0.5]]
    np.testing.assert_allclose(backend(al.rms_norm, x, weight, 0.5), expected, rtol=1e-6)
    np.testing.assert_allclose(reference.rms_norm(x, weight, 0.5).out, expected, rtol=1e-12)


@each_dtype
@pytest.mark.parametrize("add", [False, True], ids=["plain", "add"])
def test_every_mode(backend, dtype, add):
    for t5 in (False, True):
        for gemma in (False, True):
            for weight_dtype in (dtype, np.float32):
                for shape in [(5, 1024), (3, 333)]:
                    run_and_check(backend, shape, dtype, add=add, t5=t5, gemma=gemma, weight_dtype=weight_dtype)


@each_dtype
@pytest.mark.parametrize("add", [False, True], ids=["plain", "add"])
def test_hidden_sizes(backend, dtype, add):
    short = [1, 2, 3, 7, 8, 9, 16, 24, 31, 64, 96, 128, 136, 256, 264, 512, 576, 1000, 1032]
    long = [2560, 4099, 8192, 16384, 16392, 40000] + (
        [] if backend.small else [5120, 7168, 32768, 65536, 65537, 300_000]
    )
    for n in short + long:
        rows = 35 if n < 200 else 2 if backend.small else 5
        run_and_check(backend, (rows, n), dtype, add=add, seed=n)


@pytest.mark.parametrize(
    ("dtype", "add"), [(BF16, False), (BF16, True), (np.float32, False)], ids=["bf16", "add", "fp32"]
)
@pytest.mark.slow
def test_sizes_that_fill_the_machine(backend, dtype, add):
    large = [(13000, 128), (3000, 576), (1600, 4096), (50, 65536), (9, 200_000), (1, 5_000_000)]
    for shape in [(1600, 1000)] if backend.small else large:
        run_and_check(backend, shape, dtype, add=add)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["input", "out", "residual_in", "residual_out", "weight"])
def test_each_operand_in_each_layout(backend, operand, layout):
    for dtype, shape in [(BF16, (3, 4, 72)), (np.float32, (2, 1, 37))]:
        run_and_check(backend, shape, dtype, add=True, **{operand: layout})


def test_seeded_shapes_layouts_and_modes(backend):
    layout = st.sampled_from([None, None, *LAYOUTS])

    @settings(max_examples=25 if backend.small else 100)
    @given(
        st.lists(st.integers(1, 3), max_size=5),
        st.integers(1, 300) | st.integers(1, 80).map(lambda vectors: vectors * 8),
        st.sampled_from(DTYPES),
        st.fixed_dictionaries(dict.fromkeys(["add", "t5", "gemma"], st.booleans())),
        st.fixed_dictionaries(dict.fromkeys(["input", "out", "residual_in", "residual_out", "weight"], layout)),
    )
    def holds(leading, n, dtype, modes, layouts):
        run_and_check(backend, (*leading, n), dtype, **modes, **layouts)

    holds()


@each_dtype
def test_nothing_past_a_row_is_read(backend, dtype):
    """The rows end where an unreadable page begins."""
    size = mmap.PAGESIZE
    page = np.frombuffer(mmap.mmap(-1, 2 * size), dtype, size // np.dtype(dtype).itemsize)
    page[:] = normal(np.random.default_rng(7), len(page), dtype)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data + size), ctypes.c_size_t(size), 0) == 0
    for n in range(1, 34):
        for x in (page[-n:], page[1 - 2 * n :: 2]):
            check(backend(al.rms_norm, x, x, EPSILON), x, x)


def test_broadcast_inputs(backend):
    rng = np.random.default_rng(1)
    weight = np.broadcast_to(np.float16(1.5), (64,))
    for small in [(1, 1, 64), (4, 1, 64), (4, 3, 1)]:
        x = np.broadcast_to(normal(rng, small, np.float16), (4, 3, 64))
        check(backend(al.rms_norm, x, weight, EPSILON), x, weight)


def test_any_stride_on_an_axis_of_length_one(backend):
    base = normal(np.random.default_rng(2), (4, 64), BF16)
    for stride in (0, 6, -2, 1 << 40):
        x = np.lib.stride_tricks.as_strided(base, (4, 1, 64), (128, stride, 2))
        out = np.lib.stride_tricks.as_strided(np.zeros_like(base), (4, 1, 64), (128, stride, 2))
        backend(al.rmsnorm, out, x, base[0], EPSILON)
        check(out, x, base[0])


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 8), (0,)], ids=str)
def test_empty_arrays(backend, shape):
    run_and_check(backend, shape, BF16, add=True)
    assert backend(al.rms_norm, np.zeros(shape, BF16), np.ones(shape[-1], BF16), EPSILON).shape == shape


@each_dtype
@pytest.mark.parametrize("n", [128, 1001, 4096, 40000])
def test_in_place(backend, dtype, n):
    rng = np.random.default_rng(n)
    x, residual, weight = normal(rng, (3, n), dtype), normal(rng, (3, n), dtype), normal(rng, n, dtype)
    a, b = x.copy(), residual.copy()
    backend(al.fused_add_rms_norm_cu, a, b, weight, EPSILON)
    check(a, x, weight, residual, b)
    a, b = x.copy(), residual.copy()
    backend(al.add_rmsnorm, b, a, b, a, weight, EPSILON)  # each output over the other input
    check(b, x, weight, residual, a)
    a = x.copy()
    backend(al.rms_norm_cu, a, a, weight, EPSILON)
    check(a, x, weight)


def test_slices_of_one_fused_array(backend):
    rng = np.random.default_rng(3)
    qkv, weight = normal(rng, (5, 12, 64), BF16), normal(rng, 64, BF16)
    before = qkv.copy()
    backend(al.rmsnorm, qkv[:, 4:8], qkv[:, :4], weight, EPSILON)
    check(qkv[:, 4:8], before[:, :4], weight)
    assert qkv[:, :4].tobytes() == before[:, :4].tobytes()
    assert qkv[:, 8:].tobytes() == before[:, 8:].tobytes()


def test_aiters_positional_arguments(backend):
    rng = np.random.default_rng(4)
    x, residual, weight = normal(rng, (4, 512), BF16), normal(rng, (4, 512), BF16), normal(rng, 512, BF16)
    out, total = np.empty_like(x), np.empty_like(x)
    check(backend(al.rmsnorm2d_fwd, x, weight, EPSILON, 2), x, weight, t5=True)
    check(backend(al.rms_norm, x, weight, EPSILON, use_model_sensitive_rmsnorm=1), x, weight, t5=True)
    assert backend(al.rmsnorm, out, x, weight, EPSILON, True) is None
    check(out, x, weight, gemma=True)
    assert backend(al.add_rmsnorm, out, x, residual, total, weight, EPSILON, True) is None
    check(out, x, weight, residual, total, gemma=True)


@pytest.mark.parametrize("n", [64, 40000])
def test_the_default_add_normalises_the_unrounded_sum(backend, n):
    x, residual = np.ones((1, n), BF16), np.zeros((1, n), BF16)
    residual[0, -1] = 2**-9  # lost when 1 + 2^-9 is rounded to bf16
    weight = np.full(n, 1 + 2**-8 - 2**-10, np.float32)  # a quarter of a step below a tie, which 2^-9 tips over
    out, total = np.empty_like(x), np.empty_like(x)
    backend(al.add_rmsnorm, out, x, residual, total, weight, 0.0)
    assert (float(total[0, -1]), float(out[0, 0]), float(out[0, -1])) == (1, 1, 1 + 2**-7)
    backend(al.add_rmsnorm, out, x, residual, total, weight, 0.0, use_model_sensitive_rmsnorm=1)
    assert float(out[0, -1]) == 1


@each_dtype
@pytest.mark.parametrize("n", [16, 100, 2048])
def test_a_row_that_is_not_finite_shows_and_spares_the_others(backend, dtype, n):
    rng = np.random.default_rng(5)
    x, weight = normal(rng, (6, n), dtype), normal(rng, n, dtype)
    x[1, 3], x[3, -1], x[4] = np.nan, -np.inf, 0
    out = backend(al.rms_norm, x, weight, EPSILON)
    assert np.isnan(out[[1, 3]].astype(np.float32)).all()
    check(out, x, weight)


def test_tiny_values_with_no_epsilon(backend):
    x, weight = np.full((2, 64), 2.0**-66, np.float32), np.ones(64, np.float32)  # whose squares are subnormal
    np.testing.assert_allclose(backend(al.rms_norm, x, weight, 0.0), 1, rtol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=lambda dtype: dtype.__name__)
def test_converts_are_exact(backend, dtype):
    """Every 16-bit pattern is widened, and the fp32 values at and beside every tie are narrowed."""
    patterns = np.arange(0, 1 << 16, 7 if backend.small else 1, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        values = patterns.astype(np.float32)
        ties = values / 2 + (patterns.view(np.uint16) + np.uint16(1)).view(dtype).astype(np.float32) / 2
        nan_with_low_bits = np.full(8, 0x7FFFFFFF, np.uint32).view(np.float32)
        beyond = np.array([65519.99, 65520, 1e38, 3.4e38, -65520, -3.4e38, 1e-45, -1e-45], np.float32)
        wide = np.concatenate(
            [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), nan_with_low_bits, beyond]
        )
        for weight in (patterns, wide):
            for part in np.array_split(weight, range(4096, len(weight), 4096)):  # a power of two long, but for the last
                part = np.resize(part, 4096)
                out = backend(al.rms_norm, np.ones(4096, dtype), part, 0.0)
                expected = part.astype(dtype)
                nan = np.isnan(expected.astype(np.float32))
                np.testing.assert_array_equal(np.isnan(out.astype(np.float32)), nan)
                np.testing.assert_array_equal(out.view(np.uint16)[~nan], expected.view(np.uint16)[~nan])


def test_offsets_past_2_to_the_31(backend):
    rng = np.random.default_rng(6)
    pitch, n = (1 << 30) + 64, 256
    memory = np.zeros(2 * pitch + 2 * n, BF16)  # untouched pages cost nothing
    x, out = (np.lib.stride_tricks.as_strided(memory[start:], (3, n), (2 * pitch, 2)) for start in (0, n))
    x[...], weight = normal(rng, (3, n), BF16), normal(rng, n, BF16)
    backend(al.rmsnorm, out, x, weight, EPSILON)
    check(out, x, weight)
    backend(al.rmsnorm, out.T, x.T, weight[:3], EPSILON)  # now along a row
    check(out.T, x.T, weight[:3])

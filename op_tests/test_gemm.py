"""`linear` at many tokens against float64, on every target that can run: each format, layout, tile and grid."""

import functools
import itertools

import backends
import numpy as np
import products
import pytest
import support
from layouts import LAYOUTS, Guarded, normal
from products import BF16, F16, FN, FNUZ, check, make
from test_linear import KINDS, check_awkward_quantised, dtype, dtypes, linear, rng  # noqa: F401  (fixtures)

import aiter_lite as al
from aiter_lite.jit import targets, tuning
from aiter_lite.jit.config import module_spec
from aiter_lite.jit.runtimes import visible_gpus
from aiter_lite.ops import linear as op
from aiter_lite.ops.arguments import Kind
from aiter_lite.ops.op import Op
from aiter_lite.ops.operands import parts_of
from aiter_lite.reference import linear as reference

# ruff: noqa: F811

F32 = np.dtype(np.float32)


def target_of(backend):
    return visible_gpus().get(backend.name) if backend.name.startswith(("cuda", "hip")) else targets.parse(backend.name)


def fp8_error(backend):
    return reference.HOPPER_FP8_SUM_ERROR if target_of(backend).arch == "sm_90" else reference.SUM_ERROR


@pytest.mark.parametrize("kind", [*KINDS, "float32"])
def test_each_format_on_ragged_and_tiny_shapes(backend, dtypes, rng, kind):
    shapes = [(17, 1, 1), (18, 131, 272), (67, 9, 77), (33, 24, 16)]
    if not backend.small:
        most = 300 if backend.name.startswith("cpu") and not support.FULL else 2000
        shapes += [
            (129, 136, 1152),
            (257, 490, 601),
            *((*rng.integers(17, most, 2), 16 * int(rng.integers(1, most // 5))) for _ in range(4)),
        ]
    for element in [F32] if kind == "float32" else dtypes:
        for tokens, outputs, k in shapes:
            weight, exact = make(rng, kind.replace("float32", "dense"), outputs, k, element)
            x, bias = normal(rng, (tokens, k), element), normal(rng, outputs, element)
            out = Guarded(np.zeros((tokens, outputs), F32 if k % 3 == 2 else element))
            linear(backend, x, weight, bias, out=out.array)
            check(out.array, reference.linear(x, exact, bias))
            assert out.guards_intact()


@pytest.mark.parametrize("tokens", [1, 3, 16, 40])
def test_float32_keeps_every_bit(backend, rng, tokens):
    """tf32, or a split into 16-bit parts, would lose the low bits."""
    x, weight = np.eye(tokens, 64, dtype=F32), normal(rng, (24, 64), F32)
    np.testing.assert_array_equal(linear(backend, x, weight), weight.T[:tokens])
    np.testing.assert_array_equal(
        linear(backend, np.resize(weight, (tokens, 64)), np.eye(64, dtype=F32)), np.resize(weight, (tokens, 64))
    )
    assert linear(backend, x, weight, out_dtype="float32").dtype == F32


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_each_operand(backend, dtype, rng, layout):
    tokens, outputs, k = (24, 16, 40) if backend.small else (136, 200, 328)
    shapes = {
        "x": (tokens, k),
        "weight": (outputs, k),
        "bias": (tokens, outputs),
        "out_gate": (tokens, 1),
        "out": (tokens, outputs),
    }
    for element, odd in [*((dtype, [name]) for name in shapes), (dtype, ["x", "weight"]), (F32, ["x", "weight"])]:
        used = [name for name in shapes if name in ("x", "weight", "out", *odd)]
        arrays = {name: Guarded(normal(rng, shapes[name], element), layout if name in odd else None) for name in used}
        a = {name: guarded.array for name, guarded in arrays.items()}
        backend(al.linear, **a)
        check(a["out"], reference.linear(a["x"], a["weight"], a.get("bias"), gate=a.get("out_gate")))
        assert arrays.pop("out").guards_intact() and all(guarded.unchanged() for guarded in arrays.values())


def test_what_lies_past_the_end_of_a_row_is_not_read(backend, dtype, rng):
    """The rows are aligned, and NaN follows each."""
    for k in 1, 61, 72:
        x, weight = (np.full((rows, 128), np.nan, dtype)[:, :k] for rows in (20, 24))
        x[...], weight[...] = normal(rng, x.shape, dtype), normal(rng, weight.shape, dtype)
        check(linear(backend, x, weight), reference.linear(x, weight))


@pytest.mark.parametrize("layout", ["transposed", "odd pitch"])
def test_quantised_weights_with_awkward_operands(backend, dtype, rng, layout):
    check_awkward_quantised(backend, dtype, rng, layout, 19, 144)


@pytest.mark.parametrize("flavour", [FN, FNUZ], ids=str)
@pytest.mark.parametrize(
    ("group", "scales"), [(0, F32), (128, F32), (64, F32), (32, F32), (32, np.uint8), (128, np.uint8)]
)
def test_fp8_activations_as_rmsnorm_writes_them(backend, dtype, rng, flavour, group, scales):
    tokens, outputs, k = (
        (19, 35, 256) if backend.small else (203, 264, 640) if "cpu" in backend.name else (1003, 2056, 640)
    )
    x, scale = np.empty((tokens, k), flavour), np.empty((tokens, k // (group or k)), F32)
    source = normal(rng, x.shape, F32) * np.exp(rng.normal(size=(tokens, k // 32))).repeat(32, 1)
    al.rmsnorm_quant(x, source.astype(BF16), scale, np.ones(k, BF16), 1e-6, group_size=group)
    if scales == np.uint8:
        scale = (np.log2(scale) + 127).astype(np.uint8)
    values = x.astype(np.float64) * (np.exp2(scale - 127.0) if scales == np.uint8 else scale).repeat(group or k, 1)
    kinds = "fp8-block", "fnuz-channel" if flavour == FNUZ else "fp8-channel"
    for kind, given in zip(kinds, (scale, np.asfortranarray(scale) if group else scale[:, 0]), strict=True):
        weight, exact = make(rng, kind, outputs, k)
        got = linear(backend, x, weight, x_scale=given, out_dtype=dtype)
        check(got, reference.linear(values, exact, sum_error=fp8_error(backend)))


def test_a_weight_whose_rows_overlap(backend, dtype, rng):
    """Both of its strides are 1."""
    weight = np.lib.stride_tricks.sliding_window_view(normal(rng, 71, dtype), 64)
    for tokens in 3, 30:
        x = normal(rng, (tokens, 64), dtype)
        check(backend(al.linear, x, weight), reference.linear(x, weight))


def test_a_slice_of_each_sequence_of_a_batch(rng):
    weight = normal(rng, (8, 16), F32)
    for shape in (900, 3), (400, 402), (3, 4, 5):
        x = normal(rng, (*shape, 16), F32)[:, 1:, ...][..., 1:, :]
        check(al.linear(x, weight), reference.linear(x, weight))
    with pytest.raises(ValueError, match=r"linear: x must have.* at most 512 evenly spaced runs, got 599"):
        al.linear(np.zeros((700, 600, 16), F32)[:, 1:], weight)


@pytest.mark.parametrize("kind", ["dense", "fp8-channel", "int4-128", "int4-64"])
def test_tokens_do_not_touch_each_other_and_runs_agree(backend, dtype, rng, kind):
    weight, exact = make(rng, kind, 20, 1040, dtype)
    x = normal(rng, (22, 1040), dtype)
    x[1, -1], x[21, 0] = np.nan, np.inf
    got = linear(backend, x, weight, out_dtype=F32)
    check(got, reference.linear(x, exact))
    assert got.tobytes() == linear(backend, x, weight, out_dtype=F32).tobytes()


def test_no_columns_a_batch_of_sequences_and_a_bias_added_in_place(backend, dtype, rng):
    for shape in (20, 0), (2, 17, 8), (18, 512):
        x, weight, total = (normal(rng, each, dtype) for each in (shape, (8, shape[-1]), (*shape[:-1], 8)))
        expected = reference.linear(x, weight, total)
        check(backend(al.linear, x, weight, total, out=total), expected)


def test_rows_beyond_2_to_the_31_elements(rng):
    """The pages between the rows are never touched."""
    memory = np.zeros((18, 1 << 27), BF16)
    weight, x = memory[:, :64], memory[:, 64:128]
    weight[...], x[...] = normal(rng, weight.shape, BF16), normal(rng, x.shape, BF16)
    check(al.linear(x, weight), reference.linear(x, weight))
    with al.simulate("gfx950"):
        check(al.linear(x, weight), reference.linear(x, weight))


CHOSEN = Op(
    "chosen", functools.partial(op.plan, spec=module_spec("gemm")), **op.PARAMETERS, choice=Kind("in", or_integers=True)
)


def chosen(x, weight, bias, *, x_scale, out, workspace, choice):
    CHOSEN.call(None, out, x, *parts_of(weight), bias, x_scale, None, None, None, workspace, choice)


def check_every_tile(backend, dtype, rng, form, splits=(1, 0, 2)):
    """The last round is unfinished, so it can be split: by Stream-K across the tiles' ends, and in two."""
    target, element = target_of(backend), F32 if form == "float32" else dtype
    variant = {"dtype": "bfloat16", "weight": form}
    for index, (case, (rows, width, *_)) in enumerate(tuning.Tiles(module_spec("gemm"), variant, target).tiles):
        tokens, outputs, k = (
            (width + 8, 24, 400 if form == "w8a8" else 176) if backend.small else (3 * width - 8, 5 * rows - 24, 2304)
        )
        if width == 16:
            k *= 2
        kinds = {"fp8": "fp8-block", "w8a8": "fp8-channel" if case == 2 else "fp8-block"}
        kind = ("int4-32" if case == 4 else "int4-128") if form == "int4" else kinds.get(form, "dense")
        weight, exact = make(rng, kind, outputs, k, element)
        x = values = normal(rng, (tokens, k), FN if form == "w8a8" else element)
        scale, bias = None, normal(rng, outputs, element)
        if form == "w8a8":
            scale = rng.uniform(0.5, 1, (tokens, 1)).astype(F32)
            values = x.astype(np.float64) * scale
        if case == 3:
            x, weight = np.asfortranarray(x), np.asfortranarray(weight)
        error = fp8_error(backend) if form == "w8a8" and case >= 2 else reference.SUM_ERROR
        expected = reference.linear(values, exact, bias, sum_error=error)
        for pairing, split in itertools.product(range(2 if case >= 2 else 1), splits):
            out = Guarded(np.zeros((tokens, outputs), element))
            workspace = Guarded(np.full(1 << 21 if backend.small else 600 * rows * width * 4, 255, np.uint8))
            named = {
                "x_scale": scale,
                "out": out.array,
                "workspace": workspace.array,
                "choice": (-1, index, pairing, split),
            }
            products.run(backend, chosen, x, weight, bias, **named)
            check(out.array, expected)
            assert out.guards_intact() and workspace.guards_intact() and workspace.unchanged() == (split == 1)


FORMS = ["dense", "fp8", "w8a8", "int4", "float32"]


@pytest.mark.parametrize("form", FORMS)
def test_every_tile_with_every_grid(backend, dtype, rng, form):
    if backend.name.startswith("cpu"):
        pytest.skip("the CPU has no tiles")
    check_every_tile(backend, dtype, rng, form)


@pytest.mark.parametrize(("arch", "form"), [("gfx942", "w8a8"), ("gfx1030", "dense"), ("gfx1151", "int4")])
@pytest.mark.slow
def test_engines_that_the_usual_targets_do_not_reach(rng, arch, form):
    """e4m3fn on fnuz matrix instructions; pairs in place of matrix instructions; and whole rows in each lane."""
    check_every_tile(backends.Simulated(arch), F16 if arch == "gfx1030" else BF16, rng, form, splits=[0])


def test_several_rounds_and_then_a_split_one(backend, dtype, rng):
    tokens, outputs, k = (17, 128 * 11 + 5, 136) if backend.small else (1100, 128 * 59, 1024)
    if backend.name.startswith("cpu"):
        tokens, outputs = 300, 2000
    x, weight = normal(rng, (tokens, k), dtype), normal(rng, (outputs, k), dtype)
    out, workspace = (
        np.zeros((tokens, outputs), dtype),
        np.empty(1 << 21 if backend.small else op.SPLIT_BYTES, np.uint8),
    )
    backend(chosen, x, weight, None, x_scale=None, out=out, workspace=workspace, choice=(-1, -1, -1, 0))
    check(out, reference.linear(x, weight))


def test_an_override_that_the_operands_rule_out_is_refused(rng):
    x = normal(rng, (20, 7), BF16)
    with al.simulate("gfx950"), pytest.raises(al.LaunchError, match="status -1"):
        chosen(x, x, None, x_scale=None, out=np.empty((20, 20), BF16), workspace=None, choice=(0, -1, -1, -1))

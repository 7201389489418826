"""`linear`, `moe` and the grouped halves with trellis-coded weights, against float64, on every target that can run."""

import functools

import backends
import gpu_backend
import numpy as np
import pytest
import support
from layouts import GUARD, Guarded, normal
from products import BF16, F16, run
from test_linear import dtype, rng  # noqa: F401  (fixtures)
from trellises import FORMATS, check, layer

import aiter_lite as al
from aiter_lite.ops import exl3, trellis
from aiter_lite.reference import exl3 as reference
from aiter_lite.reference.linear import swiglu

# ruff: noqa: F811

F32 = np.dtype(np.float32)
ROWS = (1, 15, 16, 17, 31, 32, 33, 65)


@pytest.fixture(params=backends.parameters(*[backends.Simulated("gfx1151")] * (not support.FULL)))
def backend(request):
    return request.param


@pytest.fixture(params=[None, "portable"])
def path(request, backend):
    if request.param and backend.name.startswith("cpu"):
        pytest.skip("the CPU has one path")
    return request.param


class Scratch:
    """As Guarded, for a large workspace that starts as NaNs."""

    def __init__(self, size):
        self._bytes = np.full(size + 512, GUARD, np.uint8)
        self.array = self._bytes[256:-256]

    def guards_intact(self):
        return (self._bytes[:256] == GUARD).all() and (self._bytes[-256:] == GUARD).all()


def test_every_format_on_both_sides_of_16_and_32_rows(backend, path, dtype, rng):
    """The simulator gives each format one count."""
    for index, (bits, codebook) in enumerate(FORMATS):
        outputs, k = (100, 120) if backend.small else (300, 600)
        weight = layer(rng, outputs, k, bits, codebook, bias=index % 2)
        given = normal(rng, (ROWS[-1], k), dtype)
        exact = reference.layer(given, weight)
        for rows in [ROWS[index % len(ROWS)]] if backend.small and not support.FULL else ROWS:
            x, out = Guarded(given[:rows]), Guarded(np.ones((rows, outputs), dtype))
            workspace = Scratch(exl3.workspace_bytes(rows, outputs, k))
            run(backend, al.linear, x.array, weight, out=out.array, workspace=workspace.array, path=path)
            check(out.array, exact[:rows])
            assert out.guards_intact() and workspace.guards_intact() and x.unchanged()


def test_kernels_decode_bit_for_bit(backend, path, rng):
    """An x that transforms to rows of the identity picks out rows of the coded matrix. At 8 bits and 2^20 weights, all
    states of a codebook are as good as sure to occur."""
    for bits, codebook in [(4, "mcg"), (4, "mul1"), (7, "3inst"), (3.5, "mul1")] if backend.small else FORMATS:
        outputs, rows = (128, 16) if backend.small else (8192 if bits == 8 else 256, 128)
        tiles = layer(rng, outputs, 128, bits, codebook).trellis
        weight = al.Exl3Weight(tiles, np.ones(128, F16), np.ones(outputs, F16), codebook)
        got = run(backend, al.linear, np.sign(trellis.hadamard(np.eye(128, dtype=F32)))[:rows], weight, path=path)
        np.testing.assert_allclose(
            trellis.hadamard(got.astype(float)) / 128**0.5, trellis.decode(tiles, codebook)[:rows], rtol=0, atol=4e-6
        )


def test_a_tile_shared_by_many_blocks_and_a_block_with_many_tiles(backend, path, dtype, rng):
    for rows, outputs, k in (
        [(2, 128, 3000), (2, 3000, 128)] if backend.small else [(5, 128, 30000), (40, 9000, 1100), (2100, 130, 260)]
    ):
        weight, x = layer(rng, outputs, k, 3, "mul1"), normal(rng, (rows, k), dtype)
        check(run(backend, al.linear, x, weight, path=path), reference.layer(x, weight))


def test_many_tokens_multiply_by_the_decoded_layer(backend, dtype, rng):
    """With only the smaller workspace, they go the usual way."""
    cases = [(192 + index, *form) for index, form in enumerate(FORMATS)][:: 13 if backend.small else 1]
    for rows, bits, codebook in [*cases, *[(4100, 4, "mcg"), (17001, 2.5, "mul1")] * (not backend.small)]:
        weight = layer(rng, 130, 140, bits, codebook, bias=rows % 2)
        both, bias, gate = (normal(rng, (rows, n), dtype) for n in (280, 130, 1))
        exact = (reference.layer(swiglu(*np.split(both.astype(float), 2, -1)), weight) + bias) * gate
        for size in [weight.workspace_bytes(rows), *[exl3.workspace_bytes(rows, 130, 140)] * (rows > 2048)]:
            out, workspace = Guarded(np.ones((rows, 130), F32), "odd pitch"), Scratch(size)
            named = {"input_activation": "silu", "out_gate": gate, "out": out.array, "workspace": workspace.array}
            run(backend, al.linear, both, weight, bias, **named)
            check(out.array / gate, exact / gate)
            assert out.guards_intact() and workspace.guards_intact()


def test_the_decoded_layer_is_exact(backend, rng):
    module, places = al.load_module("exl3", variant="decoded"), np.arange(256)
    places = places // 32 * 32 + places // 2 % 4 * 8 + places // 8 % 4 * 2 + places % 2
    for bits, codebook in FORMATS:
        tiles, decoded = layer(rng, 256, 256, bits, codebook).trellis, np.empty((256, 256), F16)
        form = 0, tiles[0].size, int(2 * bits), trellis.CODEBOOKS.index(codebook)
        backend(module.al_exl3_decode, 256, 256, decoded, tiles, form)
        np.testing.assert_array_equal(decoded[:, places].T, trellis.decode(tiles, codebook))


def test_rows_far_beyond_the_range_of_fp16(backend, rng):
    weight = layer(rng, 128, 200)
    x = (normal(rng, (5, 200), F32) * np.array([1e-25, 1, 1e25, 0, 1])[:, None]).astype(BF16)
    x[4, 7] = np.nan
    got = run(backend, al.linear, x, weight)
    for row in range(4):
        check(got[row], reference.layer(x[row], weight))
    assert np.isnan(got[4].astype(F32)).all()


@pytest.mark.parametrize("layout", ["every other", "element-aligned", "leading axes swapped", "reversed columns"])
def test_the_options_of_linear_in_any_layout(backend, dtype, rng, layout):
    whole = layer(rng, 384, 256, 5, bias=True)
    weight = al.Exl3Weight(
        whole.trellis[8:, 8:16], whole.suh[128:], whole.svh[128:256], "mcg", bias=whole.bias[:128], shape=(99, 77)
    )
    x, bias, gate = (Guarded(normal(rng, (2, 3, n), dtype), layout).array for n in (154, 99, 1))
    out = Guarded(np.ones((2, 3, 99), F32), layout)
    run(backend, al.linear, x, weight, bias, input_activation="silu", out_gate=gate, out=out.array)
    check(out.array, (reference.layer(swiglu(*np.split(x.astype(float), 2, -1)), weight) + bias) * gate)
    assert out.guards_intact()


def test_a_layers_own_bias_cannot_be_added_twice_by_mistake(rng):
    weight, x = layer(rng, 128, 128, bias=True), normal(rng, (128,), F16)
    with pytest.raises(ValueError, match="bias must be None, or have an axis of tokens"):
        al.linear(x, weight, weight.bias)
    assert al.linear(x[None][:0], weight).shape == (0, 128)


def mixed_experts(rng, count, hidden, inner):
    """Each layer has a format of its own, and some a bias."""
    formats = iter(rng.permutation(len(FORMATS)).tolist() * count)
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    layers = [[layer(rng, *shape, *FORMATS[next(formats)], bias=e % 2) for shape in shapes] for e in range(count)]
    return al.Experts(*zip(*layers, strict=True)), layers


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ([1, 0, 2], {}),
        ([0, 15, 16, 17, 0, 0, 1], {"limit": 1.0}),
        ([31, 0, 33, 32], {"activation": "silu_then_clamp", "limit": 1.0}),
        ([67, 3], {"activation": "gpt_oss", "limit": 1.0}),
    ],
)
def test_experts_that_differ_and_some_with_no_rows(backend, path, dtype, rng, counts, options):
    """Unused choices have NaN as their weight."""
    hidden, inner = (120, 100) if backend.small else (300, 520)
    experts, layers = mixed_experts(rng, len(counts), hidden, inner)
    chosen = np.repeat(np.arange(len(counts)), counts)
    ids = rng.permutation([*chosen, len(counts), *[-1] * (5 - len(chosen) % 3)]).reshape(-1, 3)
    weights = np.where((ids >= 0) & (ids < len(counts)), rng.uniform(0.3, 1, ids.shape), np.nan).astype(F32)
    x = normal(rng, (len(ids), hidden), dtype)
    out, workspace = Guarded(x, "odd pitch"), Scratch(experts.workspace_bytes(*ids.shape))
    run(backend, al.moe, x, experts, ids, weights, out=out.array, workspace=workspace.array, path=path, **options)
    check(out.array, reference.moe(x, layers, ids, weights, **options))
    assert out.guards_intact() and workspace.guards_intact()


@pytest.mark.parametrize(("tokens", "count", "top_k"), [(2, 20, 11), (1700, 70, 10)])
def test_many_choices_and_more_slots_than_go_at_once(backend, dtype, rng, tokens, count, top_k):
    if tokens > 2 and (backend.small or backend.name == "cpu:x86-64"):
        pytest.skip("too slow")
    experts, layers = mixed_experts(rng, count, 128, 128)
    x, weights = normal(rng, (tokens, 128), dtype), rng.uniform(0.3, 1, (tokens, top_k)).astype(dtype)
    ids = rng.integers(0, count, weights.shape, np.int32)
    check(run(backend, al.moe, x, experts, ids, weights), reference.moe(x, layers, ids, weights))


@pytest.mark.parametrize(("offset", "rows"), [(0, 20), (19, 40)])
def test_sorted_rows_from_an_offset(backend, path, rng, offset, rows):
    """The first two and the last two have no expert."""
    experts, layers = mixed_experts(rng, 4, 130, 100)
    bounds, x = np.array([2, 20, 20, 53, 57], np.int32), normal(rng, (9, 130), F32)
    row_index = rng.integers(0, 9, 59, np.int32)
    middle, out = Guarded(np.ones((rows, 100), F16)), Guarded(np.ones((rows, 130), F32))
    named = {"row_offset": offset, "path": path}
    run(backend, al.grouped_gate_up, x, experts, bounds, row_index, limit=2, out=middle.array, **named)
    run(backend, al.grouped_down, middle.array, experts, bounds, out=out.array, **named)
    owners = np.searchsorted(bounds, offset + np.arange(rows), "right") - 1
    for expert, (gate, up, down) in enumerate(layers):
        own, given = owners == expert, x[row_index[offset:][:rows]]
        check(middle.array[own], swiglu(reference.layer(given[own], gate), reference.layer(given[own], up), limit=2))
        check(out.array[own], reference.layer(middle.array[own], down))
    assert not middle.array[owners % 5 == 4].any() and not out.array[owners % 5 == 4].any()
    assert middle.guards_intact() and out.guards_intact()


def test_wrong_bounds_and_indices_reach_nothing_outside(backend, rng):
    """The simulator would report the access."""
    experts, _ = mixed_experts(rng, 5, 128, 128)
    x, row_index = normal(rng, (3, 128), F16), np.array([-1, 3, 1 << 30, 0] * 5, np.int32)
    for bounds in [0, 20, 0, 20, 0, 20], [1 << 30, -5, 7, 3, -(1 << 31), (1 << 31) - 1]:
        out = Guarded(np.ones((20, 128), F16))
        run(backend, al.grouped_gate_up, x, experts, np.array(bounds, np.int32), row_index, out=out.array)
        assert out.guards_intact()


def test_the_grouped_halves_allocate(rng):
    experts, _ = mixed_experts(rng, 2, 128, 200)
    bounds, x = np.array([0, 3, 7], np.int32), normal(rng, (7, 128), BF16)
    middle = al.grouped_gate_up(x, experts, bounds, np.arange(7, dtype=np.int32), row_offset=2)
    out = al.grouped_down(middle, experts, bounds, row_offset=2)
    assert (middle.shape, middle.dtype, out.shape, out.dtype) == ((5, 200), BF16, (5, 128), F32)


def test_the_path_can_be_asked():
    for arch, wanted in ("gfx1030", "portable"), ("gfx1151", "matrix"), ("gfx950", "matrix"):
        with al.simulate(arch):
            assert (al.exl3_path("cpu"), al.exl3_path("cpu", "portable")) == (wanted, "portable")
    assert al.exl3_path("cpu") == "portable"


def test_dot_instructions(rng):
    weight, x = layer(rng, 128, 200, 6, "mul1"), normal(rng, (33, 200), F16)
    check(run(backends.Simulated("gfx1030"), al.linear, x, weight), reference.layer(x, weight))


@gpu_backend.on_a_gpu
def test_a_graph_replays_while_the_routing_changes(device, rng):
    experts, layers = mixed_experts(rng, 6, 256, 384)
    x, weights = normal(rng, (40, 256), F16), np.ones((40, 2), F32)
    there, ids = experts.map(lambda array: al.to_device(array, device)), al.to_device(np.zeros((40, 2), int), device)
    arguments = al.to_device(x, device), there, ids, al.to_device(weights, device)
    out, graph = al.moe(*arguments), al.Graph(device)
    with graph.capture():
        al.moe(*arguments, out=out)
    for most in 6, 1:
        ids.copy_from(chosen := rng.integers(0, most, (40, 2)))
        graph.replay()
        check(al.to_numpy(out), reference.moe(x, layers, chosen, weights))


@gpu_backend.on_a_gpu
def test_calls_that_follow_closely_in_one_workspace(device, rng):
    """Kernels start early, and must not see what the call before left there."""
    experts, layers = mixed_experts(rng, 6, 256, 384)
    put = functools.partial(al.to_device, device=device)
    there, gate, weights = experts.map(put), layers[0][0].map(put), np.ones((9, 2), F32)
    cases = [((normal(rng, (9, 256), F32) * 4.0 ** -(i % 5)), rng.integers(0, 1 + i % 6, (9, 2))) for i in range(24)]
    given, workspace = (
        [[*map(put, (*case, weights))] for case in cases],
        al.empty(experts.workspace_bytes(9, 2), "u1", device),
    )
    al.preload("exl3", device=device)
    with (graph := al.Graph(device)).capture():
        results = [
            (al.moe(x, there, *rest, workspace=workspace), al.linear(x, gate, workspace=workspace))
            for x, *rest in given
        ]
    for _ in range(3):
        graph.replay()
    for (x, ids), (mixed, alone) in zip(cases, results, strict=True):
        check(al.to_numpy(mixed), reference.moe(x, layers, ids, weights))
        check(al.to_numpy(alone), reference.layer(x, layers[0][0]))


def test_experts_in_jax_arrays(rng):
    jnp = support.need_module("jax").numpy
    _, layers = mixed_experts(rng, 2, 128, 128)
    experts = al.Experts(*zip(*[[each.map(jnp.asarray) for each in own] for own in layers], strict=True))
    x, ids, weights = normal(rng, (2, 128), F16), np.array([[1], [0]], np.int32), np.ones((2, 1), F32)
    check(al.moe(x, experts.map(np.asarray), ids, weights), reference.moe(x, layers, ids, weights))


def test_bad_arguments_are_named(rng):
    weight, x = layer(rng, 128, 100), np.ones((2, 100), F16)
    experts, _ = mixed_experts(rng, 2, 100, 128)
    bounds, ids = np.zeros(3, np.int32), np.zeros((2, 1), np.int32)
    turned = al.Exl3Weight(weight.trellis.swapaxes(0, 1), weight.suh, weight.svh, shape=weight.shape)
    for call, message in [
        (lambda: al.linear(x[:, :99], weight), r"x must have shape \(2, 100\)"),
        (lambda: al.linear(x.astype(int), weight), "x must have dtype float16 or bfloat16 or float32"),
        (lambda: al.linear(x, turned), "trellis must have contiguous rows of tiles"),
        (lambda: al.linear(x, weight, path="wmma"), 'path must be None or "portable"'),
        (lambda: al.linear(x, x, path="portable"), "path must be None unless"),
        (lambda: al.linear(x, weight, x_scale=x), "x_scale must be None"),
        (lambda: al.linear(x, weight, workspace=np.zeros(64, np.uint8)), "workspace must be at least"),
        (lambda: al.moe(x, experts, ids, x[:, :1], activation="gelu"), 'activation must be "silu", or'),
        (lambda: al.Experts([weight], [x.T.repeat(64, 1).T], [layer(rng, 100, 128)]), r"up\[0\] must be EXL3"),
        (lambda: al.Experts([x], [x], [layer(rng, 100, 2)]), "down must be quantised as gate_up is"),
        (lambda: al.grouped_gate_up(x, experts, bounds[:2], ids[:, 0]), r"bounds must have shape \(3,\)"),
        (lambda: al.grouped_gate_up(x, experts, bounds, ids[:, 0], out=np.ones((3, 128), F16)), "row_index must have"),
        (lambda: al.grouped_down(x, experts, bounds), r"x must have shape \[rows, 128\]"),
        (lambda: al.grouped_down(np.ones((2, 128), F16), experts, bounds, row_offset=-1), "row_offset must be from 0"),
        (lambda: al.grouped_gate_up(x, experts, bounds, ids[:, 0], row_offset=1.0), "row_offset must be an integer"),
        (lambda: al.grouped_down(x, weight, bounds), "experts must be an Experts of Exl3Weight"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()

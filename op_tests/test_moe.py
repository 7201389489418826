"""`moe` and `Experts` against float64, on every target that can run."""

import numpy as np
import products
import pytest
import support
from layouts import Guarded, normal
from products import BF16, F16, FN, check, make
from test_linear import dtype, rng  # noqa: F401  (fixtures)

import aiter_lite as al
from aiter_lite.reference import linear as reference

# ruff: noqa: F811


def layer(rng, kind, count, inner, hidden, dtype):
    """The experts, and their exact gate_up and down. An expert's gate and up share an activation order."""
    gate, up = [], []
    for _ in range(count):
        if "order" in kind:
            first, second = (products.Int4.random(rng, inner, hidden, 32, shuffled=True) for _ in range(2))
            pair = [products.Made(w.weight(), w.exact) for w in (first, second._replace(g_idx=first.g_idx))]
        else:
            pair = [make(rng, kind, inner, hidden, dtype) for _ in range(2)]
        gate.append(pair[0]), up.append(pair[1])
    down = [make(rng, kind, hidden, inner, dtype) for _ in range(count)]
    experts = al.Experts(*([made.weight for made in role] for role in (gate, up, down)))
    return experts, [np.concatenate([g.exact, u.exact]) for g, u in zip(gate, up, strict=True)], [d.exact for d in down]


def inputs(rng, tokens, hidden, count, top_k, dtype):
    x = (normal(rng, (tokens, hidden), np.float32) * 2 / hidden**0.5).astype(dtype)
    ids = np.argsort(rng.random((tokens, count)), axis=1)[:, :top_k].astype(np.int32)
    return x, ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32)


@pytest.mark.parametrize("kind", ["dense", "fp8-tensor", "fp8-block", "int4-32", "int4-128", "int4-32-order"])
def test_each_format(backend, dtype, rng, kind):
    cases = [((1, 3, 19), 48, 144, 3, 2), ((3,), 16, 32, 24, 2)]  # the second is too sparse to be routed
    if not backend.small and (support.FULL or backend.name != "cpu:x86-64"):  # those of vLLM
        cases += [((1, 4, 16, 64), *sizes) for sizes in [(256, 256, 8, 2), (512, 256, 16, 4)]]
    if not backend.name.startswith(("sim", "cpu")):
        cases += [((1, 4, 16, 64), *sizes) for sizes in [(1024, 2048, 8, 2), (2048, 512, 16, 4)]]
    for counts, inner, hidden, count, top_k in cases:
        experts, gate_up, down = layer(rng, kind, count, inner, hidden, dtype)
        for tokens in counts:
            x, ids, weights = inputs(rng, tokens, hidden, count, top_k, dtype)
            got = products.run(backend, al.moe, x, experts, ids, weights)
            check(got, reference.moe(x, gate_up, down, ids, weights))


@pytest.mark.parametrize("tokens", [1, 2, 7])
@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_ids_that_name_no_expert_add_nothing(backend, dtype, rng, tokens, integers):
    """Not even with NaN as their weight, in the workspace, and in the experts that nobody chose."""
    experts, gate_up, down = layer(rng, "dense", 4, 16, 40, dtype)
    experts.gate_up[3] = experts.down[3] = np.nan
    x, _, _ = inputs(rng, tokens, 40, 4, 4, dtype)
    ids = rng.integers(0, 3, (tokens, 6)).astype(integers)  # with repeats in one token
    ids[0, :3], ids[3:4] = (-1, 4, np.iinfo(integers).min + 1), -1
    weights = np.where((ids >= 0) & (ids < 4), rng.uniform(0.1, 1, ids.shape), np.nan).astype(dtype)
    out, workspace = Guarded(x), Guarded(np.full(experts.workspace_bytes(tokens, 6), 255, np.uint8))
    products.run(backend, al.moe, x, experts, ids, weights, out=out.array, workspace=workspace.array)
    check(out.array, reference.moe(x, gate_up, down, ids, weights))
    assert out.guards_intact() and workspace.guards_intact() and not out.array[3:4].astype(np.float32).any()


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("activation", ["silu_then_clamp", "gpt_oss"])
def test_the_other_activations(backend, dtype, rng, activation, tokens):
    experts, gate_up, down = layer(rng, "dense", 3, 16, 32, dtype)
    x, ids, weights = inputs(rng, tokens, 32, 3, 2, dtype)
    got = products.run(backend, al.moe, x, experts, ids, weights, activation=activation, limit=1.0)
    check(got, reference.moe(x, gate_up, down, ids, weights, 1.0, activation))
    assert reference.moe(x, gate_up, down, ids, weights, 1.0).fault(got)


def test_a_limit_odd_sizes_and_strided_operands(backend, dtype, rng):
    experts, gate_up, down = layer(rng, "dense", 3, 13, 35, dtype)
    arrays = inputs(rng, 6, 35, 3, 2, dtype)
    expected = reference.moe(arrays[0], gate_up, down, *arrays[1:], limit=1.5)
    assert expected.fault(reference.moe(arrays[0], gate_up, down, *arrays[1:]).exact.astype(dtype))
    for layout in ("every other", "leading axes swapped"):
        x, ids, weights = (Guarded(array.reshape(2, 3, -1), layout).array for array in arrays)
        check(products.run(backend, al.moe, x, experts, ids, weights, limit=1.5).reshape(6, 35), expected)


@pytest.mark.parametrize("kind", ["dense", "fp8-channel", "fp8-block", "int4-32", "int4-128", "int4-32-order"])
def test_many_tokens_are_grouped_by_expert(backend, dtype, rng, kind):
    """One expert has several batches and one has none, and NaN fills the workspace."""
    cases = [(45, 80, 96, 4, 3)] if backend.small else [(150, 80, 96, 4, 3), (300, 272, 384, 7, 2), (70, 37, 51, 3, 2)]
    for tokens, inner, hidden, count, top_k in cases:
        experts, gate_up, down = layer(rng, kind, count, inner, hidden, dtype)
        x, _, weights = inputs(rng, tokens, hidden, count, top_k, dtype)
        ids = rng.choice([-1, 0, 0, 0, 0, *range(2, count + 1)], weights.shape)
        out, workspace = Guarded(x), Guarded(np.full(experts.workspace_bytes(tokens, top_k), 255, np.uint8))
        products.run(backend, al.moe, x, experts, ids, weights, limit=3, out=out.array, workspace=workspace.array)
        check(out.array, reference.moe(x, gate_up, down, ids, weights, limit=3))
        assert out.guards_intact() and workspace.guards_intact()


@pytest.mark.parametrize("layout", ["transposed", "odd pitch"])
def test_many_tokens_on_strided_experts(backend, dtype, rng, layout):
    experts, gate_up, down = layer(rng, "dense", 2, 72, 40, dtype)
    experts = experts.map(
        lambda w: w.swapaxes(1, 2).copy().swapaxes(1, 2) if layout == "transposed" else Guarded(w, layout).array
    )
    x, ids, weights = inputs(rng, 20, 40, 2, 2, dtype)
    got = products.run(backend, al.moe, Guarded(x, layout).array, experts, ids, weights)
    check(got, reference.moe(x, gate_up, down, ids, weights))


@pytest.mark.parametrize(("tokens", "top_k"), [(16, 40), (4200, 8)])
def test_more_slots_than_one_routing_takes(backend, dtype, rng, tokens, top_k):
    if backend.small and tokens > 16:
        pytest.skip("too slow to simulate")
    experts, gate_up, down = layer(rng, "dense", top_k + 1, 8, 8, dtype)
    x, ids, weights = inputs(rng, tokens, 8, top_k + 1, top_k, dtype)
    got = products.run(backend, al.moe, x, experts, ids, weights)
    check(got, reference.moe(x, gate_up, down, ids, weights))
    assert backend.small or got.tobytes() == products.run(backend, al.moe, x, experts, ids, weights).tobytes()


@pytest.mark.parametrize("scales", [((2,), (2,)), ((2, 256, 1), (2, 256)), ((2, 2, 2), (2, 2, 1))])
def test_stacked_weights_are_used_in_place(backend, dtype, rng, scales):
    stacked = [
        al.Fp8Weight(normal(rng, shape, FN), rng.uniform(0.5, 1, scale).astype(np.float32))
        for shape, scale in zip([(2, 256, 256), (2, 256, 128)], scales, strict=True)
    ]
    experts = al.Experts.from_stacked(*stacked)
    stacked[1].data[1] = normal(rng, (256, 128), FN)
    x, ids, weights = inputs(rng, 2, 256, 2, 2, dtype)
    expected = reference.moe(x, stacked[0].dequantize(), stacked[1].dequantize(), ids, weights)
    check(products.run(backend, al.moe, x, experts, ids, weights), expected)


W = np.ones((2, 32, 32), BF16)
GOOD = {
    "x": W[0, :3],
    "experts": al.Experts(W, W, W),
    "topk_ids": np.zeros((3, 2), np.int32),
    "topk_weights": W[0, :3, :2],
}


@pytest.mark.parametrize(("count", "inner"), [(0, 8), (2, 0)])
@pytest.mark.parametrize("tokens", [1, 3, 30])
def test_empty_experts_whose_pointers_are_null_give_zeros(count, inner, tokens):
    torch = support.need_module("torch")
    x, gate_up, down = (
        torch.ones(shape).bfloat16() for shape in [(tokens, 8), (count, 2 * inner, 8), (count, 8, inner)]
    )
    ids, weights = torch.zeros(tokens, 2, dtype=torch.int32), torch.ones(tokens, 2)
    assert not al.moe(x, al.Experts.from_stacked(gate_up, down), ids, weights, out=torch.ones_like(x)).any()


def test_no_tokens():
    assert al.moe(W[0, :0], GOOD["experts"], GOOD["topk_ids"][:0], W[0, :0, :2]).shape == (0, 32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"experts": W}, TypeError, "experts must be an Experts"),
        ({"x": W[0, :3].astype(F16)}, TypeError, "gate_up must have dtype float16"),
        ({"x": W[0, :3, :8]}, ValueError, r"x must have shape \(3, 32\)"),
        ({"topk_ids": W[0, :3, :2]}, TypeError, "topk_ids must have dtype int32 or int64"),
        ({"topk_ids": np.zeros((2, 2), np.int32)}, ValueError, r"topk_ids must have shape \(3, 2\)"),
        ({"topk_weights": W[0, :3, :1]}, ValueError, r"topk_weights must have shape \(3, 2\)"),
        ({"activation": "gelu"}, ValueError, 'activation must be "silu"'),
        ({"limit": 0}, ValueError, "limit must be positive or None"),
        ({"limit": float("nan")}, ValueError, "limit must be positive or None"),
        ({"out": GOOD["x"]}, ValueError, "out must not overlap x"),
        ({"workspace": np.empty(64, np.uint8)}, ValueError, "workspace must be at least 5536 contiguous bytes"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"^moe: {message}"):
        al.moe(**GOOD | arguments)


def test_experts_that_do_not_fit_together_are_refused(rng):
    ordered = [make(rng, "int4-32-order", 64, 64).weight for _ in range(2)]
    for build, message in [
        (lambda: al.Experts(W, W[:1], W), "a weight for every expert, got 2, 1 and 2"),
        (lambda: al.Experts(W, W, W[:, :8]), r"down\[0\] must have shape \(32, 32\)"),
        (lambda: al.Experts(W, W.astype(F16), W), r"up\[0\] must be bfloat16, got float16"),
        (lambda: al.Experts(W, W, [al.Fp8Weight(w.astype(FN), 1.0) for w in W]), "down must be quantised as gate_up"),
        (lambda: al.Experts(ordered[:1], ordered[1:], ordered[:1]), "the same activation order"),
        (lambda: al.Experts.from_stacked(W, W), r"gate_up must be \[experts, 2 \* inner, hidden\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            build()

"""Loading, quantising and dequantising weights, and using them from each array library."""

import gpu_backend
import numpy as np
import pytest
import support
from layouts import normal
from products import AWQ_NIBBLES, BF16, F16, FN, Int4, check, make, words

import aiter_lite as al
from aiter_lite.reference import linear as reference
from aiter_lite.reference.int4 import quantize as quantized


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def gptq(made, stored_less=1):
    return words(made.codes).T, words(made.zeros.T - stored_less), made.scales.T


@pytest.mark.parametrize("group", [32, 64, 128, 256, -1])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_each_checkpoint_format_gives_the_exact_values(rng, group, dtype):
    made = Int4.random(rng, 24, 512, group, dtype)
    shifted, symmetric = made._replace(zeros=made.zeros + 1), made._replace(zeros=made.zeros * 0 + 8)
    ordered = made._replace(g_idx=rng.permutation(made.g_idx))
    awq = words(made.codes.T, AWQ_NIBBLES), words(made.zeros.T, AWQ_NIBBLES), made.scales.T
    for source, weight in [
        (shifted, al.Int4Weight.from_gptq(*gptq(shifted), checkpoint_format="gptq")),  # with zero points of 16
        (made, al.Int4Weight.from_gptq(*gptq(made, 0), made.g_idx, checkpoint_format="gptq_v2")),
        (ordered, al.Int4Weight.from_gptq(*gptq(made, 0), ordered.g_idx, checkpoint_format="gptq_v2")),
        (made, al.Int4Weight.from_awq(*awq)),
        (ordered, ordered.weight()),
        (symmetric, al.Int4Weight.from_compressed_tensors(words(made.codes), made.scales)),
    ]:
        assert (weight.shape, weight.group_size) == ((24, 512), group)
        assert (weight.order is not None) == (source is ordered and group != -1)
        np.testing.assert_array_equal(weight.dequantize(), source.exact)
        x = normal(rng, (2, 512), BF16)
        check(al.linear(x, weight), reference.linear(x, source.exact))


def test_worked_words():
    """The codes 0 to 7, as each format writes them. A symmetric GPTQ file has zero points of 0x77777777."""
    ones, rising = np.ones((1, 8), F16), np.arange(8.0) - 8
    weight = al.Int4Weight.from_gptq(
        np.full((1, 8), 0x76543210, np.int32), np.full((1, 1), 0x77777777, np.int32), ones, checkpoint_format="gptq"
    )
    np.testing.assert_array_equal(weight.dequantize(), np.tile(rising, (8, 1)))
    assert weight.codes[0].tolist() == [0x75316420, *[0] * 15]
    assert weight.groups.shape == (1, 1, 16) and weight.groups[0, 0, 0] == 0x3F800008
    weight = al.Int4Weight.from_awq(np.full((1, 1), 0x75316420, np.int32), np.full((1, 1), 0x88888888, np.uint32), ones)
    np.testing.assert_array_equal(weight.dequantize()[:, 0], rising)


def test_a_last_group_that_is_short_is_never_guessed(rng):
    made = Int4.random(rng, 8, 192, 128)
    with pytest.raises(ValueError, match="a power of two from 32 up, got 96"):
        al.Int4Weight.from_gptq(*gptq(made, 0), checkpoint_format="gptq_v2")
    weight = al.Int4Weight.from_gptq(*gptq(made, 0), checkpoint_format="gptq_v2", group_size=128)
    np.testing.assert_array_equal(weight.dequantize(), made.exact)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group", [32, 128, -1])
def test_quantize_rounds_to_the_nearest_step(rng, group, symmetric):
    values = normal(rng, (5, 300), np.float32)
    values[1], values[2] = 0, np.abs(values[2]) + 3
    got = al.Int4Weight.quantize(values, group, symmetric=symmetric).dequantize()
    for first in range(0, 300, size := 300 if group == -1 else group):
        part = values[:, first : first + size]
        step = np.abs(part).max(1) / 7 if symmetric else (part.max(1).clip(0) - part.min(1).clip(None, 0)) / 15
        assert (np.abs(got[:, first : first + size] - part).max(1) <= step * 0.5001).all()


@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float32)], ids=str)
def test_every_target_packs_as_the_reference_does(backend, rng, dtype):
    for shape, group, symmetric in [((5, 301), 32, False), ((70, 136), -1, True), ((17, 1024), 128, False)]:
        values = normal(rng, shape, dtype)
        for layout in (values, np.asfortranarray(values), np.repeat(values, 2, axis=1)[:, 1::2]):
            got = made_on(backend, al.Int4Weight.quantize, layout, group, symmetric=symmetric)
            for own, wanted in zip((got.codes, got.groups), quantized(values, group, symmetric), strict=True):
                np.testing.assert_array_equal(own, wanted)
    values[-1, -1] = np.inf
    with pytest.raises(ValueError, match="weight must be finite"):
        made_on(backend, al.Int4Weight.quantize, values, 128)

    made, ordered = (Int4.random(rng, 72, 200, 32, F16, shuffled) for shuffled in (False, True))
    made = made._replace(scales=made.scales.astype(BF16).astype(dtype))
    awq = words(made.codes.T, AWQ_NIBBLES), words(made.zeros.T, AWQ_NIBBLES), made.scales.T
    for source, got in [
        (made, made_on(backend, al.Int4Weight.from_awq, *awq, group_size=32)),
        (made, made_on(backend, al.Int4Weight.from_gptq, *gptq(made, 0), made.g_idx, checkpoint_format="gptq_v2")),
        (
            ordered,
            made_on(backend, al.Int4Weight.from_gptq, *gptq(ordered, 0), ordered.g_idx, checkpoint_format="gptq_v2"),
        ),
    ]:
        np.testing.assert_array_equal(got.dequantize(), source.exact)


def made_on(backend, maker, *arguments, **named):
    return backend(lambda *own: maker(*own, **named).map(al.to_numpy), *arguments)


@pytest.mark.parametrize("kind", ["fp8-tensor", "fp8-channel", "fnuz-block"])
def test_an_fp8_weight_keeps_its_arrays(rng, kind):
    weight, exact = make(rng, kind, 130, 300)
    assert al.Fp8Weight(weight.data, weight.scale).data is weight.data
    np.testing.assert_array_equal(weight.dequantize(), exact.astype(np.float32))


@pytest.mark.parametrize("shape", [(9, 61), np.array([9, 61])], ids=["tuple", "array"])
@pytest.mark.parametrize("g_idx", [None, np.full(61, -1), np.empty(0, np.int32)], ids=["none", "unset", "empty"])
def test_a_padded_last_word_and_an_order_that_was_never_set(rng, shape, g_idx):
    made = Int4.random(rng, 9, 61, 32)
    arrays = words(made.codes), made.scales, words(made.zeros.T).T, g_idx
    weight = al.Int4Weight.from_compressed_tensors(*arrays, group_size=32, weight_shape=shape)
    x = normal(rng, (2, 61), F16)
    check(al.linear(x, weight), reference.linear(x, made.exact))
    with pytest.raises(ValueError, match=r"weight_shape must be \(9, 64\), or up to 7 columns fewer, got \(9, 56\)"):
        al.Int4Weight.from_compressed_tensors(*arrays, weight_shape=(9, 56))
    with pytest.raises(TypeError, match=r"linear: x must be .*Int4Weight"):
        al.linear(weight, x)


def test_what_is_wrong_with_a_checkpoint_is_named(rng):
    made, data = Int4.random(rng, 8, 128, 32), np.ones((300, 300), FN)
    qweight, qzeros, scales = gptq(made, 0)

    def load(**changes):
        given = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "checkpoint_format": "gptq"}
        return lambda: al.Int4Weight.from_gptq(**given | changes)

    for build, message in [
        (load(checkpoint_format="marlin"), 'checkpoint_format must be "gptq" or "gptq_v2"'),
        (load(qweight=qweight.astype(np.int64)), "qweight must have dtype int32"),
        (load(qzeros=None), "qzeros must be a numpy or DLPack array, got None"),
        (load(qzeros=qzeros[:2]), r"qzeros must have shape \(4, 1\), got \(2, 1\)"),
        (load(scales=scales.T), r"scales must have shape \(any, 8\)"),
        (load(scales=scales[:3], qzeros=qzeros[:3]), "3 groups do not divide K = 128; pass group_size"),
        (load(group_size=64), "a group for each 64 of K = 128, got 4"),
        (load(g_idx=made.g_idx[:5]), "g_idx must have 128 integers"),
        (load(g_idx=made.g_idx.clip(0, 2)), "g_idx must give 32 columns to each of the groups 0 to 3"),
        (lambda: al.Int4Weight.quantize(np.ones((0, 32), F16), 32), r"not empty, got \(0, 32\)"),
        (lambda: al.Int4Weight.quantize(np.full((2, 32), np.nan, F16), 32), "weight must be finite"),
        (lambda: al.Int4Weight.quantize(np.ones((2, 32), F16), 16), "a power of two from 32 up, got 16"),
        (lambda: al.Fp8Weight(data.view(np.uint8), 1.0), "data must have dtype float8_e4m3fn"),
        (lambda: al.Fp8Weight(data, np.ones(1)), "scale must have dtype float32"),
        *(
            (lambda s=shape: al.Fp8Weight(data, np.ones(s, np.float32)), "scale must have one")
            for shape in [3, (2, 3), (1, 300)]
        ),
        (
            lambda: al.Int4Weight(made.weight().codes, made.weight().groups, 256, 32),
            r"codes must have shape \(8, 32\)",
        ),
        (
            lambda: al.Experts([al.Fp8Weight(data, 1.0)], [data], [al.Fp8Weight(data, 1.0)]),
            r"up\[0\] must be float8_e4m3fn with scales",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            build()


def use_everything(rng, move, back, compiled=lambda function: function):
    """Weights are prepared from arrays that `move` has put in a library, and stay in it."""
    made = Int4.random(rng, 64, 64, 32, shuffled=True)
    int4 = al.Int4Weight.from_gptq(*map(move, (*gptq(made, 0), made.g_idx)), checkpoint_format="gptq_v2")
    values = normal(rng, (64, 64), F16)
    dense, fp8 = move(values), al.Fp8Weight(move(values.astype(FN)), 0.5)
    experts = al.Experts([int4] * 2, [int4] * 2, [int4] * 2)
    assert type(int4.codes) is type(experts.down.groups) is type(fp8.scale) is type(dense)
    np.testing.assert_array_equal(back(int4.dequantize()), made.exact)

    @compiled
    def layers(x, codes, ids, weights):
        return (
            al.linear(x, dense, dense[0]),
            al.wvSplitK(dense, x, 8),
            al.linear(codes, fp8, x_scale=weights[:, 0], out_dtype=x.dtype),
            al.linear(x, int4, out_dtype="float32"),
            al.linear(x, dense[:, :32], input_activation="silu", out_gate=weights[:, 1]),
            al.moe(x, experts, ids, weights, limit=2.0),
        )

    for tokens in (3, 5, 1):
        x, weights = normal(rng, (tokens, 64), F16) / 4, rng.uniform(0.5, 1, (tokens, 2)).astype(np.float32)
        ids, codes = rng.integers(-1, 2, (tokens, 2), np.int32).clip([0, -1]).astype(np.int32), x.astype(FN)
        expected = (
            reference.linear(x, values, values[0]),
            reference.linear(x, values),
            reference.linear(codes.astype(np.float64) * weights[:, :1], values.astype(FN).astype(np.float64) / 2),
            reference.linear(x, made.exact),
            reference.linear(x, values[:, :32], silu=True, gate=weights[:, 1:]),
            reference.moe(x, [np.tile(made.exact, (2, 1))] * 2, [made.exact] * 2, ids, weights, 2.0),
        )
        for got, wanted in zip(layers(*map(move, (x, codes, ids, weights))), expected, strict=True):
            assert type(got) is type(dense)
            check(back(got), wanted)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_torch(rng, compiles):
    torch = support.need_module("torch")

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="inductor" if support.FULL else "aot_eager")

    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:

        def move(array, device=device):
            return torch.from_numpy(array.copy().view(np.uint8)).view(getattr(torch, array.dtype.name)).to(device)

        use_everything(rng, move, lambda tensor: tensor.cpu().numpy(), *[compiled] * compiles)


def test_jax(rng):
    use_everything(rng, support.need_module("jax").numpy.asarray, np.asarray)


@gpu_backend.on_a_gpu
def test_device_arrays(rng, device):
    use_everything(rng, lambda array: al.to_device(array, device), al.to_numpy)


@gpu_backend.on_a_gpu
@pytest.mark.parametrize("tokens", [1, 6])
def test_a_graph_follows_new_routing(rng, device, tokens):
    """Nothing waits for the host, and no kernel reads the routing or x of the replay before."""
    gate_up, down = normal(rng, (8, 256, 512), BF16), normal(rng, (8, 512, 128), BF16)
    experts = al.Experts.from_stacked(gate_up, down).map(lambda array: al.to_device(array, device))
    x, ids, weights = (
        al.empty((tokens, 512), BF16, device),
        al.empty((tokens, 2), np.int32, device),
        np.ones((tokens, 2), BF16),
    )
    ones, graph = al.to_device(weights, device), al.Graph(device)
    with graph.capture():
        out = al.moe(x, experts, ids, ones)
    for _ in range(4):
        values, chosen = (normal(rng, x.shape, np.float32) / 16).astype(BF16), rng.integers(0, 8, ids.shape, np.int32)
        x.copy_from(values), ids.copy_from(chosen), graph.replay()
        check(al.to_numpy(out), reference.moe(values, gate_up, down, chosen, weights))

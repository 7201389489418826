"""`paged_attention` against float64 over the dequantised cache, on every target that can run."""

import itertools

import backends
import caches
import gpu_backend
import numpy as np
import pytest
import support
from caches import HEAD_SIZES, QUANTISED, attend
from layouts import Guarded, normal
from products import BF16, F16
from test_linear import dtype, rng  # noqa: F401  (fixtures)

import aiter_lite as al
from aiter_lite.reference import attention as reference

# ruff: noqa: F811

FORMATS = ["dense", *QUANTISED]


def check(backend, rng, cache, dtype, lengths, counts=None, group=4, padding=0, first=0, layout=None, **options):
    table, held = caches.sequences(rng, cache, lengths, dtype)
    starts = np.cumsum([first, *(counts or [1] * len(lengths))])
    shape = (starts[-1] + padding, cache.num_kv_heads * group, cache.head_size)
    query, out = Guarded(normal(rng, shape, dtype), layout).array, Guarded(np.ones(shape, dtype), layout)
    named = {"query_start": starts if counts else None, "return_lse": True, "out": out.array} | options
    got, lse = caches.run(backend, attend, cache, query, table, np.array(lengths, np.int32), **named)
    assert (
        got is out.array
        and out.guards_intact()
        and not np.delete(got, slice(first, starts[-1]), 0).astype(np.float32).any()
    )
    for (first, end), (key, value) in zip(itertools.pairwise(starts), held, strict=True):
        if end > first:
            rounds = bool(cache.group_size) and not backend.name.startswith("cpu")
            wanted = reference.attention(query[first:end], key, value, rounds_values=rounds, **options)
            for expected, own in zip(wanted, (got, lse), strict=True):
                assert expected.fault(own[first:end]) is None, (len(key), expected.fault(own[first:end]))
            assert np.median(wanted[0].slack) <= 0.02 * np.abs(value).mean() if len(key) else not got[first:end].any()


def cache_of(name, dtype, size, blocks=24, slots=16, heads=2):
    return caches.new(dtype.name if name == "dense" else name, blocks, slots, heads, size)


def sizes_of(backend, name):
    """Each variant is a build, so a plain run gives each format one head size, and the targets differ."""
    if support.FULL or not backend.name.startswith(("sim", "cpu")):
        return HEAD_SIZES
    return [HEAD_SIZES[(FORMATS.index(name) + 2 + sum(map(ord, backend.name.replace("gfx950", "")))) % 4]]


@pytest.mark.parametrize("name", FORMATS)
def test_decode_prefill_and_both_in_one_call(backend, dtype, rng, name):
    for size in sizes_of(backend, name):
        check(backend, rng, cache_of(name, dtype, size), dtype, [1, 0, 37, 150])
        check(
            backend,
            rng,
            cache_of(name, dtype, size, slots=48, heads=1),
            dtype,
            [70, 3, 0, 9, 55],
            [1, 3, 1, 0, 11],
            group=3,
            padding=2,
            first=3,
        )
        check(backend, rng, cache_of(name, dtype, size, heads=1), dtype, [61], [45], window=23, softcap=2.5, scale=0.2)


@pytest.mark.parametrize("name", FORMATS)
def test_block_sizes_that_16_does_not_divide(backend, dtype, rng, name):
    size = sizes_of(backend, name)[0]
    for slots in 1, 17, 24:
        cache = cache_of(name, dtype, size, blocks=144 // slots + 4, slots=slots, heads=3)
        check(backend, rng, cache, dtype, [70, 0, 37], [1, 0, 5], group=2, window=50)


@pytest.mark.parametrize(
    ("arch", "name", "size"),
    [("gfx1030", "int8_per_token_head", 128), ("gfx1030", "int4_fp16_block", 96), ("gfx942", "fp8_e4m3fn", 64)],
)
def test_dot_products_and_fnuz_hardware(rng, arch, name, size):
    check(backends.Simulated(arch), rng, cache_of(name, F16, size), F16, [50, 99, 1], [1, 5, 1], window=60)


@pytest.mark.parametrize("group", [1, 7, 20, 70])
def test_any_number_of_heads_in_a_group(backend, dtype, rng, group):
    size = sizes_of(backend, "dense")[0]
    check(backend, rng, cache_of("dense", dtype, size, heads=1), dtype, [40, 17], group=group)


@pytest.mark.parametrize("window", [None, 1, 300])
def test_a_long_sequence_is_split(backend, dtype, rng, window):
    """Blocks before the window may have been given away."""
    name, length = "int8_per_token_head", 600 if backend.small else 9000
    cache = cache_of(name, dtype, sizes_of(backend, name)[0], blocks=length // 32 + 4, slots=32, heads=1)
    check(backend, rng, cache, dtype, [length], window=window)
    check(backend, rng, cache, dtype, [length, 5], [2, 1], window=window)


@pytest.mark.parametrize("counts", [None, [1, 1, 2, 0, 1], [1, 3, 1, 1, 1], [1, 300, 1, 0, 1]])
def test_a_long_sequence_among_short_ones_gets_the_spare_splits(backend, dtype, rng, counts):
    name, longest = "int8_per_token_head", 1100 if backend.small else 20000
    lengths = [3, longest // 2, 40, 0, longest]
    cache = cache_of(name, dtype, sizes_of(backend, name)[0], blocks=longest // 8, heads=1)
    check(backend, rng, cache, dtype, lengths, counts, group=2)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 30.0])
def test_any_scale(backend, dtype, rng, scale):
    """Later tiles take a shorter way than the first, unless a score stands out."""
    check(backend, rng, cache_of("dense", dtype, sizes_of(backend, "dense")[0], heads=1), dtype, [380], scale=scale)


@pytest.mark.parametrize("options", [{}, {"window": 200, "softcap": 3.0}, {"scale": 12.0}, {"scale": -0.1}], ids=str)
def test_prefill_of_many_tiles(backend, dtype, rng, options):
    """The last has enough blocks for each to take several heads."""
    if backend.small or backend.name == "cpu:x86-64":
        pytest.skip("too slow")
    for size in sizes_of(backend, "dense"):
        cache = cache_of("dense", dtype, size, blocks=200, slots=48)
        check(backend, rng, cache, dtype, [700, 1500, 5, 129], [700, 70, 1, 129], group=3, padding=1, **options)
        check(backend, rng, cache, dtype, [3000], [40], group=2, **options)
    cache = cache_of("dense", dtype, sizes_of(backend, "dense")[0], blocks=40, heads=4)
    check(backend, rng, cache, dtype, [300], [300], group=4 if backend.name.startswith("cpu") else 200, **options)


@pytest.mark.parametrize("softcap", [50, 1e8, 3e38, 1e39])
def test_a_soft_cap_far_above_the_scores(backend, dtype, rng, softcap):
    check(backend, rng, cache_of("dense", dtype, sizes_of(backend, "dense")[0], heads=1), dtype, [40], softcap=softcap)


def test_a_context_of_128k_in_a_cache_past_2_to_the_31_bytes(backend, dtype, rng):
    """The CPU's pages between the blocks are never touched."""
    if backend.small or backend.name == "cpu:x86-64":
        pytest.skip("too slow")
    size, count = sizes_of(backend, "dense")[0], 1 << 13
    memory = np.zeros((count, 34 * 4096, 1), dtype)
    key, value = (memory[:, at : at + 16 * size].reshape(count, 16, 1, size) for at in (0, 4096))
    assert memory.nbytes > 1 << 31 and np.may_share_memory(key, memory)
    check(backend, rng, al.PagedKVCache.wrap(key, value, format=dtype.name), dtype, [16 * count], group=2)


@pytest.mark.parametrize("name", ["dense", "fp8_e4m3fn", "int8_fp16_block", "int4_fp16_block"])
@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3), (2, 1, 0, 3), (0, 2, 3, 1)], ids=["NHD", "heads first", "channels before slots"]
)
def test_an_engines_own_memory(backend, dtype, rng, name, order):
    model = cache_of(name, dtype, sizes_of(backend, name)[0], blocks=6)

    def rearranged(array):
        if array is None or array.ndim < 4:
            return array
        copy = array.transpose(order).copy().transpose(np.argsort(order))
        return copy.view(np.uint8) if "fp8" in name else copy

    key, value, k_scale, v_scale = map(rearranged, (model.key, model.value, model.k_scale, model.v_scale))
    cache = al.PagedKVCache.wrap(key, value, format=model.format, k_scale=k_scale, v_scale=v_scale)
    check(backend, rng, cache, dtype, [35, 20], [1, 3], group=2, layout="element-aligned" if order[0] else "transposed")


def test_queries_and_values_beyond_the_range_of_fp16(backend, rng):
    name = "int8_per_token_head"
    if backend.name in ("sim:gfx1201", "cpu:x86-64-v3"):
        pytest.skip("these take float16")
    cache = cache_of(name, BF16, sizes_of(backend, name)[0], heads=1)
    key, value = normal(rng, (2, 70, 1, cache.head_size), np.float32)
    key, value = reference.fill(cache, np.arange(70), key * 1e-3, value * np.geomspace(1e-3, 1e9, 70)[:, None, None])
    query = (normal(rng, (1, 2, cache.head_size), np.float32) * 1e6).astype(BF16)
    got = caches.run(backend, attend, cache, query, np.arange(5)[None], np.array([70]), scale=1e-4)
    assert reference.attention(query, key, value, scale=1e-4)[0].fault(got) is None


def test_wrong_indices_reach_nothing_outside(backend, dtype, rng):
    """The simulator would report the access."""
    cache = al.PagedKVCache(2, 16, 1, sizes_of(backend, "dense")[0], format=dtype.name)
    query, table = normal(rng, (4, 2, cache.head_size), dtype), np.array([[-1, 1 << 40], [2, 0]])
    for starts in [0, 9, -3], [3, 1, 2], [-5, -5, 1 << 33]:
        out = Guarded(np.zeros_like(query))
        caches.run(
            backend, attend, cache, query, table, np.array([1 << 35, -4]), query_start=np.array(starts), out=out.array
        )
        assert out.guards_intact() and not out.array.astype(np.float32).any()


@gpu_backend.on_a_gpu
def test_a_graph_replays_while_the_lengths_change(device, rng):
    cache = al.PagedKVCache(130, 16, 2, 128, format="int8_fp16_block", device=device)
    key, value, query = (
        al.to_device(normal(rng, (n, h, 128), BF16), device) for n, h in [(2048, 2), (2048, 2), (2, 8)]
    )
    slots, table, lengths = (
        al.to_device(a, device) for a in (np.arange(2048), np.arange(128).reshape(2, 64), np.ones(2, int))
    )
    cache.write(key, value, slots)
    out, graph, held = al.paged_attention(query, cache, table, lengths), al.Graph(device), cache.read(slots)
    with graph.capture():
        al.paged_attention(query, cache, table, lengths, out=out)
    for pair in [1024, 3], [1, 777]:
        lengths.copy_from(np.array(pair))
        graph.replay()
        for s, length in enumerate(pair):
            own = (al.to_numpy(side)[1024 * s :][:length] for side in held)
            wanted, _ = reference.attention(al.to_numpy(query)[s : s + 1], *own, rounds_values=True)
            assert wanted.fault(al.to_numpy(out)[s : s + 1]) is None


CACHE, QUERY = al.PagedKVCache(2, 16, 2, 64, format="bfloat16"), np.ones((3, 4, 64), BF16)
GOOD = {"query": QUERY, "cache": CACHE, "block_table": np.zeros((3, 1), np.int32), "seq_lens": np.ones(3, np.int32)}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cache": CACHE.key}, TypeError, "cache must be a PagedKVCache"),
        ({"query": QUERY.astype(F16)}, TypeError, "query must have dtype bfloat16"),
        ({"query": QUERY[:, :3]}, ValueError, r"query must be \[tokens, a multiple of 2 heads, 64\]"),
        ({"query": QUERY[:2]}, ValueError, "block_table must have a row for each of 2 tokens"),
        ({"seq_lens": np.ones(3)}, TypeError, "seq_lens must have dtype int32 or int64"),
        ({"query_start": np.arange(3)}, ValueError, r"query_start must have shape \(4,\)"),
        ({"window": 0}, ValueError, "window must be positive or None"),
        ({"softcap": -1}, ValueError, "softcap must be finite and positive"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"out": QUERY}, ValueError, "out must not overlap query"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"^paged_attention: {message}"):
        al.paged_attention(**GOOD | arguments)

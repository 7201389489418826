"""The cache's writer against raw bytes and against its reader, on every target that can run."""

import random

import caches
import numpy as np
import pytest
from layouts import normal
from products import F16
from test_attention import FORMATS, cache_of, sizes_of
from test_linear import dtype, rng  # noqa: F401  (fixtures)

import aiter_lite as al
from aiter_lite.reference import attention as reference

# ruff: noqa: F811

write, read = al.PagedKVCache.write, al.PagedKVCache.read


@pytest.mark.parametrize("name", FORMATS)
def test_every_byte_of_the_cache(backend, dtype, rng, name):
    """From views of a fused QKV array: ordinary rows, then zeros, tiny, huge, of one sign, and full of ties."""
    for size, integers in zip(sizes_of(backend, name), (np.int32, np.int64) * 2, strict=False):
        cache, wanted = (cache_of(name, dtype, size, blocks=3, heads=3) for _ in range(2))
        fused = normal(rng, (20, 9, size), np.float32)
        fused[1], fused[2], fused[3], fused[4] = 0, fused[2] * 3e-5, fused[3].clip(-3, 3) * 21000, np.abs(fused[4]) + 1
        fused[5], fused[6] = rng.integers(-254, 255, fused[5].shape) / 2, rng.integers(-14, 17, fused[6].shape) / 2
        fused[5, :, ::32], fused[6, :, ::32], fused[6, :, 1::32] = 127, 8, -7
        _, key, value = np.split(fused.astype(dtype), 3, axis=1)
        slots = rng.permutation(48)[:20].astype(integers)
        slots[-3:] = -1, 48, np.iinfo(integers).min
        caches.run(backend, write, cache, key, value, slots)
        held = reference.fill(wanted, slots[:-3], key[:-3], value[:-3])
        np.testing.assert_array_equal(cache.memory, wanted.memory)
        for got, own in zip(caches.run(backend, read, cache, slots), held, strict=True):
            np.testing.assert_array_equal(got, np.pad(own, ((0, 3), (0, 0), (0, 0))))


@pytest.mark.parametrize("name", FORMATS)
def test_nan_stays_nan_and_spares_other_rows(backend, dtype, rng, name):
    cache = cache_of(name, dtype, sizes_of(backend, name)[0], blocks=1)
    key = normal(rng, (2, 2, cache.head_size), dtype)
    key[0, 1, 37] = np.nan
    caches.run(backend, write, cache, key, key, np.arange(2))
    got, _ = caches.run(backend, read, cache, np.arange(2))
    assert np.isnan(got[0, 1, 37]) and np.isfinite(got[0, 0]).all() and np.isfinite(got[1]).all()


def test_the_layouts_are_those_documented():
    """Slot 5 of block 1, head 2 of 3, with 128 channels. Each side holds one number, so its codes are known."""

    def raw(name, **named):
        cache = al.PagedKVCache(2, 16, 3, 128, format=name, **named)
        key = np.zeros((1, 3, 128), F16)
        key[0, 2] = 15 * 127
        cache.write(key, -2 * key, np.array([21]))
        assert not cache.memory[0].any() and cache.memory.shape == (2, cache.bytes_per_block)
        return cache.memory[1]

    record = raw("int8_per_token_head").reshape(3, 16, 264)[2, 5]
    assert record.tobytes() == b"\x7f" * 128 + np.float32(15).tobytes() + b"\x81" * 128 + np.float32(30).tobytes()
    head = raw("int8_fp16_block", group_size=32).reshape(2, 3, 16 * 136)[1, 2]
    assert (
        head[5 * 128 :][:128].tobytes() == b"\x81" * 128 and (head[16 * 128 :].view(F16).reshape(16, 4)[5] == 30).all()
    )
    records = raw("int4_fp16_block").reshape(2, 16, 3, 72)[:, 5, 2]
    assert records[0].tobytes() == b"\xff" * 64 + F16.type(127).tobytes() * 4
    assert records[1].tobytes() == b"\x00" * 64 + (F16.type(254).view(np.uint16) + np.uint16(15)).tobytes() * 4
    assert (raw("float16").view(F16).reshape(2, 3, 16, 128)[1, 2, 5] == -30 * 127).all()


@pytest.mark.parametrize(
    ("name", "group_size", "bits", "decibels"),
    [
        ("int8_per_token_head", None, 8.25, (33.415, 44.022)),
        ("int8_fp16_block", 128, 8.125, (33.415, 44.027)),
        ("int8_fp16_block", 64, 8.25, (36.425, 44.764)),
        ("int8_fp16_block", 32, 8.5, (39.475, 45.594)),
        ("int4_fp16_block", None, 4.5, (20.299, 21.808)),
    ],
)
def test_the_published_signal_to_noise_ratios(name, group_size, bits, decibels):
    """Those of opengfx1030/vllm-rdna, on its data: keys with two outlying channels, and values with two such tokens."""
    draw = random.Random(42).gauss
    key = np.array([[[draw(0.0, 0.5) for _ in range(128)]] for _ in range(64)])
    value = key.copy()
    key[..., [3, 17]] *= 40
    value[[5, 40]] *= 40
    cache, slots = al.PagedKVCache(4, 16, 1, 128, format=name, group_size=group_size), np.arange(64)
    cache.write(key.astype(F16), value.astype(F16), slots)
    for exact, got, wanted in zip((key, value), cache.read(slots), decibels, strict=True):
        assert abs(np.mean(10 * np.log10((exact**2).sum(-1) / ((exact - got) ** 2).sum(-1))) - wanted) < 0.02
    assert cache.bytes_per_block * 8 == bits * 2 * 16 * 128


BYTES = np.zeros((2, 16, 1, 64), np.int8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.PagedKVCache(1, 16, 1, 64, format="fp8_e4m3"), "did you mean 'fp8_e4m3fn'"),
        (lambda: al.PagedKVCache(1, 0, 1, 64, format="float16"), "slots in all; got 1 blocks of 0"),
        (lambda: al.PagedKVCache(1, 16, 1, 80, format="float16"), "head_size must be one of"),
        (lambda: al.PagedKVCache(1, 16, 1, 96, format="int8_fp16_block", group_size=64), "group_size must be 32 for"),
        (lambda: al.PagedKVCache(1, 16, 1, 64, format="fp8_e4m3fn", k_scale=0), "must be positive and finite"),
        (lambda: al.PagedKVCache(1, 16, 1, 64, format="fp8_e4m3fn", v_scale=1e-50), "v_scale must be positive"),
        (lambda: al.PagedKVCache(1, 16, 1, 64, format="fp8_e4m3fn", k_scale=np.ones(1)), "k_scale must have dtype"),
        (lambda: al.PagedKVCache(1, 16, 1, 64, format="fp8_e4m3fn", k_scale=np.ones(2)), "k_scale must have one value"),
        (lambda: al.PagedKVCache(1, 16, 1, 64, format="float16").read(np.zeros(1, int), out=BYTES), "must be a pair"),
        (lambda: al.PagedKVCache.wrap(BYTES, BYTES, format="float16"), "key must have dtype float16"),
        (lambda: al.PagedKVCache.wrap(BYTES, BYTES[:1], format="fp8_e4m3fn"), "key and value must both be"),
        (
            lambda: al.PagedKVCache.wrap(BYTES, BYTES, format="int8_per_token_head"),
            "k_scale must be an array, got None",
        ),
        (
            lambda: al.PagedKVCache.wrap(BYTES, BYTES, format="fp8_e4m3fn").write(
                *np.ones((2, 1, 1, 64), F16), np.zeros(1, int)
            ),
            "must not overlap",
        ),
        (
            lambda: al.PagedKVCache(1, 16, 1, 64, format="float16").write(
                *np.ones((2, 2, 1, 64), F16), np.zeros(1, int)
            ),
            r"key must have shape \(1, 1, 64\)",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()

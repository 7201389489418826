"""The KV cache's formats in numpy, and attention in float64 with a bound on a kernel's error."""

from typing import Any

import ml_dtypes
import numpy as np

from ..arrays.dtypes import numpy_dtype
from ..arrays.view import Host
from ..ops.kv_cache import PagedKVCache
from ..ops.kv_formats import FORMATS
from .linear import Expected

_LEAST_SCALE, _LARGEST_HALF = np.float32(1e-6), 65504


def _away(values: Host) -> Host:
    rounded: Host = np.trunc(values.astype(np.float64) + np.copysign(0.5, values))
    return rounded


def _int4_words(groups: Host) -> Host:
    low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
    ideal = np.maximum((high - low) / np.float32(15), _LEAST_SCALE)
    bits = ideal.astype(np.float16).view(np.uint16) & np.uint16(0xFFF0)
    bits += np.uint16(16) * (bits.view(np.float16) < ideal)
    scale = bits.view(np.float16).astype(np.float32)
    zero = _away(-low / scale).clip(0, 15)
    bits += np.uint16(16) * ((_away(low / scale) + zero < 0) | (_away(high / scale) + zero > 15))
    words: Host = bits | _away(-low / bits.view(np.float16).astype(np.float32)).clip(0, 15).astype(np.uint16)
    return words


def encode(name: str, values: Host, group_size: int | None = None, scale: Any = 1) -> tuple[Host, Host | None]:
    """The codes of finite [..., heads, D], and any scales that each slot has. `scale` is that of fp8."""
    form, x = FORMATS[name], values.astype(np.float32)
    dtype = numpy_dtype(form.code_dtypes[0])
    if form.bits == 16:
        return x.astype(dtype), None
    if form.is_fp8:
        most = float(ml_dtypes.finfo(dtype).max)
        return (x / np.reshape(scale, (-1, 1)).astype(np.float32)).clip(-most, most).astype(dtype), None
    if not form.group_size:
        scales = np.maximum(np.abs(x).max(-1) / np.float32(127), _LEAST_SCALE)
        scaled = x * (1 / scales)[..., None]
        return np.trunc((scaled + np.copysign(np.float32(0.5), scaled)).clip(-128, 127)).astype(dtype), scales
    groups = x.clip(-_LARGEST_HALF, _LARGEST_HALF).reshape(*x.shape[:-1], -1, group_size or form.group_size)
    if form.bits == 8:
        scales = np.maximum(np.abs(groups).max(-1) / np.float32(127), _LEAST_SCALE).astype(np.float16)
        return np.rint(groups / scales[..., None]).clip(-128, 127).astype(dtype).reshape(x.shape), scales
    words = _int4_words(groups)
    steps = (words & np.uint16(0xFFF0)).view(np.float16)[..., None]
    codes = (_away(groups / steps) + (words & 15)[..., None]).clip(0, 15).astype(np.uint8).reshape(x.shape)
    return codes[..., ::2] | codes[..., 1::2] << 4, words


def decode(name: str, codes: Host, scales: Any) -> Host:
    """In fp32."""
    form = FORMATS[name]
    values: Host = codes.view(numpy_dtype(form.code_dtypes[0]))
    if form.bits == 4:
        values = np.stack([values & 15, values >> 4], axis=-1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        words = scales.view(np.uint16).repeat(32, axis=-1)
        values = (values.astype(np.float32) - (words & 15)) * (words & np.uint16(0xFFF0)).view(np.float16)
    elif form.group_size:
        values = values.astype(np.float32) * scales.repeat(codes.shape[-1] // scales.shape[-1], axis=-1)
    elif form.bits == 8:
        values = values.astype(np.float32) * (np.reshape(scales, (-1, 1)) if form.is_fp8 else scales[..., None])
    return values.astype(np.float32)


def fill(cache: PagedKVCache, slots: Host, key: Host, value: Host) -> list[Host]:
    """Writes into a numpy cache, and returns the dequantised values."""
    at, held = np.divmod(slots, cache.block_size), []
    for codes, scales, values in (cache.key, cache.k_scale, key), (cache.value, cache.v_scale, value):
        made, own = encode(cache.format, values, cache.group_size, scales if "fp8" in cache.format else 1)
        codes[at] = made.view(codes.dtype)
        if own is not None:
            scales[at] = own
        held.append(decode(cache.format, made, scales if own is None else own))
    return held


def attention(
    query: Host,
    key: Host,
    value: Host,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    rounds_values: bool = False,
) -> tuple[Expected, Expected]:
    """One sequence's result and lse. `query` has its last tokens, and `key` and `value` are dequantised.

    A GPU rounds probabilities to 16 bits. With `rounds_values` it also rounds each key and value to fp16."""
    (count, heads, size), length = query.shape, len(key)
    factor = size**-0.5 if scale is None else scale
    q = query.astype(np.float64).reshape(count, key.shape[1], -1, size).transpose(1, 2, 0, 3) * factor
    k, v = (each.astype(np.float64).transpose(1, 0, 2)[:, None] for each in (key, value))
    scores = q @ k.swapaxes(-1, -2)
    # Roundings of the keys are independent, so their sum is bounded by six of its standard deviations.
    drift = 2.0**-20 * (np.abs(q) @ np.abs(k).swapaxes(-1, -2))
    if rounds_values:
        drift += 2.0**-10 * 1.7 * np.sqrt(q**2 @ (k**2).swapaxes(-1, -2))
    if softcap:
        drift = drift + 2.0**-21 * np.minimum(softcap, 32 * np.abs(scores))
        scores = softcap * np.tanh(scores / softcap)
    behind = (np.arange(count) + length - count)[:, None] - np.arange(length)
    scores[..., (behind < 0) | (behind >= (window or length))] = -np.inf
    with np.errstate(all="ignore"):
        most = scores.max(-1, keepdims=True, initial=-1e300)
        weights = np.exp(scores - most)
        total = weights.sum(-1, keepdims=True)
        weights, lse = weights / np.maximum(total, 1), most + np.log(total)
    mean_drift = (weights * drift).sum(-1, keepdims=True)
    rounding = float(ml_dtypes.finfo(query.dtype).eps) / 2 + 2.0**-11 * rounds_values + 2.0**-19
    slack = (weights * (rounding + drift + mean_drift)) @ np.abs(v)

    def by_token(array: Host) -> Host:
        return array.transpose(2, 0, 1, 3).reshape(count, heads, -1)

    return Expected(by_token(weights @ v), by_token(slack)), Expected(
        by_token(lse)[..., 0], by_token(mean_drift)[..., 0] + 2e-5
    )

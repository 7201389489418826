"""Making the packed form of 4-bit weights, bit for bit as the repack module does."""

import numpy as np

from ..arrays.view import Host
from ..ops.int4 import BLOCK, group_of, pack_groups, swap_words


def pack_codes(codes: Host) -> Host:
    rows, k = codes.shape
    padded = np.pad(codes, ((0, 0), (0, -k % BLOCK)))
    eights = padded.reshape(rows, padded.shape[1] // 8, 8)
    pairs = np.stack([eights[..., low] | eights[..., low + 2] << 4 for low in (0, 4, 1, 5)], axis=-1)
    return swap_words(pairs.view(np.int32)[..., 0])


def group_words(scales: Host, zeros: Host | int) -> Host:
    """fp16 and bf16 scales are kept exactly. An fp32 one is rounded to 19 bits."""
    bits = scales.astype(np.float32).view(np.uint32)
    rounded = np.where(np.isfinite(scales.astype(np.float32)), bits + np.uint32(16), bits)
    words: Host = rounded & np.uint32(0xFFFFFFE0) | np.asarray(zeros, np.uint32)
    return words.view(np.int32)


def quantize(weight: Host, group_size: int, symmetric: bool) -> tuple[Host, Host]:
    """Rounds to nearest. A group's range always includes zero."""
    values, group = weight.astype(np.float32), group_of(weight.shape[1], group_size)
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    low = np.minimum(np.minimum.reduceat(values, starts, axis=1), 0)
    high = np.maximum(np.maximum.reduceat(values, starts, axis=1), 0)
    step = np.maximum(high, -low) / 7 if symmetric else high / 15 - low / 15
    scales = group_words(np.maximum(step, np.float32(2.0**-126)), 0).view(np.float32)
    zeros = np.full_like(scales, 8) if symmetric else np.rint(-low / scales).clip(0, 15)
    codes = (np.rint(values / scales[:, group]) + zeros[:, group]).clip(0, 15)
    return pack_codes(codes.astype(np.uint8)), pack_groups(group_words(scales, zeros))

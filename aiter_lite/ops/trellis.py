"""The EXL3 format in numpy: from coded tiles to a matrix. docs/exl3.md describes it."""

import functools
from typing import Any

import numpy as np

from ..arrays.view import Host

SPAN, TILE = 128, 16  # of a Hadamard transform, and of a tile's side
CODEBOOKS = ("3inst", "mcg", "mul1")  # in the order of the C ABI
MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def half_bits_of(codebook: str) -> list[int]:
    """Twice each bitrate that it allows."""
    return sorted([*range(2, 17, 2), *[3, 5, 7] * (codebook == "mul1")])


def padded(length: Any) -> Any:
    return (length + SPAN - 1) // SPAN * SPAN


@functools.cache
def codebook_values(codebook: str) -> Host:
    """The fp16 value of each state. fp32 holds every step before the last exactly."""
    hashed = np.arange(1 << 16, dtype=np.uint32) * np.uint32(MULTIPLIERS[codebook])
    if codebook == "mul1":
        sums = hashed.view(np.uint8).reshape(-1, 4).sum(axis=1, dtype=np.float32)
        return np.asarray((1024 + sums) * np.float32(887 / 131072) - np.float32(10.3828125), np.float16)
    halves = ((hashed + np.uint32(64248484 * (codebook == "3inst"))) & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16)
    return np.asarray(halves.reshape(-1, 2).sum(axis=1, dtype=np.float32), np.float16)


def states(tiles: Host, steps: Host) -> Host:
    """Of some steps of each tile. `tiles` is int16, with a tile in its last axis."""
    words = np.ascontiguousarray(tiles).view(np.uint32)
    ends = (steps + 1) * (tiles.shape[-1] // 8) // 2
    last, after = (ends - 1) // 32, (-ends % 32).astype(np.uint32)
    before = words[..., last - 1] << np.uint32(1)  # word -1 is the ring's last
    found: Host = (before << (31 - after) | words[..., last] >> after).astype(np.uint16)
    return found


def decode(trellis: Host, codebook: str) -> Host:
    """The fp16 matrix [K, N] that a trellis codes, before any transform or scale."""
    row, column = np.indices((TILE, TILE))
    steps = row % 2 + row // 8 * 2 + column // 8 * 4 + row // 2 % 4 * 8 + column % 8 * 32
    values = np.empty((len(trellis), TILE, trellis.shape[1], TILE), np.float16)
    for tiles, to in zip(trellis, values, strict=True):
        to[...] = codebook_values(codebook)[states(tiles, steps)].swapaxes(0, 1)
    return values.reshape(len(trellis) * TILE, -1)


@functools.cache
def _signs() -> Host:
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 7)


def hadamard(values: Host) -> Host:
    """Of each 128 of the last axis. It is its own inverse."""
    spans: Host = values.reshape(-1, SPAN) @ (_signs() / SPAN**0.5).astype(values.dtype)
    return spans.reshape(values.shape)


def dequantize(trellis: Host, suh: Host, svh: Host, codebook: str) -> Host:
    """As [N, K], padding included."""
    matrix: Host = hadamard((hadamard(decode(trellis, codebook).astype(np.float32)) * svh).T) * suh
    return matrix

"""Weights of each format with their exact values, made without the code under test, and a way to run them anywhere."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from layouts import normal

import aiter_lite as al

BF16, F16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
FN, FNUZ = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e4m3fnuz)
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


class Made(NamedTuple):
    weight: Any
    exact: np.ndarray


def words(codes, nibbles=range(8)):
    """Packs the last axis."""
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).astype(np.uint32)
    return sum(codes[:, value::8] << np.uint32(4 * nibble) for value, nibble in enumerate(nibbles)).view(np.int32)


class Int4(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    g_idx: np.ndarray

    @staticmethod
    def random(rng, outputs, k, group, dtype=F16, shuffled=False):
        g_idx = (np.arange(k) // (k if group == -1 else group)).astype(np.int32)
        shape = outputs, g_idx[-1] + 1
        scales = (rng.uniform(0.05, 0.3, shape) * rng.choice([-1, 1], shape)).astype(dtype)
        codes = rng.integers(0, 16, (outputs, k), np.uint8)
        return Int4(codes, scales, rng.integers(0, 16, shape), rng.permutation(g_idx) if shuffled else g_idx)

    @property
    def exact(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales.astype(np.float64)[:, self.g_idx]

    def weight(self):
        return al.Int4Weight.from_compressed_tensors(
            words(self.codes), self.scales, words(self.zeros.T).T, self.g_idx, weight_shape=self.codes.shape
        )


def spread(scale, shape, block):
    return np.kron(scale, np.ones(block))[: shape[0], : shape[1]]


def make(rng, kind, outputs, k, dtype=BF16):
    """A kind is dense; fp8 or fnuz, then -tensor, -channel or -block; int4-GROUP, and -order for activation order."""
    family, *details = kind.split("-")
    if family == "dense":
        return Made(weight := normal(rng, (outputs, k), dtype), weight)
    if family == "int4":
        made = Int4.random(
            rng, outputs, k, -1 if details[0] == "channel" else int(details[0]), shuffled="order" in details
        )
        return Made(made.weight(), made.exact)
    data = (normal(rng, (outputs, k), np.float32) * 16).astype(FN if family == "fp8" else FNUZ)
    block = {"tensor": (outputs, k), "channel": (1, k), "block": (128, 128)}[details[0]]
    scale = rng.uniform(0.02, 0.1, (-(-outputs // block[0]), -(-k // block[1]))).astype(np.float32)
    given = {"tensor": scale.reshape(-1)[:1].reshape(()), "channel": scale[:, 0], "block": scale}[details[0]]
    return Made(al.Fp8Weight(data, given), data.astype(np.float64) * spread(scale, data.shape, block))


def run(backend, op, x, weight, *rest, **named):
    """A backend moves the arrays that it is given, so those inside a weight are given one by one."""
    if isinstance(weight, np.ndarray):
        return backend(op, x, weight, *rest, **named)
    inner = []
    weight.map(lambda array: inner.append(array) or array)

    def call(x, *arrays, **named):
        moved = iter(arrays)
        return op(x, weight.map(lambda _: next(moved)), *moved, **named)

    return backend(call, x, *inner, *rest, **named)


def check(got, expected):
    """The bound is far below the values, so that zeros cannot pass."""
    assert expected.fault(got) is None, expected.fault(got)
    finite = np.isfinite(expected.exact)
    assert not finite.any() or np.median(expected.slack[finite]) <= 0.02 * np.abs(expected.exact[finite]).max()

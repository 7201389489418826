"""Random trellis-coded layers, and the check of a result."""

import numpy as np

import aiter_lite as al
from aiter_lite.ops import trellis
from aiter_lite.reference import exl3 as reference

FORMATS = [(half_bits / 2, codebook) for codebook in trellis.CODEBOOKS for half_bits in trellis.half_bits_of(codebook)]


def scales(rng, length, size):
    return (rng.uniform(0.7, 1.3, length) * rng.choice([-size, size], length)).astype(np.float16)


def layer(rng, outputs, k, bits=4, codebook="mcg", bias=False):
    """Its outputs are about as large as its inputs. Every pattern of bits is a valid tile."""
    n, depth = trellis.padded(outputs), trellis.padded(k)
    tiles = rng.integers(-(1 << 15), 1 << 15, (depth // 16, n // 16, int(16 * bits)), np.int16)
    own = scales(rng, depth, 1), scales(rng, n, k**-0.5)
    return al.Exl3Weight(tiles, *own, codebook, bias=scales(rng, n, 0.5) if bias else None, shape=(outputs, k))


def check(got, exact):
    assert reference.fault(got, exact) is None, reference.fault(got, exact)

"""Trellis-coded layers and experts.

A mode is the bits and the codebook, as in `4-mcg`, and takes a shape TOKENSxOUTPUTSxK. With `moe-` before that, it
takes TOKENSxHIDDENxINNERxEXPERTSxTOPK. With `-portable` after it, the matrix instructions are not used.
"""

import functools
from typing import Any

import numpy as np

from ..arrays.dtypes import HALVES, numpy_dtype
from ..arrays.view import Shape
from ..gpu import to_numpy
from ..ops import exl3
from ..ops.exl3_weight import Exl3Stack, Exl3Weight
from ..ops.experts import Experts
from ..ops.linear import linear
from ..ops.moe import moe
from ..ops.trellis import CODEBOOKS, SPAN, TILE, half_bits_of, padded
from ..reference import exl3 as reference
from .products import random_choices, random_words
from .workload import Arrays, Family, Operand, Workload

_CODE, _HALF, _BYTE, _WORD = map(np.dtype, ("int16", "float16", "uint8", "int32"))


def _scales(size: float) -> Any:
    rng = np.random.default_rng(4)
    return (rng.uniform(0.5, 1.5, 4099) * rng.choice([-size, size], 4099)).astype(_HALF)


def _layers(name: str, stack: Shape, outputs: int, k: int, words: int) -> dict[str, Operand]:
    """Their outputs are about as large as their inputs."""
    tiles = (*stack, padded(k) // TILE, padded(outputs) // TILE, words)
    return {
        name: Operand("in", tiles, _CODE, lambda: random_words().view(_CODE)),
        f"{name}_suh": Operand("in", (*stack, padded(k)), _HALF, functools.partial(_scales, 1)),
        f"{name}_svh": Operand("in", (*stack, padded(outputs)), _HALF, functools.partial(_scales, 0.7 / k**0.5)),
    }


def _parts(a: Arrays, name: str) -> list[Any]:
    return [a[name + part] for part in ("", "_suh", "_svh")]


def _linear(shape: Shape, words: int, codebook: str, path: str | None, element: Any) -> tuple[Any, ...]:
    tokens, outputs, k = shape
    operands = {
        **_layers("trellis", (), outputs, k, words),
        "x": Operand("shared", (tokens, k), element),
        "out": Operand("out", (tokens, outputs), element),
        "workspace": Operand("shared", (exl3.linear_workspace_bytes(tokens, outputs, k),), _BYTE),
    }

    def call(a: Arrays) -> None:
        trellis, suh, svh = _parts(a, "trellis")
        weight = Exl3Weight(trellis, suh, svh, codebook, shape=(outputs, k))
        linear(a["x"], weight, path=path, out=a["out"], workspace=a["workspace"])

    def fault(a: Arrays, _strict: bool) -> str | None:
        """Of the last tokens and outputs."""
        (trellis, suh, svh), first = _parts(a, "trellis"), max(padded(outputs) - 2 * SPAN, 0)
        weight = Exl3Weight(trellis[:, first // TILE :], suh, svh[first:], codebook, shape=(outputs - first, k))
        return reference.fault(
            to_numpy(a["out"][-40:, first:]), reference.layer(to_numpy(a["x"][-40:]), weight.map(to_numpy))
        )

    return operands, call, fault, 2 * tokens * outputs * k * (tokens > 64), operands["trellis"].nbytes


def _moe(shape: Shape, words: int, codebook: str, path: str | None, element: Any) -> tuple[Any, ...]:
    tokens, hidden, inner, count, top_k = shape
    ids, halves = random_choices(tokens, count, top_k), {"gate_up": (2, inner, hidden), "down": (1, hidden, inner)}
    operands = {
        "x": Operand("shared", (tokens, hidden), element),
        "ids": Operand("shared", ids.shape, ids.dtype, ids.ravel),
        "weights": Operand("shared", ids.shape, np.dtype(np.float32)),
        "out": Operand("out", (tokens, hidden), element),
        "workspace": Operand("shared", (exl3.moe_workspace_bytes(ids.size, hidden, inner, count),), _BYTE),
    }
    for name, (sides, outputs, k) in halves.items():
        operands |= _layers(name, (count, sides), outputs, k, words)
        row = padded(outputs) // TILE * words
        formats = np.array(
            [[i * row * padded(k) // TILE, row, words // 8, CODEBOOKS.index(codebook)] for i in range(count * sides)]
        )
        operands[f"{name}_formats"] = Operand("shared", (count, sides, 8), _WORD, formats.view(_WORD).ravel)

    def call(a: Arrays) -> None:
        stacks = []
        for name, (sides, outputs, k) in halves.items():
            trellis, *scales = _parts(a, name)
            arrays = [trellis.reshape(-1), a[f"{name}_formats"], *scales, None]
            stacks.append(Exl3Stack(arrays, (count, sides * outputs, k)))
        named = {"out": a["out"], "workspace": a["workspace"]}
        moe(a["x"], Experts.from_stacked(*stacks), a["ids"], a["weights"], path=path, **named)

    def fault(a: Arrays, _strict: bool) -> str | None:
        """Of the last token."""

        def layer(name: str, expert: int, side: int) -> Exl3Weight:
            trellis, suh, svh = (to_numpy(array[expert, side]) for array in _parts(a, name))
            return Exl3Weight(trellis, suh, svh, codebook, shape=halves[name][1:])

        chosen = [[layer("gate_up", e, 0), layer("gate_up", e, 1), layer("down", e, 0)] for e in ids[-1].tolist()]
        x, weights, got = (to_numpy(a[name][-1:]) for name in ("x", "weights", "out"))
        return reference.fault(got, reference.moe(x, chosen, np.arange(top_k)[None], weights))

    read = sum(operands[name].nbytes for name in halves) // count * len(np.unique(ids))
    return operands, call, fault, 0, read


def workload(mode: str, shape: Shape, dtype: str) -> Workload:
    routed = mode.startswith("moe-")
    if len(shape) != (5 if routed else 3) or (routed and shape[4] > shape[3]):
        wanted = "TOKENSxHIDDENxINNERxEXPERTSxTOPK, with TOPK at most EXPERTS" if routed else "TOKENSxOUTPUTSxK"
        raise ValueError(f"{mode} takes a shape {wanted}")
    bits, codebook, *path = mode.removeprefix("moe-").split("-")
    made = (_moe if routed else _linear)(
        shape, int(16 * float(bits)), codebook, path[0] if path else None, numpy_dtype(dtype)
    )
    return Workload(mode, shape, dtype, *made)


_FORMATS = [f"{half_bits / 2:g}-{codebook}" for codebook in CODEBOOKS for half_bits in half_bits_of(codebook)]
_SOME = ["4-mcg", "4-mul1", "3-3inst", "2.5-mul1"]

FAMILY = Family(
    workload,
    modes=[*_FORMATS, *(form.format(name) for name in _SOME for form in ("{}-portable", "moe-{}", "moe-{}-portable"))],
    usual_modes=["4-mul1", "moe-4-mul1"],
    usual_shapes=[(1, 4096, 14336), (16, 14336, 4096), (256, 2048, 768, 128, 8)],
    sweep_shapes=[(1 << power, *layer) for layer in [(4096, 14336), (28672, 4096)] for power in range(10)],
    awkward_shapes=[(3, 200, 1100), (70, 384, 250), (200, 130, 250), (5, 200, 130, 6, 2), (60, 128, 256, 3, 2)],
    dtypes=HALVES,
)

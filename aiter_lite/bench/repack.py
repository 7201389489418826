"""Workloads of the repack module, in groups of 128. A shape is outputs x K."""

import numpy as np

from ..arrays.dtypes import numpy_dtype
from ..arrays.view import Shape
from ..gpu import to_numpy
from ..ops import int4
from ..ops.int4 import packed_shapes
from ..ops.repack import Matrix, Nibbles, quantize_into, repack_into
from ..reference import int4 as reference
from .products import random_words
from .workload import Arrays, Family, Operand, Workload

GROUP, WORD = 128, np.dtype(np.int32)
MODES = ("quantize", "gptq", "awq")


def _turned(a: Arrays, name: str) -> Matrix:
    return Matrix(a[name], a[name].shape, (a[name].shape[1], 1)).T


def workload(mode: str, shape: Shape, dtype: str) -> Workload:
    if len(shape) != 2 or min(shape) < 1 or (mode != "quantize" and (shape[0] % 8 or shape[1] % 8)):
        raise ValueError(f"a shape must be outputs x K, in multiples of 8 for a checkpoint, got {shape}")
    (rows, k), awq, floats = shape, mode == "awq", numpy_dtype(dtype)
    codes, groups = packed_shapes(rows, k, GROUP)
    operands = {"codes": Operand("out", codes, WORD), "groups": Operand("out", groups, WORD)}
    if mode == "quantize":
        operands |= {"weight": Operand("in", shape, floats), "fault": Operand("out", (1,), WORD)}
    else:
        operands |= {
            "words": Operand("in", (k, rows // 8) if awq else (k // 8, rows), WORD, random_words),
            "zeros": Operand("in", (groups[1], rows // 8), WORD, random_words),
            "scales": Operand("in", (groups[1], rows), floats),
        }

    def call(a: Arrays) -> None:
        if mode == "quantize":
            return quantize_into(a["codes"], a["groups"], GROUP, a["weight"], False, a["fault"])
        source, zeros = Nibbles(_turned(a, "words"), awq, awq), Nibbles(_turned(a, "zeros"), True, awq)
        return repack_into(a["codes"], a["groups"], GROUP, source, k, _turned(a, "scales"), zeros, 0, None)

    def fault(a: Arrays, strict: bool) -> str | None:
        host, order = {name: to_numpy(array) for name, array in a.items()}, int4.INTERLEAVED if awq else int4.IN_ORDER
        if mode == "quantize":
            wanted = reference.quantize(host["weight"], GROUP, False)
        else:
            values = int4.unpack_words(host["words"], order).T if awq else int4.unpack_words(host["words"].T)
            words = reference.group_words(host["scales"], int4.unpack_words(host["zeros"], order))
            wanted = reference.pack_codes(values), int4.pack_groups(words.T)
        wrong = [name for name, own in zip(("codes", "groups"), wanted, strict=True) if (host[name] != own).any()]
        return f"{wrong[0]} differ from the reference" if wrong else None

    return Workload(mode, shape, dtype, operands, call, fault)


FAMILY = Family(
    workload,
    MODES,
    usual_modes=MODES,
    usual_shapes=[(4096, 14336)],
    sweep_shapes=[(rows, 4096) for rows in (256, 1024, 4096, 16384)],
    awkward_shapes=[(5, 301), (72, 200), (136, 1024)],
    dtypes=("bfloat16", "float16", "float32"),
)

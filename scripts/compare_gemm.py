"""Times `linear` and `moe` at many tokens beside torch (cuBLAS, or oneDNN on the CPU) and numpy.

python scripts/compare_gemm.py cuda:0 table layers layers-fp8 ragged handover portable grid quantised other moe
python scripts/compare_gemm.py cpu cpu
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from compare_skinny_gemm import DEEPSEEK_V3, LLAMA_3_8B, MIXTURES, MOE_MODES, QWEN3_32B, dense_peer, measured
from peers import main, torch_contender

from aiter_lite.arrays.device import Device
from aiter_lite.arrays.view import Shape
from aiter_lite.bench import harness, products
from aiter_lite.bench.harness import Contender, Result

TABLE: list[Shape] = [(8192, 8192, 8192), (2112, 16384, 7168), (128, 4096, 7168)]
LAYERS = LLAMA_3_8B + QWEN3_32B + DEEPSEEK_V3
TOKENS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
CPU_SHAPES: list[Shape] = [(32, 4096, 4096), (128, 4096, 4096), (1024, 1024, 1024), (512, 4096, 4096), (300, 1536, 576)]


def fp8_peer(device: Device) -> Contender:
    """With one scale for each operand, or with block scales and those of x by column, as cuBLAS wants them."""

    def run(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, **given: torch.Tensor) -> None:
        torch._scaled_mm(x, weight.T, given["x_scale"].T, given["weight_scale"].T, out_dtype=out.dtype, out=out)

    return torch_contender("torch", device, run)


def transposed_peer(device: Device, suffix: str) -> Contender:
    def run(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, **_: torch.Tensor) -> None:
        torch.mm(x if suffix == "wt" else x.T, weight.T if suffix == "xt" else weight, out=out)

    return torch_contender("torch", device, run)


def with_overrides(device: Device, shape: Shape, *names: str) -> Result:
    """Each override of the cost model is a contender of its own."""
    others = [harness.ours(products.workload(f"dense-{name}", shape, "bfloat16"))._replace(name=name) for name in names]
    return harness.measure(products.workload("dense", shape, "bfloat16"), device, [dense_peer(device), *others])


NUMPY = Contender("numpy", lambda a: functools.partial(np.matmul, a["x"], a["weight"].T, out=a["out"]))
SOME: list[Shape] = [(tokens, 6144, 4096) for tokens in (32, 256, 4096)]

SUITES: dict[str, Callable[[Device], list[Result]]] = {
    "table": lambda device: (
        measured(device, ["dense"], TABLE, dense_peer(device)) + measured(device, ["w8a8t"], TABLE, fp8_peer(device))
    ),
    "layers": lambda device: measured(
        device, ["dense"], [(t, *layer) for t in TOKENS for layer in LAYERS], dense_peer(device)
    ),
    "layers-fp8": lambda device: measured(
        device, ["w8a8t"], [(t, *layer) for t in TOKENS for layer in LAYERS], fp8_peer(device)
    ),
    "ragged": lambda device: measured(
        device, ["dense"], [(t, *layer) for t in (48, 200, 333, 777, 3000) for layer in LLAMA_3_8B], dense_peer(device)
    ),
    "handover": lambda device: measured(
        device, ["dense", "fp8", "w8a8", "int4"], [(t, *layer) for layer in LLAMA_3_8B[1:] for t in (16, 17, 32)]
    ),
    "portable": lambda device: [with_overrides(device, shape, "portable") for shape in TABLE],
    "grid": lambda device: [
        with_overrides(device, shape, "whole", "streamk") for shape in [TABLE[0], (1152, 4096, 8192), TABLE[2]]
    ],
    "quantised": lambda device: (
        measured(device, ["w8a8-st"], [TABLE[1], *SOME], fp8_peer(device))
        + measured(device, ["w8a8", "fp8", "int4", "int4g32"], SOME)
    ),
    "other": lambda device: [
        *measured(device, ["float32"], [(1, 6144, 4096), (16, 6144, 4096), *SOME], dense_peer(device)),
        *(r for s in ("wt", "xt", "tt") for r in measured(device, [f"dense-{s}"], SOME, transposed_peer(device, s))),
        *measured(device, ["dense"], [(1000, 4096, 4099)], dense_peer(device)),
    ],
    "moe": lambda device: measured(
        device, MOE_MODES, [(t, *layer) for layer in MIXTURES.values() for t in (64, 512, 4096)]
    ),
    "cpu": lambda device: [
        *measured(device, ["float32"], [(1, 4096, 4096), (16, 4096, 4096), *CPU_SHAPES], NUMPY),
        *measured(device, ["dense"], CPU_SHAPES, dense_peer(device)),
        *measured(device, ["fp8", "int4"], CPU_SHAPES[:2]),
    ],
}

if __name__ == "__main__":
    main(__doc__, "gemm", SUITES, ["torch", "numpy"])

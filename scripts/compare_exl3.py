"""Times trellis-coded layers and experts beside torch on bf16 weights, and on the CPU beside decoding with numpy.

python scripts/compare_exl3.py cuda:0 linear formats rows moe --save docs/results
python scripts/compare_exl3.py cpu cpu
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from compare_skinny_gemm import dense_peer
from peers import Returned, as_torch, main, recorder

from aiter_lite.arrays.device import Device
from aiter_lite.arrays.view import Shape
from aiter_lite.bench import exl3, harness, products
from aiter_lite.bench.harness import Contender, Result, Step, Timing
from aiter_lite.bench.workload import Arrays
from aiter_lite.ops import trellis

LAYERS = [(4096, 14336), (14336, 4096), (28672, 4096), (8192, 28672)]
UNTUNED = [(5120, 25600), (18432, 7168)]
# Qwen3-30B-A3B; Mixtral, whole and an eighth; some experts of DeepSeek-V3, likewise; and untuned, some of GLM-4.5-Air
EXPERTS = [
    (2048, 768, 128, 8),
    (4096, 14336, 8, 2),
    (4096, 1792, 8, 2),
    (7168, 2048, 24, 8),
    (7168, 256, 64, 8),
    (4096, 1408, 48, 8),
]
FOUR_BITS = ["4-mcg", "4-mul1"]


class _Summed(Returned):
    """The weighted sum is taken only when the result is checked, so it is not timed."""

    def __init__(self, rows: Any, order: Any, weights: Any) -> None:
        self.tensors, self._order, self._weights = {"out": rows}, order, weights

    def __getitem__(self, name: str) -> Any:
        rows = self.tensors[name][self._order.argsort()].view(*self._weights.shape, -1)
        return Returned({name: (rows * self._weights[..., None]).sum(1).to(rows.dtype)})[name]


def grouped_peer(device: Device) -> Contender:
    """Two grouped GEMMs and the activation. Its rows are sorted and gathered beforehand."""

    def prepare(a: Arrays) -> Step:
        x, ids, weights, gate_up, down = (as_torch(a[name]) for name in ("x", "ids", "weights", "gate_up", "down"))
        order, ends = ids.flatten().argsort(), ids.flatten().bincount(minlength=len(down)).cumsum(0).int()
        rows = x[order // ids.shape[1]]

        def run() -> Returned:
            gate, up = torch._grouped_mm(rows, gate_up.mT, ends).chunk(2, dim=1)
            return _Summed(torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends), order, weights)

        return run

    return Contender("torch", prepare, recorder(device))


def beside_bf16(device: Device, modes: Sequence[str], shapes: Sequence[Shape]) -> list[Result]:
    """Experts are also timed on the portable path."""
    results = []
    for shape in shapes:
        routed = len(shape) == 5
        dense = products.workload("moe-dense" if routed else "dense", shape, "bfloat16")
        theirs = harness.measure(dense, device, [grouped_peer(device) if routed else dense_peer(device)]).timings
        for mode in modes:
            control = (
                [harness.ours(exl3.workload(f"{mode}-portable", shape, "bfloat16"))._replace(name="portable")]
                if routed
                else []
            )
            own = harness.measure(exl3.workload(mode, shape, "bfloat16"), device, control)
            results.append(own._replace(timings=own.timings | {"torch": theirs["torch"]}))
    return results


def beside_numpy(device: Device, mode: str, shape: Shape) -> Result:
    """numpy looks each state up in the codebook, and transforms x and the result rather than the weight."""
    workload = exl3.workload(mode, shape, "float16")
    (a,), seconds = harness.buffer_sets(workload.operands, 1, device), []
    for _ in range(3):
        begun = time.perf_counter()
        x = trellis.hadamard(a["x"].astype(np.float32) * a["trellis_suh"])
        matrix = trellis.decode(a["trellis"], mode.split("-")[1]).astype(np.float32)
        a["out"][...] = trellis.hadamard(x @ matrix) * a["trellis_svh"]
        seconds.append(time.perf_counter() - begun)
    assert workload.fault(a, False) is None
    own = harness.measure(workload, device)
    return own._replace(timings=own.timings | {"numpy": Timing(min(seconds), np.ptp(seconds) / min(seconds))})


def mixtures(rows: Sequence[int]) -> list[Shape]:
    """With so many rows for each expert, on average."""
    return [(each * layer[2] // layer[3], *layer) for layer in EXPERTS for each in rows]


SUITES: dict[str, Callable[[Device], list[Result]]] = {
    "linear": lambda device: beside_bf16(
        device, FOUR_BITS, [(t, *layer) for layer in LAYERS + UNTUNED for t in (1, 8, 16)]
    ),
    "formats": lambda device: beside_bf16(
        device,
        ["4-3inst", *(f"{bits}-mul1" for bits in (2, 2.5, 3, 5, 6, 8)), "3-mcg", "4-mul1-portable"],
        [(1, *LAYERS[2])],
    ),
    "rows": lambda device: beside_bf16(device, ["4-mul1"], [(t, *LAYERS[1]) for t in (17, 32, 64, 256, 2048)]),
    "moe": lambda device: beside_bf16(device, ["moe-4-mcg"], mixtures([16, 32])),
    "cpu": lambda device: [
        beside_numpy(device, mode, (tokens, 4096, 4096)) for mode in (*FOUR_BITS, "3-3inst") for tokens in (1, 16, 128)
    ],
}

if __name__ == "__main__":
    main(__doc__, "exl3", SUITES, ["torch", "numpy"])

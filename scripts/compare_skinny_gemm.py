"""Times `linear` and `moe` beside torch (cuBLAS, and its int4 kernel) and a read of as many bytes.

python scripts/compare_skinny_gemm.py cuda:0 dense int4 fp8 moe-qwen silu --save docs/results
python scripts/compare_skinny_gemm.py cpu cpu
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from peers import as_torch, main, torch_contender

from aiter_lite.arrays.device import Device
from aiter_lite.arrays.view import Shape
from aiter_lite.bench import harness
from aiter_lite.bench.harness import Contender, Result, Step
from aiter_lite.bench.skinny_gemm import FAMILY
from aiter_lite.bench.workload import Arrays
from aiter_lite.ops.int4 import INTERLEAVED

TABLE = [shape for shape in FAMILY.usual_shapes if len(shape) == 3]
# As (outputs, K). The tuner draws its own shapes.
LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
QWEN3_32B = [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)]
DEEPSEEK_V3 = [(2112, 7168), (24576, 1536), (7168, 16384), (36864, 7168), (7168, 2048)]
LAYERS = list(
    dict.fromkeys([*TABLE, *((t, *layer) for t in (1, 4, 16) for layer in LLAMA_3_8B + QWEN3_32B + DEEPSEEK_V3)])
)
LARGE = [shape for shape in LAYERS if shape[1] * shape[2] > 100e6]
# As (hidden, inner, experts, top_k): Qwen3-30B-A3B, and an eighth of the inner size of DeepSeek-V3 and Mixtral-8x7B.
MIXTURES = {"qwen": (2048, 768, 128, 8), "deepseek": (7168, 256, 256, 8), "mixtral": (4096, 1792, 8, 2)}
MOE_MODES = ["moe-dense", "moe-fp8", "moe-int4"]


def dense_peer(device: Device) -> Contender:
    def run(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, workspace: object = None) -> None:
        if x.shape[1] != weight.shape[1]:
            gate, up = x.chunk(2, dim=-1)
            x = torch.nn.functional.silu(gate) * up
        torch.mm(x, weight.T, out=out)

    return torch_contender("torch", device, run)


def int4_peer(device: Device) -> Contender:
    """torch's weight is (code - 8) * scale + offset, in a layout of its own."""

    def run(x: torch.Tensor, weight: torch.Tensor, groups: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"out": torch._weight_int4pack_mm(x, weight, 128, groups)}

    inner = torch_contender("torch", device, run)

    def prepare(arrays: Arrays) -> Step:
        words, groups = as_torch(arrays["weight"]), as_torch(arrays["weight_scale"])
        groups = groups.transpose(1, 2).reshape(len(words), -1)
        words = words.view(len(words), -1, 4, 4).transpose(2, 3)
        codes = [(words >> 4 * nibble & 15).to(torch.uint8) for nibble in INTERLEAVED]
        pairs = torch.stack([codes[i] << 4 | codes[i + 1] for i in range(0, 8, 2)], dim=-1).reshape(len(words), -1)
        scales = (groups & ~31).view(torch.float32)
        both = torch.stack([scales.T, (scales * (8 - (groups & 31))).T], dim=-1).bfloat16().contiguous()
        return inner.prepare({"x": arrays["x"], "weight": torch._convert_weight_to_int4pack(pairs, 8), "groups": both})

    return inner._replace(prepare=prepare)


def measured(device: Device, modes: Iterable[str], shapes: Sequence[Shape], *peers: Contender) -> list[Result]:
    return [
        harness.measure(FAMILY.workload(mode, shape, "bfloat16"), device, peers) for mode in modes for shape in shapes
    ]


CPU_SHAPES: list[Shape] = [(tokens, *layer) for layer in [(4096, 4096), (4096, 14336)] for tokens in (1, 4, 16)]

SUITES: dict[str, Callable[[Device], list[Result]]] = {
    "dense": lambda device: measured(device, ["dense"], LAYERS, dense_peer(device)),
    "int4": lambda device: measured(device, ["int4"], LAYERS, int4_peer(device)),
    "fp8": lambda device: measured(device, ["fp8", "w8a8"], LARGE),
    "groups": lambda device: measured(device, ["int4g64", "int4g32"], TABLE),
    "silu": lambda device: measured(
        device, ["dense-silu"], [(1, 2048, 512), (1, 2048, 5632), *TABLE[-2:]], dense_peer(device)
    ),
    **{
        f"moe-{model}": lambda device, layer=layer: measured(device, MOE_MODES, [(t, *layer) for t in (1, 4, 16)])
        for model, layer in MIXTURES.items()
    },
    "cpu": lambda device: (
        measured(device, ["dense"], CPU_SHAPES, dense_peer(device)) + measured(device, ["fp8", "int4"], CPU_SHAPES)
    ),
}

if __name__ == "__main__":
    main(__doc__, "skinny_gemm", SUITES, ["torch"])

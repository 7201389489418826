"""Times `paged_attention` beside torch's SDPA and FlashInfer, both on bf16, and the cache's writer beside a copy.

python scripts/compare_attention.py cuda:0 decode prefill write --save docs/results
python scripts/compare_attention.py cpu cpu
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peers import Returned, as_torch, main, recorder
from torch.nn.attention import SDPBackend, sdpa_kernel

from aiter_lite.arrays.device import Device
from aiter_lite.arrays.view import Shape
from aiter_lite.bench import attention, harness
from aiter_lite.bench.harness import Contender, Result, Step
from aiter_lite.bench.workload import Arrays

TABLE = attention.FAMILY.usual_shapes
OTHERS: list[Shape] = [(64, 64, 8, 128, 1500), (5, 28, 4, 128, 30000), (16, 32, 32, 128, 1000), (100, 14, 2, 128, 2500)]
UNTUNED: list[Shape] = [(13, 40, 8, 128, 7000), (3, 16, 8, 256, 20000), (128, 32, 4, 128, 2048)]
PREFILLS: list[Shape] = [(1, 32, 8, 128, 4096), (1, 32, 8, 128, 16384), (3, 28, 4, 128, 2500), (1, 32, 8, 64, 4096)]
CPU_SHAPES: list[Shape] = [(1, 32, 8, 128, 16384), (8, 32, 8, 128, 2048), (1, 9, 3, 64, 2000)]
BACKENDS: dict[str, list[Any]] = {"decode": [None], "prefill": ["flash", "cudnn"], "write": []}
QUANTISED = ["fp8_e4m3fn", "int8_per_token_head", "int8_fp16_block", "int4_fp16_block"]


def _sides(a: Arrays, shape: Shape) -> list[Any]:
    """The keys and values of a bf16 cache, as [blocks, heads, slots, D]."""
    return list(as_torch(a["memory"]).view(torch.bfloat16).view(-1, 2, shape[2], attention.BLOCK, shape[3]).unbind(1))


def sdpa(device: Device, shape: Shape, backend: str | None = None) -> Contender:
    """Its keys and values are contiguous. Decode takes torch's choice of back end, and prefill names one."""
    causal = backend is not None
    batch, heads, kv_heads, size, length = shape

    def prepare(a: Arrays) -> Step:
        table, query = as_torch(a["table"]), as_torch(a["query"]).view(batch, -1, heads, size).transpose(1, 2)
        key, value = (
            side[table].transpose(1, 2).reshape(batch, kv_heads, -1, size)[:, :, :length].contiguous()
            for side in _sides(a, shape)
        )
        if device.kind == "cpu":  # it is faster with a group's heads as the rows of one query
            query = query.reshape(batch, kv_heads, -1, size)

        def run() -> Returned:
            with (
                sdpa_kernel(getattr(SDPBackend, f"{backend}_attention".upper())) if causal else contextlib.nullcontext()
            ):
                out = torch.nn.functional.scaled_dot_product_attention(
                    query, key, value, is_causal=causal, enable_gqa=True
                )
            return Returned({"out": (out.transpose(1, 2) if causal else out).reshape(-1, heads, size)})

        return run

    return Contender(backend or "torch", prepare, recorder(device))


def flashinfer_decode(device: Device, shape: Shape, backend: str | None) -> Contender:
    """With a back end, it uses tensor cores."""
    import flashinfer

    batch, heads, kv_heads, size, length = shape
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=str(device))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "HND", use_tensor_cores=bool(backend), backend=backend or "auto"
    )
    tables: list[Any] = []

    def prepare(a: Arrays) -> Step:
        if not tables:
            tables.append(table := as_torch(a["table"]).clone())
            starts = torch.arange(batch + 1, dtype=torch.int32) * table.shape[1]
            last = torch.full((batch,), (length - 1) % attention.BLOCK + 1, dtype=torch.int32)
            sizes, dtype = (heads, kv_heads, size, attention.BLOCK), torch.bfloat16
            wrapper.plan(starts, table.flatten(), last, *sizes, q_data_type=dtype, kv_data_type=dtype)
        return functools.partial(wrapper.run, as_torch(a["query"]), tuple(_sides(a, shape)), out=as_torch(a["out"]))

    return Contender("flashinfer", prepare, recorder(device))


def compared(device: Device, step: str, shapes: Sequence[Shape], with_flashinfer: bool = False) -> list[Result]:
    """Each quantised format is listed with the peers' times on bf16."""
    results = []
    for shape in shapes:
        peers = [sdpa(device, shape, backend) for backend in BACKENDS[step]]
        if with_flashinfer:  # without tensor cores it has no kernel for some sizes of group
            kinds = ["fa2", "fa3", *[None] * (shape[1] // shape[2] in (1, 2, 3, 4, 8))]
            peers += [flashinfer_decode(device, shape, kind) for kind in kinds]
        results.append(harness.measure(attention.workload(f"{step}-dense", shape, "bfloat16"), device, peers))
        theirs = {peer.name: results[-1].timings[peer.name] for peer in peers}
        for name in QUANTISED:
            own = harness.measure(attention.workload(f"{step}-{name}", shape, "bfloat16"), device)
            results.append(own._replace(timings=own.timings | theirs))
    return results


def median_of(runs: Sequence[list[Result]]) -> list[Result]:
    """Formats are timed one after another, so on a machine whose speed drifts a single run skews their ratios."""
    return [
        same[0]._replace(
            timings={name: statistics.median_low(r.timings[name] for r in same) for name in same[0].timings}
        )
        for same in zip(*runs, strict=True)
    ]


SUITES: dict[str, Callable[[Device], list[Result]]] = {
    "decode": lambda device: compared(device, "decode", [*TABLE, *OTHERS, *UNTUNED], with_flashinfer=True),
    "prefill": lambda device: compared(device, "prefill", PREFILLS),
    "write": lambda device: compared(device, "write", [(1, 8, 8, 128, 16384)]),
    "cpu": lambda device: median_of([compared(device, "decode", CPU_SHAPES) for _ in range(7)]),
}

if __name__ == "__main__":
    main(__doc__, "attention", SUITES, ["torch", "flash", "cudnn", "flashinfer"])

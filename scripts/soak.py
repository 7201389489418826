"""Checks that time and memory grow with the work, and that many calls with ever-changing shapes leak nothing.

python scripts/soak.py cpu --library torch jax
python scripts/soak.py cuda:0 --calls 100000 --threads 4
"""

import argparse
import ctypes
import functools
import gc
import importlib
import os
import random
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import aiter_lite as al
from aiter_lite.arrays.device import CPU, Device
from aiter_lite.cli._output import print_table
from aiter_lite.gpu.driver import driver
from aiter_lite.ops import op

BF16, HEAD_SIZE = ml_dtypes.bfloat16, 128
EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


class Ops:
    """Each call is one op on so many tokens. Most are given no output, so they allocate."""

    def __init__(self, device: Device, tokens: int, hidden: int) -> None:
        rng = np.random.default_rng(0)
        self.device, self.put = device, functools.partial(al.to_device, device=device)
        self.x = self.put(np.resize(rng.standard_normal(100_003).astype(BF16), (tokens, hidden)))
        self.weight = self.x[:hidden].copy()
        self.fp8 = al.Fp8Weight(self.put(al.to_numpy(self.weight).astype(al.fp8_dtype(device))), 1.0)
        self.int4 = al.Int4Weight.quantize(self.weight, 128)
        tiles, scales = rng.integers(0, 1 << 15, (hidden // 16,) * 2 + (64,), np.int16), np.ones(hidden, np.float16)
        self.exl3 = al.Exl3Weight(tiles, scales, scales).map(self.put)
        self.experts, self.coded = (al.Experts(*[[weight] * 8] * 3) for weight in (self.weight, self.exl3))
        self.ids, self.scores = self.put(rng.integers(0, 8, (tokens, 2))), self.put(np.ones((tokens, 2), BF16))
        blocks, self.numbers = -(-tokens // 16), self.put(np.arange(16 * tokens))
        self.cache = al.PagedKVCache(blocks, 16, hidden // HEAD_SIZE, HEAD_SIZE, format="bfloat16", device=device)
        self.table, self.heads = self.put(np.arange(blocks)[None]), self.x.reshape(tokens, -1, HEAD_SIZE)

    def calls(self) -> dict[str, Callable[[int], Any]]:
        def quantised(m: int) -> None:
            codes, scales = al.empty(self.x[:m].shape, np.int8, self.device), al.empty(m, np.float32, self.device)
            al.rmsnorm_quant(codes, self.x[:m], scales, self.x[0], 1e-6)

        def attend(queries: int, m: int) -> Any:
            start, length = self.numbers[: queries + 1 : queries], self.numbers[m : m + 1]
            return al.paged_attention(self.heads[:queries], self.cache, self.table, length, query_start=start)

        return {
            "a copy, to compare": lambda m: self.x[:m].copy(),
            "rms_norm": lambda m: al.rms_norm(self.x[:m, m % 3 * 8 :], self.x[0, m % 3 * 8 :], 1e-6),
            "rmsnorm_quant": quantised,
            "linear": lambda m: al.linear(self.x[:m], self.weight[m % 5 * 8 :]),
            "linear, fp8": lambda m: al.linear(self.x[:m], self.fp8),
            "linear, int4": lambda m: al.linear(self.x[:m], self.int4),
            "linear, EXL3": lambda m: al.linear(self.x[:m], self.exl3),
            "moe": lambda m: al.moe(self.x[:m], self.experts, self.ids[:m], self.scores[:m]),
            "moe, EXL3": lambda m: al.moe(self.x[:m], self.coded, self.ids[:m], self.scores[:m]),
            "cache.write": lambda m: self.cache.write(self.heads[:m], self.heads[:m], self.numbers[:m]),
            "decode": lambda m: attend(1, m),
            "chunked prefill": lambda m: attend(min(m, 256), m),
            "Int4Weight.quantize": lambda m: al.Int4Weight.quantize(self.x[:m], 128),
        }


def host_bytes() -> int:
    """Resident, once the allocator has given back what is free."""
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


def malloc_bytes() -> int:
    """In use. What is resident also moves with the gaps in each thread's heap."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    counts = ctypes.CFUNCTYPE(Info)(("mallinfo2", ctypes.CDLL(None)))().counts
    return int(counts[4] + counts[7])  # hblkhd and uordblks


def device_bytes(device: Device) -> int:
    """In use, less a constant."""
    al.Stream.current(device).synchronize()
    return -int(driver(device)("MemGetInfo"))


def growth(device: Device) -> None:
    tokens, hidden = (2048, 1024) if device == CPU else (8192, 4096)
    ops, wait, rows = Ops(device, 10 * tokens, hidden), al.Stream.current(device).synchronize, []

    def cost(call: Callable[[], Any]) -> tuple[float, int]:
        seconds = min(timeit.repeat(lambda: (call(), wait()), number=1, repeat=4))
        al.release_memory(device)
        if device != CPU:
            before = device_bytes(device)
            call()
            return seconds, device_bytes(device) - before
        tracemalloc.start()  # numpy reports to it, and kernels allocate nothing
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak

    for name, call in ops.calls().items():
        (short, small), (long, large) = (cost(functools.partial(call, m)) for m in (tokens, 10 * tokens))
        rows.append([name, f"{short * 1e3:.3f}", f"{long / short:.1f}", f"{small / 1e6:.1f}", f"{large / 1e6:.1f}"])
    print_table(["op", "ms", "times as long at 10x", "MB", "MB at 10x"], rows, f"{tokens} tokens of {hidden}")


def library_calls(name: str, device: Device) -> list[Callable[[int], Any]]:
    """On the arrays of torch, CuPy or JAX, and through load_module."""
    library = importlib.import_module("jax.numpy" if name == "jax" else name)
    x = library.from_dlpack(al.to_device(np.ones((400, HEAD_SIZE), np.float16), device))
    views, weight, row = [x[:m] for m in range(401)], x[:HEAD_SIZE], x[0]
    out, tokens = al.empty(x.shape, np.float16, device), al.to_device(np.zeros(400, np.int64), device)
    rope = al.load_module("rope", EXAMPLES / "rope" / "modules.json").rope
    angles = al.to_device(np.zeros((1, HEAD_SIZE), np.float32), device)
    return [
        lambda m: al.rms_norm(views[m], row, 1e-6),
        lambda m: al.linear(views[m], weight),
        lambda m: al.linear(views[m], weight, out=out[:m]),
        lambda m: rope(out[:m, None], tokens[:m], angles),
    ]


def leaks(device: Device, count: int, threads: int, libraries: list[str]) -> None:
    calls = [*Ops(device, 400, 128).calls().values()]
    calls += [call for name in libraries for call in library_calls(name, device)]

    def work(seed: int) -> None:
        rng = random.Random(seed)
        for _ in range(count // threads // 5):
            rng.choice(calls)(round(400 ** rng.random()))

    rows = []
    with ThreadPoolExecutor(threads) as pool:
        for fifth in range(-1, 5):  # the first warms up
            start = time.perf_counter()
            list(pool.map(work, range((fifth + 1) * threads, (fifth + 2) * threads)))
            gc.collect()
            al.release_memory(device)
            held = [
                size // 1024 for size in (host_bytes(), malloc_bytes(), 0 if device == CPU else device_bytes(device))
            ]
            held += [sys.getallocatedblocks()]
            held += [sum(len(each.plans) for each in op._ops.values()), len(os.listdir("/proc/self/fd"))]
            rows.append([(fifth + 1) * count // 5, *held, f"{time.perf_counter() - start:.1f}"])
    print_table(
        ["calls", "resident kB", "malloc kB", "device kB, less a constant", "Python blocks", "plans", "files", "s"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", type=Device.parse)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--library", nargs="+", choices=["torch", "cupy", "jax"], default=[], help="adds its arrays")
    options = parser.parse_args()
    growth(options.device)
    leaks(options.device, options.calls, options.threads, options.library)


if __name__ == "__main__":
    main()

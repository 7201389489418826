"""Times every op through every interface, as users call it, beside the fastest way in torch or numpy.

python scripts/sweep_ops.py cpu --save docs/results/sweep-cpu.json
python scripts/sweep_ops.py cuda:0 --family layers --input tiny large --interface torch compile

A time is that of a call in a long run of eager ones, so the larger of the host's and the kernel's. A compiled call is
set against its peer compiled. The worst gaps are printed last.
"""

import argparse
import importlib
import inspect
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sweep_cases import FAMILIES, INPUTS, Case, Maker

import aiter_lite as al
from aiter_lite.arrays.dtypes import numpy_dtype
from aiter_lite.cli._output import print_table
from aiter_lite.ops.arguments import dtype_name

ROUNDS, ROUND_SECONDS = 5, 2e-3
Step = Callable[[], Any]


def _numpy(tensor: torch.Tensor) -> Any:
    bits = getattr(torch, f"int{8 * tensor.itemsize}")
    return tensor.view(bits).numpy().view(numpy_dtype(dtype_name(tensor.dtype)))


def _device_array(tensor: torch.Tensor) -> Any:
    """A copy with the same strides."""
    storage, size = tensor.untyped_storage(), tensor.itemsize
    memory = al.empty(storage.nbytes(), np.uint8, tensor.device)
    torch.from_dlpack(memory).copy_(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
    strides, dtype = [stride * size for stride in tensor.stride()], numpy_dtype(dtype_name(tensor.dtype))
    return memory.as_strided(tensor.shape, strides, offset=tensor.storage_offset() * size, dtype=dtype)


def _cupy(tensor: torch.Tensor) -> Any:
    """It imports no fp8."""
    if "float8" in str(tensor.dtype):
        return tensor
    return importlib.import_module("cupy").from_dlpack(tensor)


def _jax(tensor: torch.Tensor) -> Any:
    return importlib.import_module("jax.dlpack").from_dlpack(tensor.contiguous())


INTERFACES: dict[str, Callable[[torch.Tensor], Any]] = {
    "torch": lambda tensor: tensor,
    "numpy": _numpy,
    "device": _device_array,
    "cupy": _cupy,
    "jax": _jax,
    "compile": lambda tensor: tensor,
}


def adopted(value: Any, adopt: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, al.PagedKVCache):
        key, own, k_scale, v_scale = (adopted(a, adopt) for a in (value.key, value.value, value.k_scale, value.v_scale))
        return value.wrap(key, own, format=value.format, k_scale=k_scale, v_scale=v_scale)
    return adopt(value) if isinstance(value, torch.Tensor) else value.map(adopt) if hasattr(value, "map") else value


def check(case: Case) -> Any:
    """Loosely, since a peer may round more or hold other bits. Returns what the call does."""
    returned = case.call()
    ours = case.result if returned is None else returned
    for peer in case.peers if case.comparable else ():
        theirs = found[0] if isinstance(found := peer(), tuple) else found
        a, b = (torch.as_tensor(side).flatten()[: 1 << 20].float() for side in (ours, theirs))
        if not (a - b).norm() <= 0.1 * b.norm():
            raise SystemExit(f"{case.name} differs from its peer")
    return returned


def compiled(call: Step, whole: bool = True) -> Step:
    def fresh() -> Any:
        return call()

    fresh.__code__ = fresh.__code__.replace()  # torch keeps what it compiled with the code
    return torch.compile(fresh, fullgraph=whole, dynamic=False)  # type: ignore[no-any-return]


def forms(case: Case, interface: str, returned: Any) -> Iterator[tuple[str, Step]]:
    """JAX's arrays cannot be written."""
    convert = partial(adopted, adopt=INTERFACES[interface])
    if interface == "jax" and returned is None:
        return
    given: Any = case.call  # mypy takes a partial in a class for a method
    named = {name: convert(value) for name, value in given.keywords.items()}
    call = partial(given.func, *map(convert, given.args), **named)
    steps: dict[str, Step] = {"out" if returned is None else "new": call}
    if returned is not None and interface != "jax" and "out" in inspect.signature(call).parameters:
        steps["out"] = partial(
            call, out=tuple(map(convert, returned)) if type(returned) is tuple else convert(returned)
        )
    for form, step in steps.items():
        yield form, compiled(step) if interface == "compile" else step


def microseconds(steps: Sequence[Step], wait: Step) -> list[float]:
    """They take turns, and the median counts."""

    def seconds(step: Step, count: int) -> float:
        if count > 1:
            step()
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - start) / count

    counts = [math.ceil(ROUND_SECONDS / min(seconds(step, 1), seconds(step, 1))) for step in steps]
    rounds = [[*map(seconds, steps, counts)] for _ in range(ROUNDS)]
    return [statistics.median(own) * 1e6 for own in zip(*rounds, strict=True)]


def measure(case: Case, interfaces: Sequence[str], wait: Step) -> Iterator[dict[str, Any]]:
    returned, interfaces = check(case), [name for name in interfaces if case.compiles or name != "compile"]
    ours = {(name, form): step for name in interfaces for form, step in forms(case, name, returned)}
    peers = {
        "new": case.peers,
        "out": case.writing_peers,
        "compile": [compiled(case.peers[0], whole=False)] if "compile" in interfaces else [],
    }
    times = iter(microseconds([*ours.values(), *(step for own in peers.values() for step in own)], wait))
    own = {key: next(times) for key in ours}
    best = {kind: min((next(times) for _ in steps), default=math.inf) for kind, steps in peers.items()}
    if case.numpy_peer:  # its threads spin for a while, and would take the cores from the others
        best["new"] = min(best["new"], *microseconds([case.numpy_peer], wait))
        time.sleep(0.3)
    for (interface, form), taken in own.items():
        peer = best["compile"] if interface == "compile" else min(best["new"], best[form])
        yield {"op": case.name, "interface": interface, "form": form, "us": round(taken, 2), "peer_us": round(peer, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--input", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--interface", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--op", default="", help="only those whose names contain this")
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    on_cpu, rows = options.device == "cpu", []
    absent = ("device", "cupy") if on_cpu else ("numpy",)
    interfaces = [name for name in options.interface if name not in absent]
    torch.set_grad_enabled(False)
    for family in options.family:
        for kind in options.input:
            torch.manual_seed(0)
            for case in FAMILIES[family](Maker(options.device, kind)):
                if options.op in case.name and interfaces:
                    found = measure(case, interfaces, (lambda: None) if on_cpu else torch.cuda.synchronize)
                    rows += [{"input": kind, **row} for row in found]
            if options.save:
                options.save.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    rows.sort(key=lambda row: row["us"] / row["peer_us"])
    print_table(
        ["input", "op", "interface", "form", "µs", "peer", "times the peer"],
        [[*map(str, row.values()), f"{row['peer_us'] / row['us']:.2f}"] for row in rows],
    )


if __name__ == "__main__":
    main()

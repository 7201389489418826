"""What the comparisons with peers share: torch as a contender, and the report."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aiter_lite.arrays.device import CPU, Device
from aiter_lite.arrays.dtypes import numpy_dtype
from aiter_lite.bench.harness import Contender, Result, Step
from aiter_lite.bench.workload import Arrays
from aiter_lite.cli._bench_report import print_results


def as_torch(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_dlpack(array)


class Returned(Mapping[str, Any]):
    """A peer's own outputs. They are kept, so that its next call gets other memory, and converted only if checked."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> Any:
        tensor = self.tensors[name].contiguous()
        return tensor.view(torch.uint8).cpu().numpy().view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))

    def __iter__(self) -> Any:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _record_with_torch(steps: Sequence[Step]) -> Step:
    """torch's graph, which has the memory pool that its allocations need. The results stay alive with it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        results = [step() for step in steps]
        graph.capture_end()
    return lambda: (graph.replay(), results)


def recorder(device: Device) -> Callable[[Sequence[Step]], Step] | None:
    return None if device == CPU else _record_with_torch


def torch_contender(name: str, device: Device, run: Callable[..., Any], *, is_ceiling: bool = False) -> Contender:
    """`run` takes the operands as tensors by name, and returns a dict of any outputs that it made itself."""

    def prepare(arrays: Arrays) -> Step:
        tensors = {operand: as_torch(array) for operand, array in arrays.items()}
        return lambda: Returned(made) if isinstance(made := run(**tensors), dict) else None

    return Contender(name, prepare, recorder(device), is_ceiling=is_ceiling)


def torch_copy(device: Device) -> Contender:
    """An element-wise torch kernel over the same bytes."""

    def run(**arrays: Any) -> None:
        torch.neg(arrays["from"].view(torch.bfloat16), out=arrays["to"].view(torch.bfloat16))

    return torch_contender("torch copy", device, run, is_ceiling=True)


def report(title: str, results: Sequence[Result], peers: Sequence[str], folder: Path | None) -> None:
    """Prints the table, and for each mode the lead over the best of `peers`."""
    print_results(results, title)
    for mode in dict.fromkeys(result.workload.mode for result in results):
        leads = [
            min(result.timings[peer].seconds for peer in peers if peer in result.timings)
            / result.timings["aiter_lite"].seconds
            for result in results
            if result.workload.mode == mode and result.timings.keys() & peers
        ]
        if leads:
            mean = statistics.geometric_mean(leads)
            print(f"{mode}: {mean:.2f}x the best peer in geometric mean, {min(leads):.2f}x at least")
    if folder:
        rows = ",\n".join(
            json.dumps(json.loads(json.dumps(r.as_json()), parse_float=lambda x: float(f"{float(x):.4g}")))
            for r in results
        )
        (folder / f"{title}.json").write_text(f"[\n{rows}\n]\n")


def main(usage: str, family: str, suites: Mapping[str, Callable[[Device], list[Result]]], peers: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", type=Device.parse)
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--save", type=Path, help="a folder for the raw results")
    options = parser.parse_args()
    for suite in options.suites:
        report(f"{family}-{suite}", suites[suite](options.device), peers, options.save)

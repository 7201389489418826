"""Times contenders on one workload, beside a copy, or a read, of as many bytes.

Each contender is checked first. Its calls over rotating buffers are then recorded, as a graph on a GPU, and the
recordings of all contenders are replayed in turn, so that drift in the machine's speed touches all alike.
"""

import functools
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import gpu
from ..arrays.device import CPU, Device
from ..errors import AiterLiteError
from ..jit.paths import ROOT
from ..ops.module import Module, load_module
from .workload import Arrays, Operand, Workload

ROTATE_BYTES = 300_000_000  # several times the last-level cache of a GPU or CPU
MOST_SETS = 256  # so a workload under about 1 MB stays partly cached
ROUNDS = 10
ROUND_SECONDS = 1e-3  # the least that one timing lasts
CPU_TURN_SECONDS = 1e-2  # a CPU's recording has no more calls than fill this, and its next replay goes on from there

Step = Callable[[], object]


class Contender(NamedTuple):
    """`prepare` binds one set of arrays and returns the call to time. If that call returns a mapping, it names the
    outputs that it did not write to the arrays given. `record` makes one replayable step of many calls."""

    name: str
    prepare: Callable[[Arrays], Step]
    record: Callable[[Sequence[Step]], Step] | None = None
    strict: bool = False
    is_ceiling: bool = False


class Timing(NamedTuple):
    seconds: float  # the median for one call
    spread: float  # the interquartile range, relative to the median


class Result(NamedTuple):
    workload: Workload
    timings: dict[str, Timing]

    @property
    def ceiling(self) -> float:
        return self.timings["ceiling"].seconds

    def as_json(self) -> dict[str, Any]:
        work = self.workload
        times = {
            name: {
                "microseconds": timing.seconds * 1e6,
                "spread": timing.spread,
                "gb_per_s": work.nbytes / timing.seconds / 1e9,
                "tflop_per_s": work.flops / timing.seconds / 1e12 if work.flops else None,
                "share_of_ceiling": self.ceiling / timing.seconds,
            }
            for name, timing in self.timings.items()
        }
        return {"mode": work.mode, "shape": work.shape, "dtype": work.dtype, "bytes": work.nbytes, "times": times}


def ours(workload: Workload) -> Contender:
    return Contender("aiter_lite", lambda arrays: functools.partial(workload.call, arrays), strict=True)


@functools.cache
def _noise(dtype: np.dtype[Any], device: Device) -> Any:
    values = np.random.default_rng(0).standard_normal((1 << 21) + 4099, np.float32)
    return gpu.to_device(
        values.astype(dtype) if dtype.kind not in "iu" else (values * 40).astype(np.int8).astype(dtype), device
    )


def _assign(to: Any, source: Any) -> None:
    np.copyto(to, source) if isinstance(to, np.ndarray) else to.copy_from(source)


def _allocate(operand: Operand, sets: int, device: Device, seed: int) -> list[Any]:
    """Each copy starts on a multiple of 256 bytes, like an array of its own. Outputs start as noise too."""
    size = math.prod(operand.shape)
    pitch = -(-operand.nbytes // 256) * 256 // operand.dtype.itemsize
    copies = 1 if operand.role == "shared" else sets
    memory = gpu.empty(copies * pitch, operand.dtype, device)
    noise = gpu.to_device(operand.pattern(), device) if operand.pattern else _noise(operand.dtype, device)[seed * 331 :]
    filled = min(noise.size, memory.size)
    _assign(memory[:filled], noise[:filled])
    while filled < memory.size:
        more = min(filled, memory.size - filled)
        _assign(memory[filled : filled + more], memory[:more])
        filled += more
    return [memory[index * pitch :][:size].reshape(operand.shape) for index in range(copies)] * (sets // copies)


def buffer_sets(operands: Mapping[str, Operand], sets: int, device: Device) -> list[Arrays]:
    columns = [_allocate(operand, sets, device, seed) for seed, operand in enumerate(operands.values())]
    return [dict(zip(operands, arrays, strict=True)) for arrays in zip(*columns, strict=True)]


def fault(workload: Workload, contender: Contender, device: Device) -> str | None:
    """Runs the contender once, and says what is wrong with its result."""
    (arrays,) = buffer_sets(workload.operands, 1, device)
    before = {name: arrays[name].copy() for name, operand in workload.operands.items() if operand.role != "out"}
    returned = contender.prepare(arrays)()
    return workload.fault({**arrays, **before, **(returned if isinstance(returned, Mapping) else {})}, contender.strict)


def _record(contender: Contender, steps: Sequence[Step], device: Device) -> tuple[Step, int]:
    """A replay, and how many calls it makes."""
    turns, calls = itertools.cycle(steps), max(len(steps), 8)

    def run() -> None:
        for step in itertools.islice(turns, calls):
            step()

    if device == CPU:
        calls = min(2 * calls, math.ceil(CPU_TURN_SECONDS / _seconds(steps[-1], 1, device)))
        return run, calls
    if contender.record:
        return contender.record([*itertools.islice(turns, calls)]), calls
    graph = gpu.Graph(device)
    with graph.capture():
        run()
    return graph.replay, calls


def _seconds(replay: Step, repeats: int, device: Device) -> float:
    replay()  # warms the CPU's threads; on a GPU it also lets the host queue the rest without a gap
    start, begun = None if device == CPU else gpu.Event(device).record(), time.perf_counter()
    for _ in range(repeats):
        replay()
    return (start.elapsed_ms(gpu.Event(device).record()) / 1e3 if start else time.perf_counter() - begun) / repeats


@functools.cache
def ceiling_module(device: Device) -> Module:
    return load_module("ceiling", os.path.join(ROOT, "csrc", "ceiling", "ceiling.json"), device=device)


def _read(device: Device) -> Contender:
    read = ceiling_module(device).al_read
    return Contender("ceiling", lambda a: functools.partial(read, a["to"], a["from"]), is_ceiling=True)


def _copies(device: Device) -> list[Contender]:
    copy = ceiling_module(device).al_copy

    def contender(past_cache: int) -> Contender:
        return Contender("ceiling", lambda a: functools.partial(copy, a["to"], a["from"], past_cache), is_ceiling=True)

    return [contender(0), contender(1)] if device == CPU else [contender(0)]


def measure(workload: Workload, device: Device, peers: Sequence[Contender] = (), *, cached: bool = False) -> Result:
    """With `cached`, every call uses the same buffers. Of contenders that share a name, the fastest counts."""
    sets = 1 if cached else min(MOST_SETS, max(2, math.ceil(ROTATE_BYTES / workload.nbytes)))
    half = (max(64, workload.nbytes // 2 // 64 * 64),)
    copied = {"from": Operand("in", half, np.dtype(np.uint8)), "to": Operand("out", half, np.dtype(np.uint8))}
    if workload.read_bytes:
        copied = {"from": copied["from"]._replace(shape=(2 * half[0],)), "to": copied["to"]._replace(shape=(64,))}
    contenders = [ours(workload), *peers, *([_read(device)] if workload.read_bytes else _copies(device))]
    replays = []
    for contender in contenders:
        if not contender.is_ceiling and (problem := fault(workload, contender, device)):
            raise AiterLiteError(f"{contender.name} is wrong on {workload}: {problem}")
        steps = [
            contender.prepare(arrays)
            for arrays in buffer_sets(copied if contender.is_ceiling else workload.operands, sets, device)
        ]
        steps[0]()
        replay, calls = _record(contender, steps, device)
        replays.append((replay, math.ceil(ROUND_SECONDS / _seconds(replay, 1, device)), calls, steps))

    # A GPU at its power limit is slowed by what ran just before, so every other round goes backwards.
    rounds = [
        [_seconds(replay, repeats, device) / calls for replay, repeats, calls, _ in replays[::step]][::step]
        for step in (1, -1) * (ROUNDS // 2)
    ]
    timings: dict[str, Timing] = {}
    for contender, samples in zip(contenders, zip(*rounds, strict=True), strict=True):
        low, median, high = statistics.quantiles(samples)
        timing = Timing(median, (high - low) / median)
        timings[contender.name] = min(timing, timings.get(contender.name, timing))
    return Result(workload, timings)

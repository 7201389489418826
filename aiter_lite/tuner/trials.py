"""Building candidate tiles, and timing a module's choices on the GPU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import gpu
from ..arrays.device import Device
from ..audit import audit
from ..bench import harness, products
from ..bench.workload import Workload
from ..errors import AiterLiteError, LaunchError
from ..jit import tuning
from ..jit.config import ModuleSpec
from ..jit.recipe import Recipe
from ..jit.targets import Target

REFUSED = "(status -1)"  # AL_INVALID_ARGUMENT
ROUNDS = 3
MOST_CALLS = 24  # in a graph, whose own launch takes a few microseconds


def build_candidates(
    spec: ModuleSpec, target: Target, candidates: Sequence[tuple[str, int, tuple[int, ...]]], launch: tuple[int, ...]
) -> list[bool]:
    """Gives the module a row for each weight, case and tile, and says which tiles spill in no dtype."""
    spec.rows[target] = [
        tuning.Row({"weight": [weight]}, case, (index + 1,) * 3, tile, launch)
        for index, (weight, case, tile) in enumerate(candidates)
    ]
    variants = [variant for variant in spec.variants() if any(variant["weight"] == each[0] for each in candidates)]
    found = audit([Recipe(spec, variant, target) for variant in variants])
    bad = {(v["weight"], k.name) for v, kernels in zip(variants, found, strict=True) for k in kernels if k.faults}
    return [
        (weight, f"al_kernel_{tuning.kernel_name(spec, case, tile)}") not in bad for weight, case, tile in candidates
    ]


def time_choices(
    spec: ModuleSpec, work: Workload, choices: Sequence[Sequence[int]], device: Device
) -> np.ndarray[Any, Any]:
    """Microseconds for each, or infinity if the module refuses it. A wrong result is an error."""
    count = min(harness.MOST_SETS, max(2, math.ceil(harness.ROTATE_BYTES / work.nbytes)))
    sets = harness.buffer_sets(work.operands, count, device)
    k, call = work.shape[2], products.chosen_linear(spec)
    wanted, noise = products.expected(work.mode, k, sets[0]), sets[1]["out"].copy()

    # Each graph goes on through the buffers from where the last stopped, so none finds its weights in a cache.
    rotation, calls, graphs, right = itertools.cycle(sets), min(MOST_CALLS, count), {}, set()
    for index, choice in enumerate(choices):
        sets[0]["out"].copy_from(noise)
        try:
            call(work.mode, k, sets[0], choice)
        except LaunchError as error:
            if not str(error).endswith(REFUSED):
                raise
            continue
        got = products.corners(sets[0]["out"])
        if got.tobytes() not in right and (problem := wanted.fault(got)):
            raise AiterLiteError(f"{choice} is wrong on {work}: {problem}")
        right.add(got.tobytes())
        graphs[index] = gpu.Graph(device)
        with graphs[index].capture():
            for arrays in itertools.islice(rotation, calls):
                call(work.mode, k, arrays, choice)

    # No wait between graphs, so that the host stays ahead. The first round also uploads them.
    events = [gpu.Event(device).record()]
    for graph in [*graphs.values()] * (1 + ROUNDS):
        graph.replay()
        events.append(gpu.Event(device).record())
    rounds = np.reshape([start.elapsed_ms(end) for start, end in itertools.pairwise(events)], (1 + ROUNDS, -1))
    times = np.full(len(choices), np.inf)
    times[list(graphs)] = np.median(rounds[1:], axis=0) * 1e3 / calls
    return times

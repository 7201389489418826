"""The targets that can run here. A test is written with numpy arrays, and `backend(op, ...)` runs it on one of them."""

from unittest import mock

import gpu_backend
import pytest
import support

import aiter_lite
from aiter_lite.jit import targets
from aiter_lite.jit.targets import Target
from aiter_lite.ops import helper


class Cpu:
    """One ISA level, exactly."""

    small = False  # whether tests should keep to small shapes

    def __init__(self, target):
        self.name = str(target)

    def __call__(self, op, *arguments, **named):
        with (
            mock.patch.object(helper.simulation, "target", self.name),
            mock.patch.object(Target, "compatible", lambda target: [target]),
        ):
            return op(*arguments, **named)


class Simulated:
    """An AMD GPU's code path, on the simulator."""

    small = True

    def __init__(self, arch):
        self.name = f"sim:{arch}"

    def __call__(self, op, *arguments, **named):
        with aiter_lite.simulate(self.name):
            return op(*arguments, **named)


def simulated():
    """By default one target of each wave size."""
    every = ("gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201", "gfx1250")
    return [Simulated(arch) for arch in (every if support.FULL else ("gfx950", "gfx1201"))]


def parameters(*more):
    """For a fixture. Beside the CPU's best level, only a full run takes those without AVX2."""
    levels = {"x86-64-v3", *["x86-64"] * support.FULL}
    best, *lesser = targets.this_cpu().compatible()
    first, *others = simulated()
    slow = [*(Cpu(level) for level in lesser if level.arch in levels), *others, *more]
    return [
        pytest.param(backend, id=backend.name, marks=[pytest.mark.slow] * (backend in slow))
        for backend in (Cpu(best), first, *slow, *gpu_backend.present())
    ]

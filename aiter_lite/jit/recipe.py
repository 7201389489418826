"""Everything that decides the bytes of one cache entry, the compiler aside, and the key that follows from it."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from . import paths, tuning
from .config import ModuleSpec, Variant, label
from .sources import Snapshot, snapshot
from .targets import MACHINE, Target

_COMMON = ("-std=c++17",)
_WARNINGS = ("-Wall", "-Wextra")
_HOST = (*_COMMON, *_WARNINGS, "-fPIC", "-fvisibility=hidden")
_RUNTIME_SOURCES = {"cpu": "cpu.cpp", "gfx": "gpu.cpp", "sm": "gpu.cpp", "sim": "../sim/sim.cpp"}
# csrc/sim/checks.h stands in for the sanitizers' libraries.
_SIM_CHECKS = ("-fsanitize=thread,alignment,bounds,integer-divide-by-zero", "-fsanitize-coverage=trace-pc")
_SIM_LINK = "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset"


class Tool(NamedTuple):
    """A compiler's job. `vendor` asks for the vendor's headers and device libraries too."""

    target: Target
    vendor: bool = False


class Unit(NamedTuple):
    snapshot: Snapshot
    source: str  # its name in the snapshot
    header: str | None  # included first, so that what it declares is exported
    defines: Mapping[str, str | int]
    tool: Tool
    flags: tuple[str, ...]
    code_object: bool  # device code to embed, rather than an object to link


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@functools.cache
def code_digest(name: str) -> str:
    """Of a module of this package that shapes what is cached, so that no release is served another's output."""
    with open(os.path.join(os.path.dirname(__file__), f"{name}.py"), "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


@functools.cache
def _runtime(source: str) -> Snapshot:
    return snapshot(paths.RUNTIME, [source])


def _device_flags(target: Target, vendor: bool) -> tuple[str, ...]:
    flags: tuple[str, ...]
    if target.kind == "sm":
        flags = (*_COMMON, "-x", "cu", "--expt-relaxed-constexpr")
        if vendor:
            return (*flags, f"-arch={target.arch}", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-c")
        own = "a" * (target.arch == "sm_90")  # with Hopper's own instructions, which no later GPU has
        return (*flags, f"-arch={target.arch}{own}", "-cubin")
    if target.kind == "gfx":
        flags = ("-x", "hip", f"--offload-arch={target.arch}", "-c")
        if vendor:
            return (*_HOST, *flags, "-O3")
        # Version 5 loads in every ROCm from 6.0 on; the newer names exist only in version 6.
        version = (
            () if target.arch.endswith("generic") or "gfx125" <= target.arch < "gfx2" else ("-mcode-object-version=5",)
        )
        return (
            *_COMMON,
            *_WARNINGS,
            *flags,
            *version,
            "-O2",
            "--cuda-device-only",
            "--no-gpu-bundle-output",
            "-nogpuinc",
            "-nogpulib",
        )
    if target.kind == "sim":  # -O1 would move loads out of their conditions, which the checks take for races
        return (*_host_flags(target), "-Og", *_SIM_CHECKS, "-fno-exceptions", "-fno-math-errno", "-Wno-psabi")
    whole = ["-mprefer-vector-width=512"] if target.arch == "x86-64-v4" else []  # or clang halves each vector
    return (*_host_flags(target), *whole, "-fno-math-errno", "-ffp-contract=fast", "-Wno-psabi")


def _host_flags(target: Target) -> tuple[str, ...]:
    """Only a CPU target names an ISA: the host code of a GPU target must run on any server."""
    return (*_HOST, "-x", "c++", "-c", "-O2", *([f"-march={target.arch}"] if target.kind == "cpu" else []))


class Recipe:
    """How to build one module, in one variant, for one target."""

    def __init__(self, spec: ModuleSpec, variant: Variant, target: Target) -> None:
        if not spec.supports(target):
            raise ValueError(f"the module {spec.name} is not built for {target}: see its targets in {spec.config.path}")
        self.spec, self.variant, self.target = spec, variant, target
        chosen = spec.units(variant, target)
        self.vendor = any(unit["kind"] == "vendor" for unit in chosen)
        on_gpu = target.kind in ("gfx", "sm")
        self.host_tool = Tool(target if target.kind == "cpu" else Target("host", MACHINE))
        device_tool = Tool(target, self.vendor) if on_gpu else self.host_tool

        defines = target.defines() | spec.entry.get("defines", {})
        for axis, value in variant.items():
            defines |= spec.axes[axis][value]
        extra = [
            flag
            for pattern, flags in spec.entry.get("flags", {}).items()
            if _flagged(target, pattern)
            for flag in flags
        ]
        sources = spec.sources
        self.units: list[Unit] = []
        tiles = tuning.Tiles(spec, variant, target)
        for unit, tile_defines in ((each, macros) for each in chosen for macros in tiles.defines(each)):
            kernel, launcher = unit["kind"] == "kernel", unit["kind"] == "launcher"
            self.units.append(
                Unit(
                    sources,
                    sources.roots[unit["source"]],
                    None if kernel else sources.roots[spec.entry["header"]],
                    defines | unit.get("defines", {}) | tile_defines | ({"AL_KERNEL_PASS": 1} if kernel else {}),
                    self.host_tool if launcher else device_tool,
                    _host_flags(target) if launcher else (*_device_flags(target, vendor=not kernel), *extra),
                    kernel and on_gpu,
                )
            )
        if source := _RUNTIME_SOURCES.get(target.kind):
            runtime = _runtime(source)
            self.units.append(
                Unit(runtime, runtime.roots[source], None, target.defines(), self.host_tool, _host_flags(target), False)
            )

        # nvcc links its own static runtime in. HIP's and Python's symbols come from the process, at load.
        self.link_tool = device_tool if self.vendor and target.kind == "sm" else self.host_tool
        if self.link_tool.target.kind == "sm":
            self.link_flags = ["-shared", f"-arch={target.arch}", "--no-device-link", "-Xlinker=-z,defs,--as-needed"]
        else:
            self.link_flags = [
                "-shared",
                "-Wl,--as-needed",
                *([] if self.vendor or target.kind == "host" else ["-Wl,-z,defs"]),
                *([_SIM_LINK] if target.kind == "sim" else []),
            ]

        # Kept apart so that a miss can say which of them changed.
        self.parts = {
            "config": digest(spec.entry),
            "sources": digest([unit.snapshot.digest for unit in self.units]),
            "flags": digest([[unit[1:] for unit in self.units], self.link_flags]),
            "builder": digest([code_digest("ninja_file"), code_digest("header")]),
            "machine": MACHINE,
        }
        self.key = digest([self.parts, spec.name, variant, target])

    @property
    def tools(self) -> list[Tool]:
        return sorted({self.link_tool, *(unit.tool for unit in self.units)})

    def __str__(self) -> str:
        return f"{self.spec.name}{f' ({label(self.variant)})' if self.variant else ''} for {self.target}"


def _flagged(target: Target, pattern: str) -> bool:
    """Flags go to a compiler, and the simulator's is not that of its GPU."""
    return (Target("sim", "") if target.kind == "sim" else target).matches(pattern)

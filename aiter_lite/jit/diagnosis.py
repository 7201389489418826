"""Finds out what this machine can build and run, and how to mend what it cannot."""

import ctypes
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from ..errors import AiterLiteError, BuildError, LaunchError
from . import builder, cache, compilers, maintenance, paths, probe, runtimes, targets
from .config import helper_spec, module_spec
from .interface import interface
from .limits import job_count
from .loader import Library
from .recipe import Recipe, Tool
from .targets import Target

_CONFIG = os.path.join(paths.ROOT, "csrc", "doctor", "doctor.json")
_SURVEYED = ("cpu", *targets.TESTED_GFX, "sm_90")


class Finding(NamedTuple):
    """The status "absent" is for what nothing here needs, such as a GPU runtime on a build machine."""

    area: str
    name: str
    status: Literal["ok", "absent", "warning", "failed"]
    detail: str
    fix: str = ""


def diagnose(needed: Sequence[Target], survey: bool) -> Iterator[Finding]:
    """Test-builds the `needed` targets in a throwaway cache. `survey` tries the usual others too, as optional."""
    yield from _build_tools()
    yield from _runtimes()
    yield from _caches()
    optional = [target for target in map(targets.parse, _SURVEYED if survey else ()) if target not in needed]
    with tempfile.TemporaryDirectory(prefix="aiter_lite-doctor-") as root:

        def findings(target: Target) -> list[Finding]:
            """An image that only serves a prewarmed cache needs no compiler."""
            return [*_target(target, root, required=target not in optional and (cache.jit_allowed() or not survey))]

        yield from findings(targets.host())
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            yield from itertools.chain.from_iterable(threads.map(findings, [*needed, *optional]))


def _build_tools() -> Iterator[Finding]:
    bad: Literal["failed", "absent"] = "failed" if cache.jit_allowed() else "absent"
    try:
        version = subprocess.check_output([program := builder.ninja_program(), "--version"], text=True)
        yield Finding("tool", "ninja", "ok", f"{program} {version.strip()}")
    except (BuildError, OSError, subprocess.SubprocessError) as error:
        yield Finding("tool", "ninja", bad, str(error), "pip install --force-reinstall ninja")
    try:
        yield Finding("tool", "jobs", "ok", f"{job_count()} compilers at once")
    except BuildError as error:
        yield Finding("tool", "jobs", bad, str(error), "correct MAX_JOBS, or unset it")
    if launcher := compilers.split_command(os.environ.get("AITER_LITE_LAUNCHER", "")):
        if found := shutil.which(launcher[0]):
            yield Finding("tool", "launcher", "ok", found)
        else:
            yield Finding("tool", "launcher", bad, f"{launcher[0]}: no such program", "unset AITER_LITE_LAUNCHER")


def _runtimes() -> Iterator[Finding]:
    try:
        ctypes.CDLL("libgomp.so.1")
        yield Finding("runtime", "libgomp", "ok", "CPU kernels run on threads")
    except OSError as error:
        yield Finding(
            "runtime", "libgomp", "warning", f"CPU kernels use one thread: {error}", "apt-get install libgomp1"
        )
    yield Finding("device", "cpu", "ok", f"{targets.this_cpu()}, {len(os.sched_getaffinity(0))} cores")
    for vendor, node, access in (
        ("hip", "/dev/kfd", "join the groups render and video; check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES"),
        ("cuda", "/dev/nvidiactl", "check nvidia-smi and CUDA_VISIBLE_DEVICES"),
    ):
        has_driver = os.path.exists(node)
        bad: Literal["warning", "absent"] = "warning" if has_driver else "absent"
        try:
            runtime = runtimes.runtime(vendor)
        except LaunchError as error:
            yield Finding("runtime", vendor, bad, str(error))  # which says what to install
            continue
        yield Finding("runtime", vendor, "ok", str(runtime.library._name))
        fix = access if has_driver else f"to run on such a GPU, load its driver and give a container {node}"
        try:
            if not (count := runtime.device_count()):
                yield Finding("device", vendor, bad, "the runtime sees no GPU", fix)
            for index in range(count):
                yield Finding("device", f"{vendor}:{index}", "ok", str(runtime.target(index)))
        except LaunchError as error:
            yield Finding("device", vendor, bad, str(error), fix)


def _caches() -> Iterator[Finding]:
    bad: Literal["failed", "absent"] = "failed" if cache.jit_allowed() else "absent"
    if not cache.jit_allowed():
        yield Finding("cache", "JIT", "ok", "off: AITER_LITE_NO_JIT is set")
    for root in cache.prebuilt_roots():
        if maintenance.items(root):
            yield _contents("prebuilt", root, "prewarm it again")
        else:
            fix = f"AITER_LITE_PREBUILT must name the folder that holds {cache.FOLDER}, readable by this user"
            yield Finding("cache", "prebuilt", "failed", f"{root} has no entries", fix)
    try:
        root = cache.writable_root()
    except BuildError as error:
        detail, _, fix = str(error).rpartition("; ")
        yield Finding("cache", "writable", bad, detail, fix)
        return
    nearest = cache.path_in(root, "tmp")
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        yield Finding("cache", "writable", bad, f"cannot write in {nearest}", "set AITER_LITE_CACHE to another folder")
    elif os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        yield Finding("cache", "writable", "failed", f"{root} is mounted noexec", "set AITER_LITE_CACHE elsewhere")
    elif (free := shutil.disk_usage(nearest).free) < 50e6:
        fix = "free some space, as with `aiter-lite cache gc`"
        yield Finding("cache", "writable", "warning", f"{root} has only {free / 1e6:.0f} MB free", fix)
    else:
        yield _contents("writable", root, "aiter-lite cache verify --remove")


def _contents(name: str, root: str, repair: str) -> Finding:
    items = maintenance.items(root)
    libraries = sum(item.kind == "library" for item in items)
    detail = f"{root}: {libraries} libraries, {sum(item.size for item in items) / 1e6:.1f} MB"
    if damaged := sum(item.damaged for item in items):
        return Finding("cache", name, "warning", f"{detail}, {damaged} damaged", repair)
    return Finding("cache", name, "ok", detail)


def _target(target: Target, root: str, required: bool) -> Iterator[Finding]:
    bad: Literal["failed", "absent"] = "failed" if required else "absent"
    recipe = Recipe(helper_spec() if target.kind == "host" else module_spec("doctor", _CONFIG), {}, target)
    interface(recipe.spec, keep=False)  # else the build would store it in the user's cache
    tool = Tool(target) if target.kind in ("gfx", "sm") else recipe.host_tool
    name = "call helper" if target.kind == "host" else str(target)
    refusals: list[str] = []
    try:
        compiler = probe.choose(tool, root, refusals)
    except BuildError:
        yield Finding("target", name, bad, "\n".join(refusals) or "no compiler found", compilers.install_hint(tool))
        return
    detail = f"built with {shlex.join(compiler.command)} ({compiler.version})"

    def run_here(recipe: Recipe, path: str) -> None:
        nonlocal detail
        if target in targets.this_cpu().compatible():
            value = ctypes.c_int32(41)
            if Library(recipe, path).dll.increment(ctypes.byref(value), None) or value.value != 42:
                raise BuildError(f"a kernel that {compiler.command[0]} built gave a wrong result")
            detail += ", and ran"
        for device in (device for device, its in runtimes.visible_gpus().items() if its == target):
            Library(recipe, path).preload(int(device.split(":")[1]))
            detail += f", and loaded on {device}"

    try:
        builder.build([recipe], root, on_built=run_here, progress=lambda done, total: None)
    except AiterLiteError as error:
        detail = str(error).partition("\n  the whole log")[0]  # which goes with the throwaway cache
        fix = compilers.install_hint(tool) if isinstance(error, BuildError) else "update the GPU driver and runtime"
        yield Finding("target", name, "failed" if required else "warning", detail, fix)
        return
    if refusals and not required:
        detail += f"; not {refusals[0].partition(', if that name')[0]}"
    yield Finding("target", name, "ok", detail)
    if refusals and required:
        fix = f"nothing, as {compiler.command[0]} serves; units that include the vendor's headers need a newer ROCm"
        yield Finding("compiler", name, "warning", "\n".join(refusals), fix if target.kind == "gfx" else "")

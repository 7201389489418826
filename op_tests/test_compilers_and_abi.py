"""Each compiler builds the built-in modules without a warning, and what comes out is a plain C library."""

import ctypes
import os
import re
import shlex
import struct
from pathlib import Path

import gpu_modules
import numpy as np
import pytest
import support
from gpu_modules import audited, need_program, own_cache
from hip_stand_in import scenario

from aiter_lite.jit import cache, paths, probe, targets
from aiter_lite.jit.config import label, module_spec
from aiter_lite.jit.interface import interface
from aiter_lite.jit.recipe import Recipe, Tool
from aiter_lite.reference import rmsnorm as reference
from aiter_lite.reference.compare import ulps

RMSNORM = module_spec("rmsnorm")
HEADER = os.path.join(paths.INCLUDE, "aiter_lite", "rmsnorm.h")


def sample(*more):
    """Options for every variant in a full run, else for one or two of each module."""
    some = "bfloat16-plain", "float32-quant", "bfloat16-int4", "bfloat16", "float16-int4-d256", "coded", "decoded"
    return [] if support.FULL else [f"--variant={name}" for name in (*some, *more)]


def built(target, variant=None, **variables):
    """The cache entry of rmsnorm."""
    variant = variant or RMSNORM.variants()[0]
    support.cli("prewarm", "rmsnorm", "--target", target, "--variant", label(variant), **variables)
    root = variables.get("AITER_LITE_CACHE", os.environ["AITER_LITE_CACHE"])
    return cache.read(cache.path_in(root, cache.entry_name(Recipe(RMSNORM, variant, targets.parse(target)))))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "package"), [("g++", "g++"), ("clang++-22", "clang-22")])
def test_host_code_builds_with_no_warning(compiler, package):
    """The GPU targets are built in the same way for their audit."""
    levels = [str(level) for level in targets.this_cpu().compatible()]
    levels = levels if support.FULL else [levels[0], levels[-1]]
    command = shlex.join([need_program(compiler, package), "-Werror", "-Wall", "-Wextra"])
    wanted, variants = ",".join([*levels, "sim:gfx942"]), sample("bfloat16-int8-d64")
    support.cli("prewarm", "--target", wanted, *variants, CXX=command, AITER_LITE_CACHE=own_cache(package), timeout=900)


def test_a_warning_would_fail_those_builds(tmp_path):
    config = gpu_modules.write(tmp_path, {"k.cu": "int f(int a, int unused) { return a; }", "run.cpp": ""})
    for target in ("cpu", "gfx942"):
        done = support.cli("prewarm", "--config", config, "--target", target, check=False, **gpu_modules.strict(target))
        assert done.returncode and "unused parameter" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "target"),
    [
        *(
            (19, name)
            for name in support.GFX_TARGETS
            if name not in ("gfx950", "gfx1250", *["gfx1201"] * (not support.FULL))
        ),
        # The usual audit of these gets the clang 15 behind Debian's hipcc.
        *((22, name) for name in support.GFX_TARGETS if name in ("gfx90a", "gfx1030", "gfx1100")),
    ],
)
def test_other_clangs_build_the_targets_that_they_know_without_a_spill(version, target):
    need_program(f"ld.lld-{version}", f"lld-{version}")
    command = shlex.join([need_program(f"clang++-{version}", f"clang-{version}"), "-Werror"])
    rows = audited("--target", target, *sample(), HIPCXX=command, AITER_LITE_CACHE=own_cache(f"gfx-clang-{version}"))
    assert rows and not any(row["faults"] or row["instructions"]["cvt_fused"] for row in rows)


@pytest.fixture(scope="module")
def hipcc():
    """Variables that choose hipcc. Debian's calls its own clang 15, which is too old, unless it is led to another."""
    program = need_program("hipcc", "hipcc")
    variables = {"HIPCXX": program, "AITER_LITE_CACHE": own_cache("hipcc")}
    if isinstance(probe.ask([program], Tool(targets.parse("gfx942"))), str):
        (folder := Path(own_cache("clang"))).mkdir(exist_ok=True)
        for name in ("clang", "clang++"):
            support.run("ln", "-sf", need_program(f"{name}-22", "clang-22"), folder / f"{name}-15")
        variables["HIP_CLANG_PATH"] = str(folder)
    return variables


def symbols(path, option):
    return set(support.run("nm", "--dynamic", "--format=just-symbols", option, path).stdout.split())


@pytest.mark.parametrize("target", support.GFX_TARGETS)
@pytest.mark.slow
def test_hipcc_builds_a_library_that_needs_only_the_c_library(hipcc, target, tmp_path):
    entry = built(target, **hipcc)
    assert hipcc["HIPCXX"] in [compiler["command"][0] for compiler in entry.metadata["compilers"]]
    shared = {"al_bind_runtime", "al_enter_device", "al_leave_device", "al_preload", "al_status_text"}
    assert symbols(entry.path, "--defined-only") == shared | interface(RMSNORM).keys()
    assert not [name for name in symbols(entry.path, "--undefined-only") if re.search("Py|torch|c10|hip|^_Z", name)]
    needed = re.findall(r"NEEDED.*\[(.*)\]", support.run("readelf", "--dynamic", entry.path).stdout)
    assert all(re.match(r"lib(c|dl|pthread)\.so|ld-linux", name) for name in needed), needed

    assert entry.metadata["code_objects"]
    for code in entry.metadata["code_objects"]:
        (path := tmp_path / "code").write_bytes(entry.payload[code["offset"] :][: code["size"]])
        assert path.read_bytes()[7:9] == bytes([64, 4 if target == "gfx1250" else 3])  # HSA; version 6 or 5
        assert f"amdgcn-amd-amdhsa--{target}".encode() in path.read_bytes()
        assert not symbols(path, "--undefined-only")  # no device library is linked, so none may be needed
        assert b"hidden_hostcall_buffer" not in path.read_bytes()  # HIP launches no such kernel without PCIe atomics


def test_with_the_real_runtime_and_no_gpu_a_launch_fails_clearly(hipcc):
    support.need_module("cffi")
    if support.python("import ctypes; ctypes.CDLL('libamdhip64.so')", check=False).returncode:
        support.missing("needs the HIP runtime: apt-get install libamdhip64-dev")
    built("gfx942", **hipcc)
    code = """if True:
        import pytest, aiter_lite as al
        from hip_stand_in import FakeArray
        from aiter_lite.jit import runtimes, targets

        def call():
            al.rms_norm(FakeArray(2, 64), FakeArray(64), 1e-6, out=FakeArray(2, 64))

        pytest.raises(al.LaunchError, call).match("there is no device hip:0: .*libamdhip64.* sees no GPU")
        # Told that there is a GPU, the module loads and asks the runtime for itself.
        runtimes.runtime("hip")._targets[0] = targets.parse("gfx942")
        pytest.raises(al.LaunchError, call).match("rms_norm: .* for gfx942 failed: (?i:.*device)")
    """
    support.python(code, cwd=Path(__file__).parent, HIP_VISIBLE_DEVICES=-1, AITER_LITE_NO_JIT=1, **hipcc)


def client(path):
    support.need_module("cffi")
    from abi_client import Client

    return Client(HEADER, paths.INCLUDE, path)


def normalise(client, out, input, weight, rows, n, **more):
    layout = {"rank": 2, "shape": [rows, n], "out_strides": [n, 1], "input_strides": [n, 1], "weight_stride": 1}
    return client.call("al_rmsnorm", out=out, input=input, weight=weight, epsilon=1e-6, **layout | more)


def test_cffi_runs_the_cpu_library():
    library = client(built("cpu", next(v for v in RMSNORM.variants() if v["dtype"] == "float16")).path)
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(7, 1001)).astype(np.float16), random.normal(size=1001).astype(np.float16)
    out = np.zeros_like(x)
    addresses = [array.ctypes.data for array in (out, x, weight)]
    assert normalise(library, *addresses, *x.shape) == 0
    assert ulps(out, reference.rms_norm(x, weight, 1e-6).out) <= reference.tolerance(x.dtype)
    assert library.text(normalise(library, *addresses, *x.shape, rank=0)) == "invalid argument"


@scenario("gfx1201", "gfx942:sramecc+:xnack-")
def test_cffi_launches_the_hipcc_library(hip, hipcc):
    library = client(built("gfx942", **hipcc).path)
    addresses, stream = (0x10000, 0x20000, 0x30000), hip.new_stream(1)
    assert "no usable GPU runtime" in library.text(normalise(library, *addresses, 2, 4096))
    library.call("al_bind_runtime", library=ctypes.CDLL("libamdhip64.so")._handle)
    assert library.text(normalise(library, *addresses, 2, 4096)) == "HIP error 209"  # device 0 is another GPU

    saved = library.ffi.new("int*")
    assert library.call("al_enter_device", device=1, saved=saved) == 0
    assert normalise(library, *addresses, 2, 4096, stream=stream) == 0
    library.call("al_leave_device", saved=saved[0])
    (launch,) = hip.launches
    assert (launch.device, launch.stream, hip.thread.device) == (1, stream, 0)
    assert all(struct.pack("Q", address) in launch.arguments[0] for address in addresses)

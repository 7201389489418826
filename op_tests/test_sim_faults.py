"""Faults planted in a copy of the sources, which a call of the real RMSNorm must show on the simulator."""

import re
import shutil
from pathlib import Path

import pytest
import support

import aiter_lite
from aiter_lite.jit import paths

# One row that spans many waves. `start` is 1 for an input that is aligned only to its elements.
CALL = """
import sys, numpy as np, aiter_lite as al
from aiter_lite.reference import rmsnorm
x, weight = np.random.default_rng(0).standard_normal((2, 8200), np.float32)
for arch, start in zip(sys.argv[1::2], map(int, sys.argv[2::2])):
    arrays = x[start : start + 8192], weight[:8192]
    try:
        with al.simulate(arch):
            out = al.rms_norm(*arrays, 1e-6)
        print("right" if np.allclose(out, rmsnorm.rms_norm(*arrays, 1e-6).out, 1e-5, 0) else "wrong")
    except al.LaunchError as error:
        print(error)
"""
LANE = r"rms_norm: .* failed: kernel \w+, block \(\d+, 0\), thread \(\d+, \d+\), lane \d+ of wave \d+: "

# A header of the library, a pattern in it, its replacement, and the outcome on each target.
FAULTS = {
    "none": ("reduce.h", "^", "", {"gfx942": "right"}),
    "dropped barrier": ("reduce.h", r"\bbarrier\(\);", "", {"gfx942": LANE + "(it reads poisoned LDS|an LDS race)"}),
    "divergent barrier": (
        "reduce.h",
        r"\bbarrier\(\);",
        "if (thread_x() >= kWave) return value; barrier();",
        {"gfx942": LANE + r"a divergent barrier: this lane has ended, and others wait at reduce\.h:\d+"},
    ),
    "poisoned LDS": ("reduce.h", "lane < count", "lane <= count", {"gfx942": LANE + "it reads poisoned LDS"}),
    "wave size fixed at 32": (
        "reduce.h",
        r"thread_x\(\) >> shift",
        "thread_x() / 32",
        {"gfx942": LANE + "it reads poisoned LDS", "gfx1201": "right"},
    ),
    "wrong DPP control": ("arch/amd.h", "= 0x141;", "= 0x114;", {"gfx1201": "wrong"}),
    "DPP control of another generation": (
        "arch/amd.h",
        "#if AL_GFX >= 10",
        "#if 0",
        {"gfx1201": LANE + "gfx1201 has no DPP control 0x142"},
    ),
    "store one element past the end": (
        "memory.h",
        r"arch::store\w*\(to, .*;",
        r"\g<0> to[N] = T{};",
        {"gfx942": LANE + "a store of 4 bytes out of bounds, at byte 32768 of out, which spans 32768 bytes"},
    ),
    "load outside an array": (
        "memory.h",
        r"N>>\(from\)",
        "N>>(from + N)",
        {"gfx942": LANE + r"a load of \d+ bytes out of bounds, at byte 32768 of (input|weight)"},
    ),
    "write to a const input": (
        "memory.h",
        r"return \{arch::load",
        r"*const_cast<T*>(from) = T{}; \g<0>",
        {"gfx942": LANE + r"a store of 4 bytes to a const input, at byte \d+ of (input|weight)"},
    ),
    "misaligned vector": (
        "rows.h",
        r"const int alignment = arrays\[i\].alignment",
        "const int alignment = 1",
        {"gfx942": LANE + r"a misaligned access: it needs a multiple of 16 bytes, at byte \d+ of input"},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_planted_fault(tmp_path, fault):
    name, pattern, replacement, outcomes = FAULTS[fault]
    for folder in (Path(aiter_lite.__file__).parent, Path(paths.ROOT, "csrc"), Path(paths.ROOT, "configs")):
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("csrc", "configs"))
    header = tmp_path / "csrc/include/al" / name
    text, count = re.subn(pattern, replacement, header.read_text())
    assert count, f"{name} no longer holds {pattern}: plant this fault anew"
    header.write_text(text)
    calls = [word for arch in outcomes for word in (arch, int(fault == "misaligned vector"))]
    lines = support.python(CALL, *calls, cwd=tmp_path, PYTHONPATH=tmp_path).stdout.splitlines()
    for line, outcome in zip(lines, outcomes.values(), strict=True):
        assert re.match(outcome, line), line

"""The benchmark harness, `bench` and `doctor --selftest`. No test looks at a time but to see that there is one."""

import json

import numpy as np
import pytest
import support
from click.testing import CliRunner

import aiter_lite as al
from aiter_lite import bench
from aiter_lite.arrays.device import CPU
from aiter_lite.bench import harness, rmsnorm, selftest
from aiter_lite.cli import doctor, main
from aiter_lite.jit.config import Config
from aiter_lite.jit.paths import BUILTIN_CONFIG
from aiter_lite.jit.runtimes import visible_gpus


def invoke(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.mark.parametrize("target", ["cpu", *map(str, set(visible_gpus().values()))])
def test_the_report(target):
    done = invoke(
        "bench", "rmsnorm", "--target", target, "--mode", "add", "--mode", "silu-mx*", "--shape", "3x64", "--json"
    )
    results = json.loads(done.stdout)["results"]
    assert [result["mode"] for result in results] == ["add", "silu-mxfp8", "silu-mxfp4"]
    assert [result["bytes"] for result in results] == [4 * 384 + 128, 768 + 192 + 6, 768 + 96 + 6]
    own, ceiling = (results[0]["times"][name] for name in ("aiter_lite", "ceiling"))
    assert own["gb_per_s"] == pytest.approx(results[0]["bytes"] / own["microseconds"] / 1e3)
    assert own["share_of_ceiling"] == pytest.approx(ceiling["microseconds"] / own["microseconds"])


def test_the_table_and_the_plot(tmp_path):
    support.need_module("matplotlib")
    shapes = ["--shape", "2x100", "--shape", "4x128"]
    done = invoke(
        "bench", "rmsnorm", "--target", "cpu", "--mode", "norm-fp8g128", *shapes, "--plot", tmp_path / "a.png"
    )
    assert "4x128" in done.stdout
    assert "2x100" not in done.stdout  # which groups of 128 do not divide
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mode", "nrom"], "did you mean 'norm'"),
        (["--shape", "4,4"], "such as 256x4096"),
        (["--shape", "4x4x4"], "ROWSxHIDDEN"),
        (["--dtype", "int8"], "unknown dtype"),
        (["--target", "sim:gfx942"], "one target that this machine runs"),
    ],
)
def test_bad_options(arguments, message):
    done = invoke("bench", "rmsnorm", *arguments)
    assert (done.exit_code, message in done.output) == (2, True), done.output


@pytest.mark.parametrize("mode", ["norm", "add", "norm-int8", "silu-mxfp4"])
def test_a_wrong_contender_is_not_timed(mode):
    idle = harness.Contender("idle", lambda arrays: lambda: None)
    with pytest.raises(al.AiterLiteError, match="idle is wrong"):
        harness.measure(rmsnorm.FAMILY.workload(mode, (4, 64), "float16"), CPU, [idle])


@pytest.mark.parametrize("past_cache", [0, 1])
def test_the_ceiling_copies(backend, past_cache):
    source = np.random.default_rng(0).integers(0, 256, 64 * 300, np.uint8)
    backend(harness.ceiling_module(CPU).al_copy, to := np.zeros_like(source), source, past_cache)
    np.testing.assert_array_equal(to, source)


def test_the_selftest_covers_every_mode_and_dtype_of_every_family():
    for name in Config(BUILTIN_CONFIG).names():
        family = bench.family(name)
        workloads = list(selftest.workloads(family))
        assert {workload.mode for workload in workloads} == set(family.modes)
        assert {workload.dtype for workload in workloads} == set(family.dtypes)


SMALL_SELFTEST = """import os, time
from aiter_lite.bench import rmsnorm, selftest
selftest.family = lambda name: rmsnorm.FAMILY._replace(awkward_shapes=[(3, 128)], modes=["norm", "add-fp8"])
selftest.preload = lambda name, device: None
"""


@pytest.mark.parametrize(
    ("planted", "lines"),
    [
        (None, ["6 cases, 0 failed"]),
        ("None", ["6 cases, 3 failed", "norm 3x128 bfloat16"]),
        ("(os.write(2, b'Bad access'), os.kill(os.getpid(), 9))", ["stopped at norm 3x128", "Killed: Bad access"]),
        ("1 / 0", ["1 cases, 1 failed", "Failed: ZeroDivisionError"]),
        ("time.sleep(600)", ["no result after 2 s"]),
    ],
)
@pytest.mark.slow
def test_the_selftest_reports_a_fault(monkeypatch, planted, lines):
    fault = f"rmsnorm.rmsnorm.rmsnorm = lambda *arguments: {planted}\n" if planted else ""
    monkeypatch.setattr(selftest, "CHILD", selftest.CHILD.replace("s.run", f"exec({SMALL_SELFTEST + fault!r}); s.run"))
    monkeypatch.setattr(selftest, "SECONDS", 2 if "sleep" in fault else selftest.SECONDS)
    monkeypatch.setattr(doctor, "diagnose", lambda *arguments, survey: [])
    done = invoke("doctor", "--target", "cpu", "--selftest")
    assert done.exit_code == bool(planted)
    assert all(line in done.stdout for line in lines), done.stdout

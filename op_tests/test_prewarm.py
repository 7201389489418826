"""prewarm and bench-build."""

import contextlib
import json
import os
import pty
import shutil
import socket
import subprocess
import sys

import pytest
import support
from tiny import MODULE, tree

import aiter_lite
from aiter_lite.jit import targets

CPU = str(targets.this_cpu())
HELPER = f"call_helper for {targets.host()}"
STEPS = {"step": {"one": {"STEP": 1}, "two": {"STEP": 2}, "three": {"STEP": 3}}}
EVERY_STEP = """
for name in ("one", "two", "three"):
    aiter_lite.load_module("tiny", os.environ["TINY_CONFIG"], variant=name).add(value := np.zeros(1, np.int32))
    print(value[0])"""


def test_check_lists_the_gaps_and_writes_nothing(cold):
    done = cold.cli("prewarm", "--config", cold.config, "--target", "cpu,gfx942", "--check", check=False)
    gaps = {line.split(": ")[1] for line in done.stdout.splitlines() if line.startswith("missing: ")}
    interfaces = {"the interface of tiny", "the interface of call_helper"}
    assert done.returncode == 1 and gaps == {f"tiny for {CPU}", "tiny for gfx942", HELPER, *interfaces}
    assert not cold.cache.exists()


def test_exl3_brings_the_gemm_that_it_uses():
    done = support.cli("prewarm", "exl3", "--check", "--json", check=False)
    report = json.loads(done.stdout)
    assert sum(name.startswith("gemm (float16-dense)") for name in [*report["cached"], *report["missing"]]) == 1


def test_a_warm_prewarm_builds_nothing(warm):
    report = warm.prewarm()
    assert (report["built"], report["cached"], warm.compiled()) == ([], [f"tiny for {CPU}", HELPER], [])
    before = tree(warm.cache)
    assert warm.prewarm("--check") == report and tree(warm.cache) == before


def test_a_gpu_target_brings_its_host_code_for_any_cpu(cold):
    support.need_compiler("gfx942")
    assert cold.prewarm(target="gfx942:sramecc+:xnack-")["built"] == ["tiny for gfx942", HELPER]
    assert "-march" not in cold.log.read_text() and cold.compiled() == ["gpu", "helper", "launcher"]
    assert not cold.prewarm("--check", target="gfx942", PATH="", CXX=None)["missing"]


def test_shards_cover_the_work_once_and_merge_by_copying(cold):
    cold.configure(variants=STEPS)
    reports = [cold.prewarm("--shard", f"{i}/2", AITER_LITE_CACHE=cold.folder / f"shard{i}") for i in (1, 2)]
    built = sorted(name for report in reports for name in report["built"] if name != HELPER)
    assert built == sorted(f"tiny ({name}) for {CPU}" for name in STEPS["step"])
    assert reports[0]["key"] != reports[1]["key"]
    for index in (1, 2):
        shutil.copytree(cold.folder / f"shard{index}", cold.cache, dirs_exist_ok=True)
    assert cold.python(EVERY_STEP, AITER_LITE_NO_JIT=1).stdout.split() == ["1", "2", "3"]


def test_the_key_follows_content_and_needs_no_build(warm):
    def key(target="cpu"):
        return warm.prewarm("--key", target=target, AITER_LITE_CACHE=warm.folder / "none", PATH="", CXX=None)["key"]

    assert (first := key()) == warm.prewarm()["key"]
    assert key("cpu,gfx942") == key("gfx942,cpu") != first
    warm.set_step(2)
    assert key() != first and not (warm.folder / "none").exists()


def test_unsupported_targets_are_skipped_unless_nothing_is_left(warm):
    warm.configure({"amd_only": MODULE | {"targets": ["gfx*"]}})
    assert warm.prewarm()["skipped"] == [f"amd_only for {CPU}"]
    done = warm.cli("prewarm", "amd_only", "--config", warm.config, "--target", "cpu", check=False)
    assert done.returncode == 2 and f"amd_only cannot be built for {CPU}" in done.stderr


def test_one_failure_costs_no_other_entry(warm):
    warm.configure(variants={"step": {"bad": {"STEP": "no_such_name"}, "good": {"STEP": 2}}})
    done = warm.cli("prewarm", "--config", warm.config, "--target", "cpu", check=False, MAX_JOBS=1)
    assert done.returncode == 1 and "tiny (bad)" in done.stderr and "Traceback" not in done.stderr
    assert warm.prewarm("--variant", "g*")["built"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prewarm --shard 0/2", "I from 1 to N, got 0/2"),
        ("prewarm --shard half", "expected I/N"),
        ("prewarm --target gfx", "unknown target 'gfx'"),
        ("prewarm --target=", "expected targets such as"),
        ("prewarm --target=, --check", "expected targets such as"),
        ("prewarm --config= --key", "path is empty"),
        ("prewarm mine --target cpu", "needs its config"),
        ("bench-build --target cpu --plot /", "is a directory"),
        ("bench-build --target cpu --baseline none.json", "cannot read the baseline"),
        ("prewarm rmsnrm --target cpu", "did you mean 'rmsnorm'"),
        ("prewarm --target cpu --variant nope", "no variant matches 'nope'"),
        ("bench-build --target cpu --max-ratio 2", "needs --baseline"),
        ("bench-build --target cpu --baseline /dev/null", "is not a report"),
        ("bench-build --target cpu --plot picture.txt", "--plot"),
    ],
)
def test_bad_arguments(arguments, message):
    done = support.cli(*arguments.split(), check=False)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_prewarm_from_python_follows_gpu_archs(cold, monkeypatch):
    monkeypatch.setenv("AITER_LITE_CACHE", str(cold.cache))
    monkeypatch.setenv("GPU_ARCHS", "gfx942;gfx950")
    assert {"tiny for gfx942", "tiny for gfx950"} < aiter_lite.prewarm(config=cold.config, check=True).missing.keys()
    counts = []
    result = aiter_lite.prewarm("tiny", targets=["cpu"], config=cold.config, progress=lambda *n: counts.append(n))
    assert result.built == [f"tiny for {CPU}", HELPER] and counts[-1] == (6, 6)


def test_a_terminal_gets_a_progress_bar(warm):
    warm.set_step(2)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "aiter_lite", "prewarm", "--config", warm.config, "--target", "cpu"]
    environment = support.environment(**warm.variables, TERM="xterm")
    with subprocess.Popen(command, env=environment, stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # EIO once the child has ended
            while chunk := file.read(4096):
                shown += chunk
    assert b"4/4" in shown and b"1 built" in shown


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
@pytest.mark.slow
def test_ccache_hits_across_caches_and_builds_are_reproducible(cold, target):
    support.need_compiler(target)
    if not shutil.which("ccache"):
        support.missing("needs ccache: apt-get install ccache")
    variables = {"AITER_LITE_LAUNCHER": "ccache", "CCACHE_DIR": cold.folder / "ccache", "CXX": None}
    cold.prewarm(target=target, **variables)
    cold.prewarm(target=target, **variables, AITER_LITE_CACHE=cold.folder / "second")
    counts = dict(map(str.split, support.run("ccache", "--print-stats", **variables).stdout.splitlines()))
    assert int(counts["cache_miss"]) == int(counts["direct_cache_hit"]) + int(counts["preprocessed_cache_hit"]) == 4
    cold.prewarm(target=target, CXX=None, AITER_LITE_CACHE=cold.folder / "plain")
    for other in ("second", "plain"):
        assert (cold.folder / other / cold.entries()[0].relative_to(cold.cache)).read_bytes() == (
            cold.entries()[0].read_bytes()
        )


def test_sccache_hits_across_caches(cold):
    if not shutil.which("sccache"):
        support.missing("needs sccache: apt-get install sccache")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {name: None for name in os.environ if name.startswith("SCCACHE_")}
    variables |= {"SCCACHE_DIR": cold.folder / "sccache", "SCCACHE_SERVER_PORT": port, "SCCACHE_CONF": os.devnull}
    variables |= {"AITER_LITE_LAUNCHER": "sccache", "CXX": None}
    try:
        for name in ("first", "second"):
            assert cold.call(**variables, AITER_LITE_CACHE=cold.folder / name) == 1
        stats = json.loads(support.run("sccache", "--show-stats", "--stats-format=json", **variables).stdout)
    finally:
        support.run("sccache", "--stop-server", check=False, **variables)
    assert sum(stats["stats"]["cache_hits"]["counts"].values()) == 4


def bench(module, *arguments, target="cpu", **options):
    return module.cli("bench-build", "--config", module.config, "--target", target, *arguments, **options)


def test_bench_build_is_cold_and_leaves_the_cache_alone(warm):
    warm.configure(variants={"step": {"one": {}, "two": {"STEP": 2}}})
    before = tree(warm.cache)
    warming = {"AITER_LITE_PREBUILT": warm.cache, "AITER_LITE_NO_JIT": 1, "AITER_LITE_LAUNCHER": "false"}
    first, family = json.loads(bench(warm, "--repeat", 2, "--json", **warming).stdout)["cases"]
    compiled = warm.compiled()
    assert (compiled.count("helper"), compiled.count("kernel")) == (4, 6) and tree(warm.cache) == before
    assert (first["scope"], first["variants"], first["kernels"]) == ("first call", ["one"], 1)
    assert (family["scope"], family["variants"], family["kernels"]) == ("family", ["one", "two"], 2)
    assert sorted(step["unit"] for step in first["steps"]) == sorted(
        ["kernel.cu", "launcher.cpp", "cpu.cpp", "helper.cpp", "link", "link"]
    )
    rows = {(step["unit"], step["variant"], step["kind"]) for step in family["steps"]}
    assert rows > {("kernel.cu", "two", "kernels"), ("cpu.cpp", "shared", "host code"), ("link", "one", "link")}
    assert len(first["wall_runs_s"]) == 2 and first["cpu_s"] > 0 and first["peak_memory_bytes"] > 1e7
    unit, link = first["slowest_chain"]
    assert unit in first["steps"] and (link["unit"], link["module"]) == ("link", unit["module"])


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_bench_build_counts_the_kernels_of_a_code_object(cold, target):
    support.need_compiler(target)
    with open(cold.sources / "kernel.cu", "a") as source:
        source.write(
            "AL_DECLARE_KERNEL(add_step_twice, Params, 64);\nAL_KERNEL(add_step_twice, p) { *p.value += 2; }\n"
        )
    (case,) = json.loads(bench(cold, "--repeat=1", "--only=family", "--json", target=target).stdout)["cases"]
    assert {step["unit"]: step["kernels"] for step in case["steps"] if step["kernels"]} == {"kernel.cu": 2}


@pytest.mark.parametrize(("target", "unit"), [("gfx90a", "axpy.hip"), ("sm_90", "axpy.cu")])
@pytest.mark.slow
def test_bench_build_counts_the_kernels_of_a_vendor_unit(cold, target, unit):
    support.need_compiler(target)
    if target == "gfx90a" and not shutil.which("hipcc"):
        support.missing("needs hipcc: apt-get install hipcc")
    cold.config = support.REPO / "docs/examples/vendor/modules.json"
    (case,) = json.loads(bench(cold, "--repeat=1", "--only=first-call", "--json", target=target).stdout)["cases"]
    assert {step["unit"]: step["kernels"] for step in case["steps"] if step["kind"] == "kernels"} == {unit: 1}


def test_bench_build_compares_with_a_baseline_and_plots(cold):
    support.need_module("matplotlib")
    baseline, picture = cold.folder / "baseline.json", cold.folder / "timeline.svg"

    def against(seconds, *arguments, module="tiny"):
        case = {"module": module, "target": CPU, "scope": "family", "wall_s": seconds}
        baseline.write_text(json.dumps({"cases": [case]}))
        return bench(
            cold, "--repeat=1", "--only=family", "--baseline", baseline, "--max-ratio=1.5", *arguments, check=False
        )

    passed = against(1e6, "--plot", picture)
    assert passed.returncode == 0 and "slowest chain: setup" in passed.stdout and "kernel.cu" in picture.read_text()
    failed = against(1e-6)
    assert failed.returncode == 1 and f"tiny for {CPU}, family" in failed.stderr
    assert "has none of these builds" in against(1, module="other").stderr


def test_the_example_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        support.missing("needs actionlint: micromamba install -c conda-forge actionlint")
    support.run("actionlint", support.REPO / "docs/examples/prewarm.yml")

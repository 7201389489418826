"""aiter-lite audit: what it says of the built-in kernels, and that it tells the truth about kernels made to order."""

import re
import sys

import gpu_modules
import pytest
import support
from gpu_modules import audited

from aiter_lite.jit import paths, targets
from aiter_lite.jit.config import label, module_spec
from aiter_lite.jit.recipe import Recipe
from aiter_lite.jit.selection import chosen_modules

SM_TARGETS = ("sm_80", "sm_90", "sm_100", "sm_120") if support.FULL else ("sm_90",)


def sample(spec, target):
    """Each variant is a build, so a plain run audits one of each module. The targets have different ones."""
    labels, start = [*map(label, spec.variants())], sum(target.encode())
    return {*labels} if support.FULL or spec.name == "exl3" else {labels[start % len(labels)]}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name != "gfx950"))
        for name in (*support.GFX_TARGETS, *SM_TARGETS)
    ],
)
def built_in(request):
    """Every kernel. That the build succeeds shows that it gave no warning."""
    options, strict = ["--target", request.param], gpu_modules.strict(request.param)
    return [
        row
        for spec in chosen_modules((), None)
        for row in audited(
            spec.name, *options, *(f"--variant={name}" for name in sample(spec, request.param)), **strict
        )
    ]


def test_no_built_in_kernel_spills_or_uses_scratch(built_in):
    target = targets.parse(built_in[0]["target"])
    specs = [spec for spec in chosen_modules((), None) if spec.supports(target)]
    assert {(row["module"], row["variant"]) for row in built_in} == {
        (spec.name, name) for spec in specs for name in sample(spec, str(target))
    }
    assert [row for row in built_in if row["spills"] or row["scratch"] or row["dynamic_stack"]] == []


def test_exl3_has_matrix_instructions_in_its_matrix_path_alone(built_in):
    counts = {row["name"].rpartition("_")[2]: row["instructions"] for row in built_in if "exl3_" in row["name"]}
    if built_in[0]["target"] == "gfx1030":
        assert counts["portable"]["dot"] and "few" not in counts
    else:
        assert counts["few"]["matrix"] and counts["many"]["matrix"]
    assert not counts["portable"]["matrix"]


def test_attention_multiplies_with_matrix_or_dot_instructions(built_in):
    rows = [row for row in built_in if re.search("attention_(narrow|wide|warpgroups)", row["name"])]
    assert rows
    for row in rows:
        counts, name = row["instructions"], f"{row['name']} {row['variant']}"
        if re.match("gfx1[01]", row["target"]):
            assert counts["dot"] or (row["target"], row["variant"][:14]) == ("gfx1030", "bfloat16-dense"), name
        else:
            assert counts["matrix"], name


def test_fast_paths_hold_their_instructions(built_in):
    for row in (row for row in built_in if row["module"] != "attention"):
        counts, name = row["instructions"], f"{row['name']} {row['variant']}"
        quantises = re.search("quant|int8|int4|fp8|fp4|float8|float4", name)
        narrow = re.search("strided|staged|prepare|experts|general|exl3_cut|exl3_decode|int4_repack", name)
        assert counts["load128"] or narrow, name
        assert counts["divide"] == 0 or quantises, name
        if row["target"].startswith("gfx"):
            assert counts["ds_bpermute"] == 0, name
            assert counts["dpp"] or "norm" not in name, name
        if "bfloat16" in row["variant"] and row["target"] in ("gfx950", "gfx1250", *SM_TARGETS):
            assert counts["cvt_bf16"] or quantises or re.search("route|sort|count|float32|prepare.*w8a8", name), name
        if engine := re.search(r"skinny_gemm_[a-z_]+_([01])_", name):
            halves = row["variant"].startswith("float16") or "w8a8" in name
            has_dot = re.match(r"gfx(9|1[01]|120)" if halves else r"gfx(950|11|120)", row["target"])
            assert counts["matrix"] if engine[1] == "1" else counts["dot"] or not has_dot or "float32" in name, name


def test_the_norms_hold_their_converts_and_wide_stores(built_in):
    for row in (row for row in built_in if row["module"] == "rmsnorm"):
        counts, target, name = row["instructions"], row["target"], f"{row['name']} {row['variant']}"
        quantises = "quant" in row["variant"]
        has_fp8 = target in ("gfx942", "gfx950", "gfx1201", "gfx1250", "sm_90", "sm_100", "sm_120")
        has_bf16 = target in ("gfx950", "gfx1250", *SM_TARGETS)
        assert bool(counts["cvt_fp8"]) == (quantises and has_fp8), name
        assert bool(counts["cvt_fp4"]) == (quantises and target in ("gfx950", "gfx1250")), name
        assert bool(counts["cvt_bf16"]) == ("bfloat16" in row["variant"] and has_bf16), name
        assert counts["store128"] or "strided" in name, name
        assert counts["dpp" if target.startswith("gfx") else "shuffle"] and not counts["divide"], name


def test_no_multiply_is_fused_with_a_convert(built_in):
    """On the GPU it would turn -0 into +0, which the simulator cannot show."""
    assert [row["name"] for row in built_in if row["instructions"].get("cvt_fused")] == []


def module_of(folder, bodies, threads=lambda name: 1024):
    """A kernel for each body, which sees `float* x` and the lane's number `i`."""
    source = "#include <al/kernel.h>\nstruct P { float* x; };\n"
    source += "#define VEC(T, n, at) (*(T __attribute__((ext_vector_type(n)))*)(x + at))\n"
    source += "#define HALVES(n) (_Float16 __attribute__((ext_vector_type(n))))(i)\n"
    for name, body in bodies.items():
        source += f"AL_DECLARE_KERNEL({name}, P, {threads(name)});\n"
        source += f"AL_KERNEL({name}, p) {{ float* x = p.x; const int i = al::thread_x(); {body} }}\n"
    return gpu_modules.write(folder, {"kernels.cu": source, "run.cpp": "al_status run() { return AL_OK; }"})


def by_name(config, target, **options):
    support.need_compiler(target)
    rows = audited("--config", config, "--target", target, **options)
    return {row["name"].removeprefix("al_kernel_"): row for row in rows}


SPILL = """volatile float* v = x + i; float a[160];
AL_UNROLL for (int k = 0; k < 160; ++k) a[k] = v[k];
AL_UNROLL for (int k = 0; k < 160; ++k) v[k] = a[159 - k];"""
SCRATCH = "float a[512]; for (int k = 0; k < 512; ++k) a[k] = x[i + k]; x[i] = a[int(x[0])];"


@pytest.mark.parametrize("target", ["gfx942", "gfx1150", "sm_90"])
@pytest.mark.slow
def test_a_spill_or_scratch_fails_the_audit(tmp_path, target):
    bodies = {"spill": SPILL, "roomy": SPILL, "scratch": SCRATCH}
    config = module_of(tmp_path, bodies, lambda name: 1024 if name == "spill" else 256)
    rows = by_name(config, target, status=1)
    assert rows["spill"]["spills"] > 0 and rows["spill"]["scratch"] > 0
    assert rows["scratch"]["scratch"] >= 2048
    assert rows["roomy"]["vgprs"] >= 160 and rows["roomy"]["faults"] == [] and rows["roomy"]["max_threads"] == 256

    done = support.cli("audit", "--config", config, "--target", target, check=False)
    assert done.returncode == 1 and re.search(rf"al_kernel_roomy +{rows['roomy']['vgprs']} ", done.stdout)
    assert re.search(rf"al_kernel_spill in m for {target}: \d+ spills, \d+ bytes of scratch", done.stderr)
    assert "al_kernel_scratch" in done.stderr and "roomy" not in done.stderr


@pytest.mark.parametrize("target", support.GFX_TARGETS)
def test_a_narrowed_product_is_never_fused(tmp_path, target):
    """A value that the whole wave shares takes another way through the compiler."""
    bodies = {
        f"{kind}_{at}": f"((al::{kind}*)x)[i] = al::from_float<al::{kind}>(x[{at}] * x[{at} + 1]);"
        for kind in ("f16", "bf16")
        for at in ("i", "0")
    }
    rows = by_name(module_of(tmp_path, bodies), target)
    assert {name: row["instructions"]["cvt_fused"] for name, row in rows.items()} == dict.fromkeys(bodies, 0)


INT = "((int*)x)[i]"
AMD = {
    "load128": "auto v = VEC(float, 4, 4 * i); x[i] = v[0] * v[1] * v[2] * v[3];",
    "store128": "VEC(float, 4, 4 * i) = float(i);",
    "dpp": f"{INT} = __builtin_amdgcn_update_dpp(0, i, 0x140, 15, 15, true);",
    "ds_bpermute": f"{INT} = __builtin_amdgcn_ds_bpermute({INT}, i);",
    "dot": "x[i] = __builtin_amdgcn_fdot2(HALVES(2), HALVES(2), 0, false);",
    "divide": "x[i] /= x[0];",
    "cvt_fused": "((_Float16*)x)[i] = x[i] * x[i + 1];",
    "cvt_fp8": f"{INT} = __builtin_amdgcn_cvt_pk_fp8_f32(x[i], 1, 0, false);",
}
ONE_EACH = {
    "gfx950": AMD
    | {
        "matrix": "x[i] = __builtin_amdgcn_mfma_f32_16x16x16f16(HALVES(4), HALVES(4), {}, 0, 0, 0)[0];",
        "cvt_bf16": "((__bf16*)x)[i] = __bf16(x[i]);",
        "cvt_fp4": f"{INT} = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, x[i], 1, 1, 0);",
    },
    "gfx1201": AMD
    | {"matrix": "x[i] = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(HALVES(8), HALVES(8), {})[0];"},
    "sm_90": {
        "load128": "float4 v = ((float4*)x)[i]; x[i] = v.x * v.y * v.z * v.w;",
        "store128": "((float4*)x)[i] = make_float4(i, 1, 2, 3);",
        "shuffle": "x[i] = __shfl_xor_sync(~0u, x[i], 1);",
        "dot": f"{INT} = __dp4a({INT}, i, 0);",
        "matrix": """int a, b; asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%2}, {%2}, {%2,%2};"
                                   : "=r"(a), "=r"(b) : "r"(i)); x[i] = a + b;""",
        "divide": "x[i] /= x[0];",
        "cvt_bf16": f'asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"({INT}) : "f"(x[i]));',
        "cvt_fp8": 'asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(((short*)x)[i]) : "f"(x[i]));',
    },
}


@pytest.mark.parametrize("target", ONE_EACH)
def test_each_kind_of_instruction_is_counted_and_nothing_else(tmp_path, target):
    rows = by_name(module_of(tmp_path, {f"k_{kind}": body for kind, body in ONE_EACH[target].items()}), target)
    counted = {name[2:]: {kind: n for kind, n in row["instructions"].items() if n} for name, row in rows.items()}
    assert counted == {kind: {kind: 1} for kind in ONE_EACH[target]}


@pytest.mark.parametrize("target", support.GFX_TARGETS)
def test_resources_and_occupancy_agree_with_clang(tmp_path, target):
    bodies = {f"v{n}_256": f'x[i] = 0; asm volatile("" ::: "v{n - 1}");' for n in (64, 65, 96, 97, 121, 169, 241)}
    bodies |= {f"s{n}_256": f'x[i] = 0; asm volatile("" ::: "s{n - 1}");' for n in (80, 100)}
    bodies |= {
        f"lds{kib}_{threads}": f"AL_SHARED float s[{kib << 8}]; s[i] = x[i]; al::barrier(); x[i] = s[i ^ 1];"
        for kib in (4, 20, 64)
        for threads in (64, 256, 1024)  # clang weighs only the least and the most, which is enough for a power of two
    }
    config = module_of(tmp_path, bodies, lambda name: name.split("_")[1])
    clang = gpu_modules.need_program("clang++-22", "clang-22")  # older ones misjudge what LDS allows
    rows = by_name(config, target, HIPCXX=clang)

    unit = Recipe(module_spec("m", config), {}, targets.parse(target)).units[0]
    remarks = support.run(
        clang,
        *unit.flags,
        *(f"-D{name}={value}" for name, value in unit.defines.items()),
        *(f"-I{paths.INCLUDE}", "-Rpass-analysis=kernel-resource-usage", "kernels.cu"),
        cwd=tmp_path,
    ).stderr
    fields = {"vgprs": " VGPRs", "sgprs": "SGPRs", "lds": "LDS Size .*", "occupancy": "Occupancy .*"}
    expected = {
        name: {field: int(re.search(rf"{heading}: (\d+)", text)[1]) for field, heading in fields.items()}
        for name, text in re.findall(r"Function Name: al_kernel_(\w+)(.*?LDS Size[^\n]*)", remarks, re.S)
    }
    assert {name: {field: row[field] for field in fields} for name, row in rows.items()} == expected
    assert len({row["occupancy"] for row in rows.values()}) > 4


VENDOR = """#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif
__global__ void %s(float* x) { const int i = threadIdx.x; %s }
"""


@pytest.mark.parametrize("target", ["gfx90a", "sm_90"])
@pytest.mark.slow
def test_the_fat_binary_of_each_vendor_unit_is_read(tmp_path, target):
    support.need_compiler(target, vendor=True)
    files = {
        "first.hip": VENDOR % ("divides", "x[i] /= x[0];") + "al_status run() { return AL_OK; }",
        "second.hip": VENDOR % ("indexes", SCRATCH),
    }
    rows = by_name(gpu_modules.write(tmp_path, files), target, status=1)
    assert rows.keys() == {"_Z7dividesPf", "_Z7indexesPf"}
    assert rows["_Z7dividesPf"]["instructions"]["divide"] == 1 and not rows["_Z7dividesPf"]["faults"]
    assert rows["_Z7indexesPf"]["scratch"] >= 2048


def test_a_disassembler_that_is_absent_or_too_old_is_named(tmp_path, monkeypatch):
    support.need_module("elftools", "pyelftools")
    from aiter_lite.audit import AuditError, amd, nvidia

    for variable in ("PATH", "ROCM_PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(AuditError, match="pip install nvidia-cuda-cuobjdump"):
        nvidia.kernels(tmp_path, targets.parse("sm_90"), [])
    with pytest.raises(AuditError, match="apt-get install llvm"):
        amd.kernels(tmp_path, targets.parse("gfx950"), [])
    (tmp_path / "llvm-objdump").write_text("#!/bin/sh\nprintf '0 <k>:\\n\\t.long 0xd2680000\\n'\n")
    (tmp_path / "llvm-objdump").chmod(0o755)
    with pytest.raises(AuditError, match="does not know some of its instructions"):
        amd.kernels(tmp_path, targets.parse("gfx950"), [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "cpu"], "audit reads GPU code"),
        (["--target", "gfx942", "--variant", "float64"], "no variant matches 'float64'"),
        (["--target", "gfx942"], "AITER_LITE_NO_JIT"),
    ],
)
def test_an_audit_of_nothing_does_not_pass(tmp_path, arguments, message):
    done = support.cli("audit", *arguments, check=False, AITER_LITE_NO_JIT=1, AITER_LITE_CACHE=tmp_path)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr

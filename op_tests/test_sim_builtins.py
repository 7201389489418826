"""The simulator's builtins, against values worked out from AMD's ISA manuals."""

import backends
import ml_dtypes
import numpy as np
import pytest
import support
import test_quantize
from amd_probe import CONFIG, probe

import aiter_lite as al

OLD, INF, NAN = 7, np.inf, np.nan


def lanes(case, *operands, arch="gfx950", active=64):
    """The lane whose value each lane got, or "old", or "zero"."""
    count = 64 if arch.startswith("gfx9") else 32
    out = probe(case, np.zeros(count, np.uint32), np.array(operands, np.uint32), active, threads=count, arch=arch)
    return [{OLD: "old", 0: "zero"}.get(value, value - 100) for value in out[:active].tolist()]


def dpp(control, row_mask=15, bank_mask=15, bound_ctrl=0, **options):
    return lanes("Dpp", control, row_mask, bank_mask, bound_ctrl, **options)


def each_lane(case, rows, a=0, arch="gfx950", dtype=np.float32):
    rows = np.array(rows, dtype).reshape(len(rows), -1)
    operands = np.pad(rows.view(np.uint32), [(0, 0), (0, 9 - rows.shape[1])])
    return probe(case, np.zeros(len(rows), np.uint32), operands, a, blocks=len(rows), arch=arch)


def bits(values):
    return np.array(values, np.float32).view(np.uint32).tolist()


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
@pytest.mark.parametrize(
    ("control", "second_row"),
    [
        (0x1B, [19, 18, 17, 16, 23, 22, 21, 20, 27, 26, 25, 24, 31, 30, 29, 28]),  # quad_perm:[3,2,1,0]
        (0x09, [17, 18, 16, 16, 21, 22, 20, 20, 25, 26, 24, 24, 29, 30, 28, 28]),  # quad_perm:[1,2,0,0]
        (0x103, [*range(19, 32), "old", "old", "old"]),  # row_shl:3
        (0x112, ["old", "old", *range(16, 30)]),  # row_shr:2
        (0x123, [29, 30, 31, *range(16, 29)]),  # row_ror:3
        (0x140, [*range(31, 15, -1)]),  # row_mirror
        (0x141, [*range(23, 15, -1), *range(31, 23, -1)]),  # row_half_mirror
        (0x155, [21] * 16),  # row_newbcast:5 or row_share:5
    ],
)
def test_dpp_within_a_row(arch, control, second_row):
    assert dpp(control, arch=arch)[16:32] == second_row


def test_dpp_of_one_generation():
    assert dpp(0x130) == [*range(1, 64), "old"]
    assert dpp(0x134) == [*range(1, 64), 0]
    assert dpp(0x138) == ["old", *range(63)]
    assert dpp(0x13C) == [63, *range(63)]
    assert dpp(0x142) == ["old"] * 16 + [15] * 16 + [31] * 16 + [47] * 16
    assert dpp(0x143) == ["old"] * 32 + [31] * 32
    assert dpp(0x165, arch="gfx1201")[16:24] == [21, 20, 23, 22, 17, 16, 19, 18]


@pytest.mark.parametrize(
    ("arch", "controls"), [("gfx950", [0x100, 0x110, 0x131, 0x144, 0x161]), ("gfx1201", [0x130, 0x13C, 0x142, 0x143])]
)
def test_a_dpp_control_that_the_gpu_lacks(arch, controls):
    for control in controls:
        with pytest.raises(al.LaunchError, match=f"{arch} has no DPP control {control:#x}"):
            dpp(control, arch=arch)


def test_dpp_masks_and_bound_ctrl():
    def row(first):
        return ["old", first, first + 1, first + 2, *["old"] * 8, *range(first + 11, first + 15)]

    assert lanes("DppMasked") == row(0) + ["old"] * 16 + row(32) + ["old"] * 16
    assert dpp(0x111, row_mask=2, bound_ctrl=1)[:18] == ["old"] * 16 + ["zero", 16]
    assert dpp(0x101, active=3) == [1, 2, "old"]
    assert dpp(0x101, active=3, bound_ctrl=1) == [1, 2, "zero"]


def test_permlanex16():
    assert lanes("Permlane", 0x76543210, 0xFEDCBA98, arch="gfx1201") == [*range(16, 32), *range(16)]
    assert lanes("Permlane", 0x000000F2, 0x30000000, arch="gfx1201")[:18] == [18, 31, *[16] * 13, 19, 2, 15]
    assert lanes("Permlane", 0, 0, arch="gfx1201", active=2) == ["old", "old"]


def test_readlane():
    assert lanes("Readlane", 45) == [45] * 64
    assert lanes("Readlane", 45, arch="gfx1201") == [13] * 32
    with pytest.raises(al.LaunchError, match="readlane of inactive lane 45"):
        lanes("Readlane", 45, active=40)


def test_mbcnt():
    out = probe("Mbcnt", np.zeros(64, np.uint32), np.array([0x80000005, 0x6], np.uint32), 64, threads=64)
    assert (out - 1000).tolist() == [0, 1, 1] + [2] * 29 + [3, 3, 4] + [5] * 29


def test_rsq_and_rcp_flush_subnormals():
    tiny = 2.0**-127
    assert each_lane("Rsq", [4, 0.0, -0.0, INF, tiny, -tiny]).tolist() == bits([0.5, INF, -INF, 0, INF, -INF])
    assert np.isnan(each_lane("Rsq", [-1, -INF, NAN]).view(np.float32)).all()
    values, expected = [-INF, -2, -0.0, 0.0, INF, tiny, -(2.0**127), 2.0**126], [-0.0, -0.5, -INF, INF, 0, INF, -0.0]
    assert each_lane("Rcp", values).tolist() == bits([*expected, 2.0**-126])


def test_exp2_flushes_subnormals():
    assert each_lane("Exp2", [3, -126, -127, -INF, 128]).tolist() == bits([8, 2.0**-126, 0, 0, INF])


def test_fmed3_takes_the_least_if_there_is_a_nan():
    rows = [(1, 2, 3), (3, 1, 2), (2, 3, 1), (INF, -448, 448), (-0.0, -448, 448), (NAN, -448, 448), (5, NAN, 4)]
    assert each_lane("Med3", rows).tolist() == bits([2, 2, 2, 448, -0.0, -448, 4])


def test_perm():
    selectors = [0x03020100, 0x07060504, 0x00070304, 0x0B0A0908, 0xFF0D0C01]
    out = each_lane("Perm", [(0x7766D544, 0xB3221100, selector) for selector in selectors], dtype=np.uint32)
    assert out.tolist() == [0xB3221100, 0x7766D544, 0x0077B344, 0x00FFFF00, 0xFFFF0011]


def test_sad_u8():
    assert each_lane("Sad", [(0xFF801001, 0, 7), (0x01FF0510, 0x03001005, 0)], dtype=np.uint32).tolist() == [407, 279]


def on_and_between(dtype, count):
    """Every non-negative value of a format, each tie, the floats beside each tie, and their negatives."""
    values = np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    positive = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(INF))])
    return np.concatenate([positive, -positive])


FP8_OCP = {1: 0x38, -0.0: 0x80, 2.0**-9: 1, 240: 0x77, -448: 0xFE, 449: 0x7F, -1e9: 0xFF, INF: 0x7F, NAN: 0x7F}
FP8_FNUZ = {1: 0x40, -0.0: 0, -1e-9: 0, 2.0**-10: 1, -240: 0xFF, 241: 0x80, -1e9: 0x80, INF: 0x80, NAN: 0x80}


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "gfx1250"])
def test_cvt_pk_fp8(arch):
    fnuz = arch == "gfx942"
    worked, dtype = (FP8_FNUZ, ml_dtypes.float8_e4m3fnuz) if fnuz else (FP8_OCP, ml_dtypes.float8_e4m3fn)
    out = each_lane("Fp8", [(0, value) for value in worked], arch=arch)
    assert out.tolist() == [0x12340000 | code << 8 for code in worked.values()]
    assert each_lane("Fp8", [(1, 0)], 1, arch)[0] == worked[1] << 16 | 0x5678
    values = on_and_between(dtype, 128 if fnuz else 127)
    np.testing.assert_array_equal(each_lane("Fp8", values, arch=arch) & 255, values.astype(dtype).view(np.uint8))


def test_cvt_scalef32_pk_fp4():
    worked = {
        (1, -6, 1): 0xF2,
        (12, 1, 4): 0x05,  # it divides by the scale; 0.25 is a tie
        (12, 3, -7.9): 0x25,  # whose sign and mantissa are ignored
        (100, -INF, 1): 0xF7,
        (NAN, -0.0, 1): 0x87,
        (2.0**-126, 0, 0): 0x04,  # an exponent field of zero is 2^-127
    }
    assert each_lane("Fp4", list(worked)).tolist() == [0x12345600 | byte for byte in worked.values()]
    assert each_lane("Fp4", [(1, -6, 1)], 1)[0] == 0x12F25678
    values = on_and_between(ml_dtypes.float4_e2m1fn, 8)
    out = each_lane("Fp4", [(value / 8, 0, 0.125) for value in values])
    np.testing.assert_array_equal(out & 255, values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


def test_cvt_scalef32_pk8_fp4():
    rows = [(0, 1, 2, 3, 4, 6, 8, -12, 2), (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, INF, 1)]
    assert each_lane("Fp4x8", rows, arch="gfx1250").tolist() == [0xF6543210, 0x76644220]
    for scale in (3, 0, -1):
        with pytest.raises(al.LaunchError, match=f"needs a power of two .* got {scale}"):
            each_lane("Fp4x8", [(*[1] * 8, scale)], arch="gfx1250")


@pytest.mark.parametrize("out_dtype", [test_quantize.FN, test_quantize.FNUZ, test_quantize.FP4])
@pytest.mark.parametrize("arch", ["gfx942", "gfx1250"])
@pytest.mark.slow
def test_the_converts_that_the_usual_targets_do_not_take(arch, out_dtype):
    """Between them these two do each format both in hardware and in software."""
    test_quantize.test_converts_equal_ml_dtypes(backends.Simulated(arch), out_dtype, ml_dtypes.bfloat16)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_the_gpu_compiler_takes_the_same_calls(arch):
    support.need_compiler(arch)
    support.cli("prewarm", "amd", "--config", CONFIG, "--target", arch)

"""gemm's cost model, and the tuner's choice of tiles, with no GPU."""

from typing import NamedTuple

import numpy as np
import pytest
import support

from aiter_lite.jit import targets, tuning
from aiter_lite.jit.config import module_spec
from aiter_lite.jit.recipe import Recipe
from aiter_lite.ops.linear import SPLIT_BYTES
from aiter_lite.tuner import gemm

DENSE = {"dtype": "bfloat16", "weight": "dense"}


class Choice(NamedTuple):
    case: int
    width: int
    blocks: int
    split_sets: int
    sharers: int
    partial_bytes: int


@pytest.fixture(scope="module", params=[("sm_90", 132), ("gfx942", 304)], ids=lambda each: each[0])
def choose(request, tmp_path_factory):
    (target, units), program = request.param, tmp_path_factory.mktemp("choice") / "probe"
    (defines,) = (
        unit.defines
        for unit in Recipe(module_spec("gemm"), DENSE, targets.parse(target)).units
        if "AL_ROWS" in unit.defines
    )
    flags = [*(f"-D{name}={value}" for name, value in defines.items()), "-Icsrc/include", "-Icsrc/kernels/gemm"]
    support.run("c++", "-std=c++17", *flags, "op_tests/probes/gemm_choice.cpp", "-o", program, cwd=support.REPO)

    def run(*shape, workspace=SPLIT_BYTES):
        return Choice(*map(int, support.run(program, *shape, units, workspace).stdout.split()))

    run.units = units
    return run


def test_few_long_tiles_are_split_to_fill_the_gpu(choose):
    split, whole = choose(32, 512, 32768), choose(32, 512, 32768, workspace=0)
    assert split.width == {132: 64, 304: 32}[choose.units]
    assert split.sharers > split.split_sets > 0 and split.blocks > choose.units * 0.7
    assert whole.split_sets == 0 and whole.blocks <= 8


def test_a_short_k_is_not_worth_splitting(choose):
    assert choose(32, 512, 128).split_sets == choose(4096, 4224, 128).split_sets == 0


def test_a_nearly_empty_last_round_is_split(choose):
    chosen = choose(32, 128 * (choose.units + 3), 1 << 20)
    assert chosen.split_sets > 0 or chosen.blocks > 0.7 * choose.units


def test_partial_sums_fit_the_workspace(choose):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape, workspace = (2 ** rng.uniform(4, 14, 3)).astype(int) // 8 * 8, int(2 ** rng.uniform(14, 26))
        chosen = choose(*shape, workspace=workspace)
        assert chosen.partial_bytes <= workspace and 0 < chosen.blocks <= 2 * choose.units, shape


def test_rows_that_are_not_aligned_take_the_general_tile(choose):
    assert choose(64, 64, 63).case == 1 and choose(64, 64, 64).case in (0, 2)


@pytest.mark.parametrize("target", [*targets.TESTED_GFX, "gfx906", "sm_80", "sm_90", "sm_120"])
def test_every_shape_has_a_row(target):
    for variant in module_spec("gemm").variants():
        rows = tuning.reachable(module_spec("gemm"), variant, targets.parse(target))
        assert all(any(row.covers(case, (tuning.UNBOUNDED,) * 3) for row in rows) for case in (0, 1))


def test_the_tuner_keeps_the_tiles_that_are_missed():
    times = np.array([[1, 2, 1.0005, 3], [np.inf, 1, 3, 1.2], [2, 1.1, 3, 1]])
    assert gemm.few_tiles(times, 4) == [0, 1, 3] and gemm.few_tiles(times, 2) == [0, 1]

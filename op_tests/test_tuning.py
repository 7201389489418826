"""Launch rows: which are followed and built, what a bad file says, and how the tuner makes them."""

import json
import math
from pathlib import Path

import gpu_backend
import numpy as np
import pytest
import support
from layouts import normal
from products import BF16, check, make

import aiter_lite as al
from aiter_lite.jit import paths, targets, tuning
from aiter_lite.jit.config import Config
from aiter_lite.jit.recipe import Recipe
from aiter_lite.reference import linear as reference
from aiter_lite.tuner import gemm, rows, trials
from aiter_lite.tuner.skinny_gemm import Choice, Launch, Tile, fit_rows

DENSE = {"dtype": "bfloat16", "weight": "dense"}
ROW = {"tile": Tile(0, 2, 8, 2, 2, 256)._asdict(), "launch": Launch(2, 2, 0)._asdict()}


def fresh_spec():
    return Config(paths.BUILTIN_CONFIG).module("skinny_gemm")


@pytest.fixture
def own_rows(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path))

    def write(arch, *listed, **top):
        (tmp_path / f"{arch}.json").write_text(json.dumps({"version": 1, "modules": {"skinny_gemm": listed}} | top))

    return write


def built_tiles(target, variant=DENSE):
    units = Recipe(fresh_spec(), variant, targets.parse(target)).units
    return [unit.defines["AL_TILE_NAME"] for unit in units if "AL_TILE_NAME" in unit.defines]


def chosen(target, shape, variant=DENSE, case=0):
    return next(
        row for row in tuning.reachable(fresh_spec(), variant, targets.parse(target)) if row.covers(case, shape)
    )


@pytest.mark.parametrize("target", [*targets.TESTED_GFX, "gfx906", "sm_80", "sm_90", "sm_120"])
def test_every_shape_has_a_row(target):
    for variant in fresh_spec().variants():
        for case in (0, 2) if variant["weight"] == "int4" else (0,):
            assert chosen(target, (tuning.UNBOUNDED,) * 3, variant, case)


def test_the_published_rows_are_marked_and_followed():
    for arch, shape, (ytile, unrl, a_chunk) in [
        ("gfx1151", (1, 4096, 4096), (1, 4, 16)),
        ("gfx1151", (4, 4096, 768), (2, 4, 8)),
        ("gfx1150", (5, 4096, 4096), (2, 1, 16)),
        ("gfx1150", (1, 512, 4096), (1, 2, 16)),
    ]:
        assert chosen(arch, shape).tile[2:5] == (ytile, unrl, a_chunk // 8)
        listed = json.loads(Path(paths.ROOT, "configs/tuning", f"{arch}.json").read_text())["modules"]["skinny_gemm"]
        assert all(row["source"].startswith("published") for row in listed)


def test_only_tiles_that_a_shape_can_reach_are_built(own_rows):
    before, other = built_tiles("gfx942"), built_tiles("gfx950")
    shadowed = ROW | {"up_to": {"tokens": 1}, "tile": ROW["tile"] | {"unroll": 8}}
    own_rows("gfx942", ROW | {"when": {"weight": ["dense"]}}, shadowed | {"when": {"weight": ["dense"]}})
    assert built_tiles("gfx942") == [
        "skinny_gemm_plain_0_2_8_2_2_256",
        *(name for name in before if "plain" not in name),
    ]
    assert built_tiles("gfx950") == other and built_tiles("cpu") == []
    assert not any("_8_2_2_" in name for name in built_tiles("gfx942", DENSE | {"weight": "int4"}))


CALL = """import ml_dtypes, numpy as np, aiter_lite as al
with al.simulate("gfx950"):
    print(al.linear(np.ones((3, 64), ml_dtypes.bfloat16), np.ones((5, 64), ml_dtypes.bfloat16)).sum(dtype=float))"""


def test_prewarm_follows_a_users_rows(own_rows, tmp_path):
    own_rows("default", ROW | {"targets": ["gfx95*"]})
    cache = {"AITER_LITE_CACHE": tmp_path / "cache"}
    support.cli("prewarm", "skinny_gemm", "--target", "sim:gfx950", "--variant", "bfloat16-dense", **cache)
    assert support.python(CALL, AITER_LITE_NO_JIT=1, **cache).stdout == "960.0\n"
    missed = support.python(CALL, check=False, AITER_LITE_NO_JIT=1, AITER_LITE_TUNING=None, **cache)
    assert "other flags or launch rows" in missed.stderr


@pytest.mark.parametrize(
    ("row", "top", "message"),
    [
        (ROW, {"version": 2}, "version: this release reads format version 1, not 2"),
        (ROW, {"modules": []}, "modules: expected an object"),
        (7, {}, r"skinny_gemm\[0\]: expected an object, got 7"),
        ({"tile": ROW["tile"]}, {}, "'launch' is missing"),
        (ROW | {"upto": {}}, {}, "unknown key 'upto'; did you mean 'up_to'"),
        (ROW | {"up_to": {"k": "1); int x("}}, {}, r"up_to\.k: expected a positive integer"),
        (ROW | {"tile": ROW["tile"] | {"rows": 3}}, {}, r"tile\.rows: expected one of 1, 2, 4"),
        (ROW | {"tile": ROW["tile"] | {"matrix": True}}, {}, r"tile\.matrix: expected one of 0, 1, got True"),
        (ROW | {"when": {"weight": ["int8"]}}, {}, r"when\.weight: expected one of dense"),
        (ROW | {"case": "gelu"}, {}, "case: expected one of plain"),
        (ROW | {"targets": "gfx942"}, {}, "targets: expected a list of strings"),
    ],
)
def test_a_bad_file_is_named_with_the_place(own_rows, row, top, message):
    own_rows("gfx942", row, **top)
    with pytest.raises(al.ConfigError, match=rf"gfx942\.json: .*{message}"):
        built_tiles("gfx942")


def test_a_field_may_have_a_range(own_rows):
    tile = gemm.Tile(64, 64, 32, 32, 64, 1, 1)._asdict()
    own_rows("gfx942", modules={"gemm": [{"tile": tile, "launch": {"columns_ns": 0, "tile_ns": 5}}]})
    with pytest.raises(al.ConfigError, match="columns_ns: expected an integer from 1 to 1000000, got 0"):
        Recipe(Config(paths.BUILTIN_CONFIG).module("gemm"), DENSE, targets.parse("gfx942"))


def test_a_folder_that_is_not_there_is_not_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "absent"))
    with pytest.raises(al.ConfigError, match="AITER_LITE_TUNING must name a folder"):
        built_tiles("gfx942")


@pytest.mark.parametrize(("arch", "kind"), [("gfx1151", "dense"), ("gfx942", "fp8-block"), ("gfx1030", "int4-128")])
@pytest.mark.slow
def test_tiles_that_the_usual_targets_do_not_reach(arch, kind):
    """wvSplitK's rows with K % 16 != 0; e4m3fn weights, untouched, on fnuz hardware; and a GPU with no matrix unit."""
    rng = np.random.default_rng(1)
    for tokens, k in (1, 1000), (5, 2888), (9, 2880):
        k += -k % 16 * (kind == "fp8-block")
        (weight, exact), x = make(rng, kind, 19, k), normal(rng, (tokens, k), BF16)
        if kind == "fp8-block":
            weight.data.view(np.uint8)[0, 0], weight.data.view(np.uint8)[1, 0] = 0x80, 0xFF
            weight.data.flags.writeable, exact[0, 0], exact[1, 0] = False, 0, np.nan
        with al.simulate(arch):
            check(al.linear(x, weight), reference.linear(x, exact))


@pytest.mark.parametrize(
    ("arch", "case", "tile", "message"),
    [
        ("gfx1201", 0, (64, 32, 64, 32, 128, 1, 1), "multiple of half of tile.bytes"),
        ("sm_90", 2, (64, 96, 16, 96, 128, 1, 4), "lower tile.resident"),
    ],
)
def test_a_tile_that_would_be_wrong_or_hang_does_not_build(arch, case, tile, message):
    support.need_compiler(arch)
    spec = Config(paths.BUILTIN_CONFIG).module("gemm")
    with pytest.raises(al.BuildError, match=message):
        trials.build_candidates(spec, targets.parse(arch), [("dense", case, gemm.Tile(*tile))], (1000, 1000))


def test_the_largest_candidate_fits_with_its_padding():
    support.need_compiler("gfx1030")
    target, spec = targets.parse("gfx1030"), Config(paths.BUILTIN_CONFIG).module("gemm")
    tile = max(gemm.candidates(target, "dense")[1], key=lambda tile: (tile.rows + tile.tokens) * tile.bytes)
    assert len(trials.build_candidates(spec, target, [("dense", 0, tile)], (1000, 1000))) == 1


def test_a_matrix_row_for_all_weights_serves_float32(own_rows):
    own_rows("gfx950", ROW | {"tile": Tile(1, 4, 16, 2, 2, 256)._asdict()})
    x, weight = (normal(np.random.default_rng(rows), (rows, 264), np.float32) for rows in (3, 20))
    program = f"""
import aiter_lite as al, numpy as np
with al.simulate("gfx950"):
    print(al.linear(np.float32({x.tolist()}), np.float32({weight.tolist()})).tolist())
"""
    got = json.loads(support.python(program).stdout)
    check(np.array(got, np.float32), reference.linear(x, weight))


def test_the_tuner_finds_the_rule_behind_the_times(own_rows, tmp_path):
    """A made-up GPU of 100 units, on which wide tiles win beyond 3200 outputs, and a split of 8 beyond K = 5793."""
    choices = [
        Choice(Tile(1, tokens, height, 1, 1, 512), Launch(8, split, 0))
        for tokens in (8, 16)
        for height in (16, 32)
        for split in (4, 8)
    ]

    def timer(shape):
        tokens, outputs, k = shape
        best = (8 if tokens <= 8 else 16, 32 if outputs > 3200 else 16, 8 if k > 5793 else 4)
        wrong = [(tile.rows != best[1]) + (launch.split != best[2]) for tile, launch in choices]
        return np.where([tile.tokens == best[0] for tile, _ in choices], 1.2 ** np.array(wrong) * outputs * k, math.inf)

    own_rows("gfx950", ROW | {"when": {"weight": ["dense"]}}, kept := ROW | {"when": {"weight": ["fp8"]}})
    tuned = fit_rows("dense", choices, timer, 100, 20)
    assert tuned.score == 1 and len(tuned.held_out) == 40 and len(tuned.rows) == 8
    rows.write(tmp_path / "gfx950.json", "skinny_gemm", [tuned])
    assert json.loads((tmp_path / "gfx950.json").read_text())["modules"]["skinny_gemm"] == [*tuned.rows, kept]
    for shape in (1, 64, 64), (7, 3200, 9000), (8, 3201, 100), (500, 10**6, 10**6):
        row = chosen("gfx950", shape)
        assert (row.tile, row.launch) == choices[timer(shape).argmin()]


def test_tune_needs_a_gpu(tmp_path):
    done = support.cli("tune", "--target", "cpu", "--output", tmp_path, check=False)
    assert done.returncode == 2 and "must name one GPU of this machine" in done.stderr


@gpu_backend.on_a_gpu
@pytest.mark.skipif(not support.FULL, reason="takes a minute: scripts/test --full")
def test_tune_writes_rows_that_build_without_spills(device, tmp_path):
    report = json.loads(
        support.cli("tune", "--mode", "int4", "--held-out", 2, "--json", AITER_LITE_TUNING=tmp_path).stdout
    )
    assert all(0 < report["modules"][module]["int4"]["score"] <= 1 for module in ("skinny_gemm", "gemm"))
    assert Path(report["file"]).parent == tmp_path
    support.cli("audit", "skinny_gemm", "gemm", "--variant", "*-int4", AITER_LITE_TUNING=tmp_path)

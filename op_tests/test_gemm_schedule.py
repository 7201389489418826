"""The pipeline's schedule, with no GPU: as it is derived, as the simulator runs it, and as the compiler leaves it."""

import functools
import itertools
import shutil
from pathlib import Path

import gpu_modules
import numpy as np
import pytest
import support

import aiter_lite as al
from aiter_lite.audit.loop import Loop, matrix_loop
from aiter_lite.bench import products
from aiter_lite.jit import paths, targets
from aiter_lite.jit.config import Config, module_spec
from aiter_lite.jit.recipe import Recipe
from aiter_lite.reference import linear as reference
from aiter_lite.tuner.gemm import Tile

RULE = "return spans ? kDeferred : kEarly;"
WRONG_RULES = {
    "always defer": "return (void)spans, kDeferred;",
    "defer by dtype": "return (void)spans, AL_WEIGHT == 4 ? kDeferred : kEarly;",
    "never defer": "return (void)spans, kEarly;",
}


@pytest.fixture(scope="module")
def mutant(tmp_path_factory):
    """The root of a copy of the sources with a wrong rule."""

    @functools.cache
    def copy(name):
        root = tmp_path_factory.mktemp("mutant")
        for folder in ("csrc", "configs"):
            shutil.copytree(Path(paths.ROOT, folder), root / folder)
        text = (header := root / "csrc/kernels/gemm/schedule.h").read_text()
        assert text.count(RULE) == 1
        header.write_text(text.replace(RULE, WRONG_RULES[name]))
        return root

    return copy


def built_units(target, weights=("dense", "fp8", "w8a8", "int4", "float32")):
    for weight in weights:
        recipe = Recipe(module_spec("gemm"), {"dtype": "bfloat16", "weight": weight}, targets.parse(f"sim:{target}"))
        yield from (unit.defines for unit in recipe.units if "AL_TILE_NAME" in unit.defines)


def probe(root, defines, program):
    flags = [*(f"-D{name}={value}" for name, value in defines.items()), "-Icsrc/include", "-Icsrc/kernels/gemm"]
    support.run(
        "c++", "-std=c++17", "-w", *flags, support.REPO / "op_tests/probes/gemm_schedule.cpp", "-o", program, cwd=root
    )
    return program


def schedule_of(program, *arguments):
    lines = [line.split() for line in support.run(program, *arguments).stdout.splitlines()]
    return [tuple(map(int, line)) for line in lines[:2]], [(kind, int(a), int(b)) for kind, a, b in lines[2:]]


def spans(buffer, first):
    fragments, per_read = buffer
    return first < fragments // 2 < first + per_read


def faults(buffers, ops):
    """Runs three steps on registers that remember which step's operand they hold."""
    found, kinds = set(), [op[0] for op in ops]
    held = [[None] * fragments for fragments, _ in buffers]
    for step in range(-1, 3):
        for kind, a, b in ops:
            if kind.startswith("read"):
                held[a][b : b + buffers[a][1]] = [step + (kind == "read_next")] * buffers[a][1]
            elif kind == "multiply" and step >= 0 and (held[0][a], held[1][b]) != (step, step):
                found.add("a live operand is overwritten")
    products = sorted(op[1:] for op in ops if op[0] == "multiply")
    if products != list(itertools.product(*(range(fragments) for fragments, _ in buffers))):
        found.add("a product is missed or repeated")
    last = max(place for place, kind in enumerate(kinds) if kind == "multiply")
    for place, (kind, operand, first) in enumerate(ops):
        if kind.startswith("read") and (place > last) != spans(buffers[operand], first):
            found.add("a read is deferred needlessly" if place > last else "a spanning read is not deferred")
        if kind.startswith("read") and (place > kinds.index("turn")) != (kind == "read_next"):
            found.add("a read is on the wrong side of the barrier")
    return found


@pytest.mark.parametrize("target", targets.TESTED_GFX if support.FULL else ["gfx950", "gfx1030", "gfx1151", "gfx1201"])
def test_every_built_tile(target, tmp_path):
    """Tiles that differ only in how they widen their operands have one schedule."""
    units = {(defines["AL_WEIGHT"] == 4, defines["AL_TILE_FIELDS"]): defines for defines in built_units(target)}
    spanning = set()
    for (single, _), defines in units.items():
        buffers, ops = schedule_of(probe(paths.ROOT, defines, tmp_path / "probe"))
        assert faults(buffers, ops) == set(), defines["AL_TILE_NAME"]
        if single:
            spanning.add(any(spans(buffers[a], b) for kind, a, b in ops if kind == "read_next"))
    assert spanning == {True, False}


def test_every_shape_that_a_tile_can_have(tmp_path):
    """So NVIDIA's tiles too, and those of users' rows. With twelve fragments in fours, only the middle read spans."""
    program = probe(paths.ROOT, next(built_units("gfx950")), tmp_path / "probe")
    for heights in itertools.product((2, 4, 6, 8, 12, 16), repeat=2):
        for width in (width for width in (1, 2, 4) if not any(height % width for height in heights)):
            buffers, ops = schedule_of(program, heights[0], width, heights[1], width)
            assert faults(buffers, ops) == set(), buffers


@pytest.mark.parametrize(
    ("rule", "dense", "apart", "spanning"),
    [
        ("always defer", {"a read is deferred needlessly"}, {"a read is deferred needlessly"}, set()),
        ("defer by dtype", set(), {"a read is deferred needlessly"}, set()),
        ("never defer", set(), set(), {"a live operand is overwritten", "a spanning read is not deferred"}),
    ],
)
def test_a_wrong_rule_is_caught(mutant, tmp_path, rule, dense, apart, spanning):
    units = [next(built_units("gfx950", ["dense"])), *built_units("gfx950", ["float32"])]
    found = [faults(*schedule_of(probe(mutant(rule), defines, tmp_path / "probe"))) for defines in units]
    assert found == [dense, apart, spanning]


def test_never_deferring_gives_wrong_results_where_a_read_spans(mutant):
    call = products.chosen_linear(Config(mutant("never defer") / "configs/modules.json").module("gemm"))
    x, weight = np.random.default_rng(7).standard_normal((2, 40, 64), np.float32)
    right = []
    for tile in range(2):  # as in the test above
        with al.simulate("gfx950"):
            call(
                "float32",
                64,
                {"x": x, "weight": weight, "out": (out := np.zeros((40, 40), np.float32))},
                (-1, tile, -1, 1),
            )
        right.append(reference.linear(x, weight).fault(out) is None)
    assert right == [True, False]


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.slow
def test_the_machine_code_keeps_to_the_schedule(target):
    some = [] if support.FULL else ["--variant=bfloat16-*"]
    rows = gpu_modules.audited("gemm", "--target", target, *some, **gpu_modules.strict(target))
    rows = [row for row in rows if "_plain_" in row["name"] or "_general_" in row["name"]]
    assert len(rows) >= 10
    for row in rows:
        tile, loop, single = (
            Tile(*map(int, row["name"].split("_")[4:])),
            Loop(**row["loop"]),
            "float32" in row["variant"],
        )
        fragments = [tile.wave_rows // 16, tile.wave_tokens // 16]
        steps, per_read = (tile.bytes // 16, tile.read) if single else (tile.bytes // 64, 1)
        deferring = any(spans((count, per_read), 0) for count in fragments)
        assert loop.lds_reads == steps * sum(fragments) // per_read, row
        assert (loop.exposed_reads > 0) == deferring, row
        assert loop.operand_registers == sum(fragments) * (1 if single else 4), row


def test_the_audit_sees_deferred_reads(mutant):
    support.need_compiler("gfx950")
    config = mutant("always defer") / "configs/modules.json"
    rows = gpu_modules.audited("gemm", "--config", config, "--target", "gfx950", "--variant", "bfloat16-dense")
    assert [row["loop"]["exposed_reads"] > 0 for row in rows if row["loop"]] == [True] * 3


def listing(*instructions):
    """A loop of these. A number is a multiply of the registers from there on, and a list of one is a read into them."""
    lines = [
        f"ds_read_b64 v[{each[0]}:{each[0] + 1}], v90"
        if isinstance(each, list)
        else f"v_mfma_f32 a[0:3], v{each}, v{each + 1}, a[0:3]"
        for each in instructions
    ]
    lines.append(f"s_cbranch_scc1 {0x10000 - len(lines) - 1}")
    return "\n".join(f"{line} // {4 * number:012X}: 0" for number, line in enumerate(lines))


def test_the_audit_counts_operands_that_are_held_twice():
    assert matrix_loop(listing([2], 0, [0], 2)) == Loop(2, 2, 0, 4)
    assert matrix_loop(listing([4], [6], 0, 2, [0], [2], 4, 6)) == Loop(4, 4, 0, 8)
    assert matrix_loop(listing([0], [2], 0, 2)) == Loop(2, 2, 1, 4)
    assert matrix_loop(listing(0, 2)) is None

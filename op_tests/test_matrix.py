"""The header library's matrix tile and dot product, and the simulator's instructions under them."""

import backends
import gpu_modules
import numpy as np
import pytest
import support
from products import BF16, F16

import aiter_lite as al

CONFIG = support.REPO / "op_tests/probes/modules.json"
# One target for each instruction or layout; gfx906 has the portable tile on 64 lanes.
OTHER_LAYOUTS = [backends.Simulated(arch) for arch in ("gfx90a", "gfx906", "gfx1030", "gfx1151", "gfx1250")]
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


@pytest.fixture(scope="module")
def module():
    return al.load_module("matrix", CONFIG)


def check_products(backend, module, dtype):
    """Small integers sum exactly in any order."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-99, 100, (2, 16, 32)).astype(dtype)
    before = rng.integers(-999, 1000, (16, 16)).astype(np.float32)
    sums, owners = before.copy(), np.zeros((16, 16), np.int32)
    backend(module.tile, sums, owners, a, b, -1)
    np.testing.assert_array_equal(sums, before + a.astype(np.float64) @ b.astype(np.float64).T)
    np.testing.assert_array_equal(owners, 1)

    sums = before.ravel()[:64].copy()
    backend(module.dots, sums, a, b)
    np.testing.assert_array_equal(sums, before.ravel()[:64] + (a.astype(np.float64) * b).reshape(64, 8).sum(axis=1))


@each_dtype
def test_the_tile_and_the_dot_product(backend, module, dtype):
    check_products(backend, module, dtype)


@each_dtype
@pytest.mark.parametrize("simulated", OTHER_LAYOUTS, ids=lambda backend: backend.name)
@pytest.mark.slow
def test_the_other_layouts(simulated, module, dtype):
    check_products(simulated, module, dtype)


def test_the_simulator_needs_every_lane(module):
    a = np.ones((16, 32), BF16)
    with al.simulate("gfx950"), pytest.raises(al.LaunchError, match="16x16x32_bf16 needs every lane of the wave"):
        module.tile(np.zeros(256, np.float32), np.zeros(256, np.int32), a, a, 37)


def test_gfx90a_takes_subnormal_halves_for_zero(module):
    tiny, large = np.full(8, 2.0**-20, F16), np.full(8, 1024, F16)
    for arch, expected in ("gfx90a", 0), ("gfx950", 2.0**-7):
        with al.simulate(arch):
            module.dots(sums := np.zeros(1, np.float32), tiny, large)
        assert sums[0] == expected


@pytest.mark.parametrize("target", [*dict.fromkeys([*support.GFX_TARGETS, "gfx1030", "gfx1250"]), "sm_90"])
@pytest.mark.slow
def test_each_target_gets_its_instructions(target):
    support.need_compiler(target)
    for row in gpu_modules.audited("matrix", "--config", CONFIG, "--target", target):
        counts, halves = row["instructions"], row["variant"] == "float16"
        has_dot = target not in ("gfx1250", "sm_90") and (halves or target not in ("gfx90a", "gfx942", "gfx1030"))
        if "tile" in row["name"]:
            assert counts["matrix"] if target != "gfx1030" else counts["dpp"] and bool(counts["dot"]) == has_dot
        else:
            assert counts["dot"] == 4 * has_dot

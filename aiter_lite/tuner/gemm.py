"""Tunes gemm: measures each candidate tile's speed for the cost model, and keeps the few that serve most shapes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays.device import Device
from ..arrays.view import Shape
from ..bench.products import workload
from ..jit import tuning
from ..jit.config import Config, ModuleSpec
from ..jit.paths import BUILTIN_CONFIG
from ..jit.targets import Target
from . import fit
from .rows import HeldOut, Tuned, json_row, random_layer
from .trials import build_candidates, time_choices

MODULE = "gemm"
MODES = ["dense", "fp8", "w8a8", "w8a8t", "int4", "int4g32", "float32"]
_HOPPER_MODES = {"w8a8t": "w8a8", "int4g32": "int4"}  # with their weights; no other GPU has tiles of their own for them
SPLITS = (1, 0, 2, 4)  # as AL_GEMM_SPLIT
TILE_GAIN = 0.0004  # a tile must save this share of the time, in the mean over shapes
TOKENS = (32, 64, 128, 256, 384, 512, 768, 1024, 2048)
LAYERS = [
    (1536, 8960),
    (4608, 6144),
    (9216, 4608),
    (5632, 2048),
    (3584, 3584),
    (8192, 3072),
    (12288, 2048),
    (18944, 3584),
]  # on which tiles compete
TOKENS_PER_WIDTH = 64  # a tile is not offered beyond so many of its widths

Timer = Callable[[Shape, Sequence[Sequence[int]]], fit.Times]  # gives the time of each override


class Tile(NamedTuple):
    rows: int
    tokens: int
    wave_rows: int
    wave_tokens: int
    bytes: int
    read: int
    resident: int


_TMA = {  # rows, tokens and resident
    "dense": [
        (64, 32, 2),
        (64, 64, 2),
        *itertools.product((64, 128, 192), (64, 128), [1]),
        (128, 96, 1),
        (128, 192, 1),
        (192, 160, 1),
        (128, 256, 1),
    ],
    "w8a8": [(64, 32, 2), (64, 64, 2), (128, 64, 1), (128, 128, 1)],
    "w8a8t": [(64, 32, 2), (64, 64, 2), (64, 128, 2), (128, 128, 1), (192, 128, 1), (128, 192, 1)],
    "fp8": [(64, 32, 3), (64, 64, 2), (128, 64, 1), (128, 96, 1), (128, 128, 1)],
}


def candidates(target: Target, mode: str) -> tuple[str, list[Tile]]:
    """Their case too. The operands of a portable tile fit the least LDS of its vendor's GPUs."""
    if target.arch == "sm_90" and mode != "float32":
        size = 128 if mode in ("dense", "w8a8", "w8a8t") else 256
        return "tma_groups" if mode in ("w8a8", "int4g32") else "tma", [
            Tile(r, t, 16, t, size, 1, resident) for r, t, resident in _TMA.get(mode, _TMA["fp8"])
        ]
    shapes = [
        (64, 64, 32, 32),
        (128, 32, 32, 32),
        (128, 64, 32, 32),
        (128, 64, 64, 32),
        (128, 128, 64, 32),
        (128, 128, 64, 64),
    ]
    lds = (48 if target.kind == "sm" else 64) << 10
    single = mode == "float32" or target.matches("gfx10*") or target.matches("gfx90[0-9c]")
    read = 1 if not single else 2 if target.matches("gfx9*") else 4
    return "plain", [
        Tile(*shape, size, read, resident)
        for shape in [*shapes, *[(256, 128, 64, 64)] * (mode == "dense")]
        for size, resident in ((64, 2), (128, 1))
        if 2 * (shape[0] + shape[1] + 8 * single) * size + (0 if mode == "dense" else 8 << 10) <= lds
    ]


def _speed(time: Timer, index: int, tile: Tile, places: int) -> tuple[int, int]:
    """columns_ns and tile_ns, from whole rounds at two lengths of K. Tiles share weights, so memory keeps up."""
    across = next((n for n in range(math.ceil(512 / tile.tokens), 1024 // tile.tokens + 1) if places % n == 0), 8)
    rounds, shape = 3, (across * tile.tokens, 3 * places // across * tile.rows)
    short, long = (time((*shape, 128 * n), [(-1, index, 0, 1)])[0] * 1e3 / rounds for n in (8, 32))
    columns_ns = max((long - short) / 24, 1)
    return round(columns_ns), max(round(short - 8 * columns_ns), 0)


def _best_of_each(time: Timer, shape: Shape, tiles: Sequence[Tile], indices: Sequence[int], case: str) -> fit.Times:
    """The time of each tile on its best grid. Those far too wide or narrow are not tried."""
    grids = list(itertools.product(range(2 if case != "plain" else 1), SPLITS))
    widths = sorted(tile.tokens for tile in tiles)
    widest = next((width for width in widths if width >= shape[0]), widths[-1])
    tried = [i for i, tile in enumerate(tiles) if min(shape[0] / 4, widths[-1] / 2) <= tile.tokens <= widest]
    times = np.full(len(tiles), np.inf)
    measured = time(shape, [(-1, indices[i], *grid) for i in tried for grid in grids])
    times[tried] = measured.reshape(len(tried), -1).min(axis=1)
    return times


def few_tiles(times: fit.Times, most: int) -> list[int]:
    """Drops the tile that is missed least, while there are too many or it is hardly missed."""
    loss, kept = np.minimum(fit.losses(times), 1), list(range(times.shape[1]))
    while len(kept) > 1:
        after = [loss[:, [i for i in kept if i != gone]].min(axis=1).mean() for gone in kept]
        if len(kept) <= most and min(after) - loss[:, kept].min(axis=1).mean() > TILE_GAIN:
            break
        del kept[int(np.argmin(after))]
    return kept


def _timer(spec: ModuleSpec, device: Device, mode: str) -> Timer:
    return lambda shape, choices: time_choices(spec, workload(mode, shape, "bfloat16"), choices, device)


def _tune(target: Target, device: Device, mode: str, units: int, held_out: int) -> Tuned:
    (case, listed), spec = candidates(target, mode), Config(BUILTIN_CONFIG).module(MODULE)
    weight = _HOPPER_MODES.get(mode, mode)
    number = spec.entry["tuning"]["cases"].index(case)
    clean = build_candidates(spec, target, [(weight, number, tile) for tile in listed], (1000, 1000))
    indices = list(itertools.compress(range(len(listed)), clean))
    tiles, time = [listed[index] for index in indices], _timer(spec, device, mode)
    shapes = [
        (tokens, *layer) for tokens in TOKENS for layer in LAYERS[:: 1 if (mode, case) == ("dense", "tma") else 2]
    ]
    times = np.array([_best_of_each(time, shape, tiles, indices, case) for shape in shapes])

    kept = [indices[i] for i in few_tiles(times, 12 if case != "plain" else 2)]  # each is a kernel to build
    kept.sort(key=lambda index: (listed[index].tokens, listed[index].rows))
    tuned, rows = Tuned(mode, [], [], clean.count(False)), []
    for index in kept:
        tile = listed[index]
        speed = _speed(time, index, tile, units * (1 if case == "tma" and mode == "dense" else tile.resident))
        shallow = (mode, case) == ("dense", "tma") and tile.resident > 1  # too few stages for any but a few tokens
        up_to = {} if index == kept[-1] else {"tokens": 64 if shallow else TOKENS_PER_WIDTH * tile.tokens}
        rows.append(
            tuning.Row(
                {"weight": [weight]},
                number,
                (up_to.get("tokens", tuning.UNBOUNDED), *[tuning.UNBOUNDED] * 2),
                tile,
                speed,
            )
        )
        launch = dict(zip(spec.entry["tuning"]["launch"], speed, strict=True))
        tuned.rows.append(json_row(weight, case, up_to, tile._asdict(), launch, units))

    spec, rng = Config(BUILTIN_CONFIG).module(MODULE), np.random.default_rng(0)
    spec.rows[target], time = rows, _timer(spec, device, mode)
    tiles = [listed[index] for index in kept]
    for _ in range(2 * held_out):
        shape = (round(2 ** rng.uniform(5, 12)), *random_layer(rng))
        best, chosen = _best_of_each(time, shape, tiles, range(len(tiles)), case).min(), time(shape, [(-1,) * 4])[0]
        tuned.held_out.append(HeldOut(shape, float(chosen), float(min(best, chosen))))
    return tuned


def tune(target: Target, device: Device, modes: Sequence[str], units: int, held_out: int) -> Iterator[Tuned]:
    own = [mode for mode in modes if mode not in _HOPPER_MODES or target.arch == "sm_90"]
    return (_tune(target, device, mode, units, held_out) for mode in own)

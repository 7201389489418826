"""Tunes skinny_gemm: times each launch of each candidate tile on a grid of shapes, and covers that with few rows."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.device import Device
from ..arrays.view import Shape
from ..bench.products import workload
from ..jit.config import Config
from ..jit.paths import BUILTIN_CONFIG
from ..jit.targets import Target
from . import fit
from .rows import HeldOut, Tuned, json_row, random_layer
from .trials import build_candidates, time_choices

MODULE = "skinny_gemm"
WITH_MATRIX = ("sm*", "gfx90a", "gfx9[45]?", "gfx1[12]*")


class Table(NamedTuple):
    """The rows that a mode of the benchmark tunes."""

    weight: str
    case: str


TABLES = {
    "dense": Table("dense", "plain"),
    "fp8": Table("fp8", "plain"),
    "w8a8": Table("w8a8", "plain"),
    "int4": Table("int4", "plain"),
    "int4g32": Table("int4", "small_groups"),
}


class Tile(NamedTuple):
    matrix: int
    tokens: int
    rows: int
    unroll: int
    chunk: int
    threads: int


class Launch(NamedTuple):
    waves: int
    split: int
    ahead: int


class Choice(NamedTuple):
    tile: Tile
    launch: Launch


def candidate_tiles(target: Target, mode: str) -> Iterator[Tile]:
    """On NVIDIA, dot products can win only at one token of 16-bit weights, and a limit of 1024 threads is what makes
    the compiler keep to 64 registers."""
    nvidia = target.kind == "sm"
    if any(map(target.matches, WITH_MATRIX)):
        for tokens, rows, unroll, threads in itertools.product(
            (8, 16) if nvidia else (16,), (16, 32, 64), (1, 2, 4), (512, 1024)
        ):
            if rows * unroll <= 64 and (threads == 512 or tokens * rows <= 256):
                yield Tile(1, tokens, rows, unroll, 1, threads)
    if not nvidia or mode == "dense":
        for tokens, rows, unroll, chunk in itertools.product(
            (1,) if nvidia else (1, 2, 4), (1, 2, 4), (1, 2, 4), (1, 2)
        ):
            if rows * unroll * chunk in (4, 8) and (chunk == 1 or not nvidia):
                yield Tile(0, tokens, rows, unroll, chunk, 512)


def candidate_launches(target: Target, tile: Tile) -> Iterator[Launch]:
    """Only NVIDIA has a prefetch."""
    most = min(tile.threads // (64 if target.arch.startswith("gfx9") else 32), 8192 // (tile.tokens * tile.rows))
    for waves in (waves for waves in (4, 8, 16, 32) if waves <= most):
        splits = (waves // 2, waves, *[1] * (waves == 4)) if tile.matrix else (1, 4)
        for split, ahead in itertools.product(splits, (0, 1) if target.kind == "sm" else (0,)):
            yield Launch(waves, split, ahead)


class Sweep:
    """A build of the module that holds every candidate."""

    def __init__(self, target: Target, device: Device, modes: Sequence[str], dtype: str) -> None:
        self.target, self.device, self.dtype = target, device, dtype
        self.spec = Config(BUILTIN_CONFIG).module(MODULE)
        self.cases = {mode: self.spec.entry["tuning"]["cases"].index(TABLES[mode].case) for mode in modes}
        self.tiles = {mode: list(candidate_tiles(target, mode)) for mode in modes}
        rows = [(mode, tile) for mode, tiles in self.tiles.items() for tile in tiles]
        clean = build_candidates(
            self.spec, target, [(TABLES[m].weight, self.cases[m], tile) for m, tile in rows], (1, 1, 0)
        )
        self.spilled = dict.fromkeys(modes, 0)
        for mode, tile in itertools.compress(rows, (not each for each in clean)):
            self.tiles[mode].remove(tile)
            self.spilled[mode] += 1

    def choices(self, mode: str) -> list[Choice]:
        return [Choice(tile, launch) for tile in self.tiles[mode] for launch in candidate_launches(self.target, tile)]

    def _suits(self, mode: str, tile: Tile, tokens: int) -> bool:
        """The narrowest tiles of each engine that hold the tokens. If none does, the widest."""
        widths = sorted({each.tokens for each in self.tiles[mode] if each.matrix == tile.matrix})
        widest = max(each.tokens for each in self.tiles[mode])
        return tile.tokens == next((width for width in widths if width >= tokens), widest)

    def times(self, mode: str, shape: Shape) -> np.ndarray[Any, Any]:
        """Microseconds for each of choices(mode); infinity for one that was not tried. A wrong result is an error."""
        choices = self.choices(mode)
        tried = [index for index, choice in enumerate(choices) if self._suits(mode, choice.tile, shape[0])]
        fields = [(self.cases[mode], *choices[index].tile, *choices[index].launch) for index in tried]
        times = np.full(len(choices), np.inf)
        times[tried] = time_choices(self.spec, workload(mode, shape, self.dtype), fields, self.device)
        return times


LENGTHS = (1024, 2048, 4096, 8192, 16384)  # of K
# The best tile changes where a grid just fills the GPU. The last stands for all beyond, so it fills nothing exactly.
OUTPUTS_PER_UNIT = (8, 16, 32, 48, 64, 80, 96, 128, 160, 208, 272)
MOST_WEIGHTS = 300_000_000

Timer = Callable[[Shape], fit.Times]  # gives the time of each choice


def fit_rows(mode: str, choices: Sequence[Choice], timer: Timer, units: int, held_out: int) -> Tuned:
    """`units` counts the GPU's compute units. Each class of token counts gets `held_out` random shapes."""
    widths = sorted({choice.tile.tokens for choice in choices})
    outputs, rng = [units * each for each in OUTPUTS_PER_UNIT], np.random.default_rng(0)
    bounds = {"outputs": outputs[:-1], "k": [round(k * math.sqrt(2)) for k in LENGTHS[:-1]]}
    table, tuned = TABLES[mode], Tuned(mode, [], [])
    for fewest, most in zip([1, *(width + 1 for width in widths)], widths, strict=False):
        tokens = most if most == widths[-1] else (fewest + most) // 2
        times = np.array(
            [
                [timer((tokens, m, k)) if m * k <= MOST_WEIGHTS else np.full(len(choices), np.inf) for k in LENGTHS]
                for m in outputs
            ]
        )
        loss = np.where(np.isfinite(times).any(axis=(0, 1)), fit.losses(times), np.inf)
        chosen = []
        for box in fit.boxes(fit.few_tiles(loss, [choice.tile for choice in choices])):
            up_to = {"tokens": most} if most < widths[-1] else {}
            up_to |= {
                name: limits[last]
                for (name, limits), last in zip(bounds.items(), box.last, strict=True)
                if last < len(limits)
            }
            tile, launch = choices[box.choice]
            tuned.rows.append(json_row(*table, up_to, tile._asdict(), launch._asdict(), units))
            chosen.append((up_to, box.choice))
        for _ in range(held_out):
            m, k = random_layer(rng)
            k += 512 * (k in LENGTHS and m in outputs)
            index = next(index for up_to, index in chosen if m <= up_to.get("outputs", m) and k <= up_to.get("k", k))
            measured = timer(shape := (int(rng.integers(fewest, most + 1)), m, k))
            tuned.held_out.append(HeldOut(shape, float(measured[index]), float(measured.min())))
    return tuned


MODES = list(TABLES)


def tune(target: Target, device: Device, modes: Sequence[str], units: int, held_out: int) -> Iterator[Tuned]:
    sweep = Sweep(target, device, modes, "bfloat16")
    for mode in modes:
        tuned = fit_rows(mode, sweep.choices(mode), functools.partial(sweep.times, mode), units, held_out)
        yield tuned._replace(spilled=sweep.spilled[mode])

"""From times on a grid of shapes to a few launch rows."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

Times = np.ndarray[Any, Any]

MOST_TILES = 3  # each is a kernel to build
TILE_GAIN = 0.005  # a further tile must save this share of the time, in the mean over shapes
ROW_GAIN = 0.02  # and a further row this share of one shape's time, or it would only fit noise


class Box(NamedTuple):
    """The grid's cells up to these indices that no earlier box has."""

    last: tuple[int, ...]
    choice: int


def losses(times: Times) -> Times:
    """The logarithm of each time over the best along the last axis. A shape that was not timed costs nothing."""
    best = times.min(axis=-1, keepdims=True)
    timed = np.isfinite(best)
    found: Times = np.where(timed, np.log(times / np.where(timed, best, 1)), 0)
    return found


def few_tiles(loss: Times, tiles: Sequence[Hashable]) -> Times:
    """`tiles` has the tile of each choice. Returns the losses, with infinity for the choices of tiles left out."""
    masks = [np.array([own == tile for own in tiles]) for tile in dict.fromkeys(tiles)]
    best = [loss[..., mask].min(axis=-1).ravel() for mask in masks]

    def cost(chosen: tuple[int, ...]) -> float:
        return float(np.min([best[index] for index in chosen], axis=0).mean()) + TILE_GAIN * len(chosen)

    sets = (each for count in range(1, MOST_TILES + 1) for each in itertools.combinations(range(len(masks)), count))
    return np.where(np.any([masks[index] for index in min(sets, key=cost)], axis=0), loss, np.inf)


def boxes(loss: Times) -> list[Box]:
    """The cheapest way to cut the grid in two, again and again. Lower parts come first, so upper bounds suffice."""

    @functools.cache
    def best(ranges: tuple[range, ...]) -> tuple[float, list[Box]]:
        sums = loss[np.ix_(*ranges)].reshape(-1, loss.shape[-1]).sum(axis=0)
        options = [(float(sums.min()) + ROW_GAIN, [Box(tuple(each[-1] for each in ranges), int(sums.argmin()))])]
        for axis, whole in enumerate(ranges):
            for cut in range(1, len(whole)):
                low, high = (best((*ranges[:axis], part, *ranges[axis + 1 :])) for part in (whole[:cut], whole[cut:]))
                options.append((low[0] + high[0], low[1] + high[1]))
        return min(options, key=lambda option: option[0])

    return best(tuple(map(range, loss.shape[:-1])))[1]

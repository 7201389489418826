"""Fills the cache ahead of time, or says what it lacks."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from . import cache, interface
from .config import ConfigPath
from .recipe import Recipe
from .selection import Selection, parse_targets, select


class Prewarmed(NamedTuple):
    """Entries are named as in "rmsnorm (float16) for gfx942"."""

    key: str  # for a CI system's cache step
    cache: str | None  # the writable cache
    built: list[str]
    cached: list[str]
    missing: dict[str, str]  # an entry -> why no cache has it; only a check leaves any
    skipped: list[str]  # modules whose config rules a target out


def prewarm(
    *modules: str,
    targets: str | Iterable[str] | None = None,
    config: ConfigPath = None,
    variants: str | Iterable[str] | None = None,
    shard: tuple[int, int] = (1, 1),
    check: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Prewarmed:
    """Builds, in one ninja run and with no GPU, all that calls to `modules` (by default, all of them) need.

    `targets` defaults to GPU_ARCHS, else this machine's GPUs, else its CPU. `variants` are labels or glob patterns.
    `shard=(i, n)` takes the i-th of n shares, counting from 1. `check` builds nothing and fills in `missing`.
    `progress` gets the steps done and the steps in all. AITER_LITE_NO_JIT does not apply.
    """
    patterns = [variants] if isinstance(variants, str) else list(variants or ())
    selection = select(modules, parse_targets(targets), config, patterns, shard, with_used=True)
    absent = absent_recipes(selection)
    built, missing = [], {}
    if check:
        from .misses import why_missing

        missing = {str(recipe): why_missing(recipe) for recipe in absent}
        for spec in selection.specs:
            if not interface.is_cached(spec):
                missing[f"the interface of {spec.name}"] = "a first call would parse its header"
    else:
        for spec in selection.specs:
            interface.store(spec)
        if absent:
            from .builder import build

            built = build(absent, cache.writable_root(), is_done=_is_cached, progress=progress, keep_going=True).built
    lacked = set(absent if check else built)
    return Prewarmed(
        selection.key,
        cache.optional_writable_root(),
        [str(recipe) for recipe in built],
        [str(recipe) for recipe in selection.recipes if recipe not in lacked],
        missing,
        [f"{name} for {target}" for name, target in selection.skipped],
    )


def _is_cached(recipe: Recipe) -> bool:
    return cache.find(recipe) is not None


def absent_recipes(selection: Selection) -> list[Recipe]:
    verdicts: dict[str, bool] = {}
    return [recipe for recipe in selection.recipes if not cache.find(recipe, verdicts)]

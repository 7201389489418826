"""Turns the names that a user gives into targets, modules and recipes."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from . import cache, interface, targets
from .config import Config, ConfigPath, ModuleSpec, Variant, helper_spec, label, suggestion
from .paths import BUILTIN_CONFIG
from .recipe import Recipe, digest
from .runtimes import visible_gpus
from .targets import Target


def parse_targets(texts: str | Iterable[str] | None) -> list[Target]:
    """With no name given: GPU_ARCHS, else "native", which is this machine's GPUs, else its CPU."""
    given = [texts] if isinstance(texts, str) else list(map(str, texts or ()))
    if given and not targets.split(" ".join(given)):  # as from an unset variable in a CI script
        raise ValueError(f"expected targets such as gfx942,sm_90, got {' '.join(given)!r}")
    found: list[Target] = []
    for name in targets.split(" ".join(given) or os.environ.get("GPU_ARCHS", "")) or ["native"]:
        found += (visible_gpus().values() or [targets.this_cpu()]) if name == "native" else [targets.parse(name)]
    return list(dict.fromkeys(found))


def chosen_modules(names: Sequence[str], config: ConfigPath) -> list[ModuleSpec]:
    """The named modules of a config, or all of them, checked. Nothing is written."""
    file = Config(BUILTIN_CONFIG if config is None else config)
    specs = [file.module(name) for name in names or file.names()]
    specs = list({spec.name: spec for spec in specs}.values())
    for spec in specs:
        interface.interface(spec, keep=False)
    return specs


def matching_variants(spec: ModuleSpec, patterns: Sequence[str]) -> list[Variant]:
    return [v for v in spec.variants() if any(fnmatchcase(label(v), pattern) for pattern in patterns or ["*"])]


class Selection(NamedTuple):
    recipes: list[Recipe]  # the call helper is last
    skipped: list[tuple[str, Target]]  # a module, and a target that its config rules out

    @property
    def specs(self) -> list[ModuleSpec]:
        return list(dict.fromkeys(recipe.spec for recipe in self.recipes))

    @property
    def key(self) -> str:
        """Changes exactly when the set of entries does."""
        names = [*map(cache.entry_name, self.recipes), *map(interface.entry_name, self.specs)]
        return f"{cache.FOLDER}-{digest(sorted(names))}"


def select(
    modules: Sequence[str],
    wanted: Sequence[Target],
    config: ConfigPath = None,
    variants: Sequence[str] = (),
    shard: tuple[int, int] = (1, 1),
    with_used: bool = False,
) -> Selection:
    """ValueError if a module or variant that was named, or the selection as a whole, comes to nothing."""
    index, count = shard
    if not 1 <= index <= count:
        raise ValueError(f"a shard is I/N with I from 1 to N, got {index}/{count}")
    specs = sorted(chosen_modules(modules, config), key=lambda spec: spec.name)
    for pattern in variants:
        if not any(matching_variants(spec, [pattern]) for spec in specs):
            labels = {label(variant) for spec in specs for variant in spec.variants()}
            raise ValueError(f"no variant matches {pattern!r}; {suggestion(pattern, labels)}")
    unsupported = [spec for spec in specs if not any(map(spec.supports, wanted))]
    if unsupported and (modules or unsupported == specs):
        raise ValueError(
            f"{', '.join(spec.name for spec in unsupported)} cannot be built for {', '.join(map(str, wanted))}: "
            f"see the targets and unit kinds in {specs[0].config.path}"
        )
    # Sorted, so that every job of a CI matrix deals the same hands. Dealing in turn spreads the slow targets.
    work = [
        (spec, variant, target)
        for spec in specs
        for target in sorted(filter(spec.supports, wanted))
        for variant in matching_variants(spec, variants)
    ]
    for spec, _, target in work[:] if with_used else ():
        for other, variant in spec.used():
            if other.supports(target) and (other.name, variant, target) not in [(s.name, v, t) for s, v, t in work]:
                work.append((other, variant, target))
    return Selection(
        [*(Recipe(*item) for item in work[index - 1 :: count]), Recipe(helper_spec(), {}, targets.host())],
        [(spec.name, target) for spec in specs for target in wanted if not spec.supports(target)],
    )

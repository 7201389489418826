"""Reads module configs. Nothing here validates: see `validate`, which `interface` runs on a config it has not met."""

import functools
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ConfigError
from . import paths
from .sources import Snapshot, snapshot
from .targets import Target

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VARIANTS = 4096  # of one module

Variant = Mapping[str, str]  # axis -> value, in the config's order
ConfigPath = str | os.PathLike[str] | None


def label(variant: Variant) -> str:
    return "-".join(variant.values()) or "default"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    import difflib

    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    close = [choice for choice in known if choice.lower() == word.lower()] or close
    return f"did you mean {close[0]!r}?" if close else f"expected one of: {', '.join(known) or '(there is none)'}"


def _syntax(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :].lstrip()
    if rest.startswith(("//", "/*", "#")):
        return 'comments are not allowed; a module may have a "description"'
    if rest[:1] in ("}", "]") and error.doc[: error.pos].rstrip().endswith(","):
        return f"remove the comma before this {rest[0]}"
    return f"{error.msg.removesuffix(' at')} at {repr(rest.splitlines()[0][:30]) if rest else 'the end of the file'}"


class Config:
    """One JSON file, as it was when read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ConfigError("the config's path is empty; expected a JSON file")
        self.path = os.path.abspath(os.fsdecode(path))
        try:
            with open(self.path, "rb") as file:
                text = file.read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise self.error("", f"larger than the limit of {MAX_BYTES} bytes")
            self.data: Any = json.loads(text, object_pairs_hook=self._unique)
        except OSError as error:
            raise self.error("", error.strerror or str(error)) from None
        except json.JSONDecodeError as error:
            raise self.error(f"line {error.lineno}, column {error.colno}", f"not JSON: {_syntax(error)}") from None
        except ValueError as error:
            raise self.error("", f"not JSON in UTF-8: {error}") from None
        except RecursionError:
            raise self.error("", f"nested deeper than the limit of {MAX_DEPTH}") from None

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in pairs:
            if key in merged:
                raise self.error("", f"the key {key!r} stands twice in one object")
            merged[key] = value
        return merged

    def error(self, place: str, cause: str) -> ConfigError:
        return ConfigError(f"{self.path}: {place}: {cause}" if place else f"{self.path}: {cause}")

    @property
    def packaged(self) -> bool:
        return self.path in (paths.BUILTIN_CONFIG, paths.HELPER_CONFIG)

    def validate(self) -> None:
        from .validate import validate

        validate(self)

    def names(self) -> list[str]:
        modules = self.data.get("modules") if isinstance(self.data, dict) else None
        if not modules or not isinstance(modules, dict):
            self.validate()
        return list(self.data["modules"])

    def module(self, name: str) -> "ModuleSpec":
        if name not in self.names():
            self.validate()
            own = " (a module of your own needs its config named too)" if self.packaged else ""
            raise self.error("modules", f"no module {name!r}{own}; {suggestion(str(name), self.names())}")
        return ModuleSpec(self, name)


class ModuleSpec:
    """One module of a config. Its sources are read once, so its keys and its builds always describe the same bytes."""

    def __init__(self, config: Config, name: str) -> None:
        self.config = config
        self.name = name
        self.entry: dict[str, Any] = config.data["modules"][name]
        self.rows: dict[Target, Any] = {}  # launch rows, which `tuning` reads once for each target

    @functools.cached_property
    def sources(self) -> Snapshot:
        try:
            names = [
                self.entry["header"],
                *(unit["source"] for unit in self.entry["units"]),
                *self.entry.get("depends", ()),
            ]
            return snapshot(os.path.dirname(self.config.path), names, self.entry.get("include_dirs", ()))
        except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
            self.config.validate()  # names the place of anything wrong in the config itself
            raise self.config.error(f"modules.{self.name}", str(error)) from None

    @property
    def axes(self) -> dict[str, dict[str, dict[str, str | int]]]:
        return dict(self.entry.get("variants", {}))

    def variants(self) -> list[Variant]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def matching(self, chosen: Variant | str | None, open_axes: Iterable[str] = ()) -> list[Variant]:
        """The variants that a label such as "bfloat16-plain", or a mapping, stands for. A mapping may leave out
        `open_axes`, and axes that have one value."""
        if isinstance(chosen, str):
            by_label = {label(variant): variant for variant in self.variants()}
            if chosen not in by_label:
                raise ValueError(f"{self.name} has no variant {chosen!r}; {suggestion(chosen, by_label)}")
            return [by_label[chosen]]
        if not isinstance(chosen, Mapping | None):
            raise TypeError(f"{self.name}: variant must be a label or a mapping, got {type(chosen).__name__}")
        given = {axis: str(value) for axis, value in (chosen or {}).items()}
        for axis in given.keys() - self.axes.keys():
            raise ValueError(f"{self.name} has no variant axis {axis!r}; it has: {', '.join(self.axes) or 'none'}")
        for axis, values in self.axes.items():
            if given.get(axis) not in values and (axis in given or (len(values) > 1 and axis not in open_axes)):
                raise ValueError(
                    f"{self.name}: variant must give {axis} as one of {', '.join(values)}; got {given.get(axis)!r}"
                )
        return [variant for variant in self.variants() if given.items() <= variant.items()]

    def variant(self, chosen: Variant | str | None) -> Variant:
        return self.matching(chosen)[0]

    def used(self) -> list[tuple["ModuleSpec", Variant]]:
        """What its callers launch beside it."""
        uses = {self.config.module(name): labels for name, labels in self.entry.get("uses", {}).items()}
        return [(spec, spec.variant(each)) for spec, labels in uses.items() for each in labels]

    def units(self, variant: Variant, target: Target) -> list[dict[str, Any]]:
        return [
            unit
            for unit in self.entry["units"]
            if _covers(unit, target) and all(variant[axis] in values for axis, values in unit.get("when", {}).items())
        ]

    def supports(self, target: Target) -> bool:
        """A vendor unit cannot be built for the CPU or the simulator, so one that applies there rules them out."""
        kinds = {unit["kind"] for unit in self.entry["units"] if _covers(unit, target)}
        return _covers(self.entry, target) and bool(kinds) and ("vendor" not in kinds or target.kind in ("gfx", "sm"))


def _covers(entry: dict[str, Any], target: Target) -> bool:
    return any(target.matches(pattern) for pattern in entry.get("targets", ["*"]))


@functools.cache
def _packaged(name: str, path: str) -> ModuleSpec:
    return Config(path).module(name)


def module_spec(name: str, config: ConfigPath = None) -> ModuleSpec:
    """A built-in module is read once in a process; a user's is read afresh each time."""
    return _packaged(name, paths.BUILTIN_CONFIG) if config is None else Config(config).module(name)


def helper_spec() -> ModuleSpec:
    return _packaged("call_helper", paths.HELPER_CONFIG)

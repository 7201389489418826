"""Launch rows: the data that maps shapes to tiles. docs/tuning.md has the format.

The rows that a variant can reach on a target become macros. So they are part of the cache key, only their tiles are
built, and the launcher follows them with no help from Python.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ..errors import ConfigError
from .config import Config, ModuleSpec, Variant, suggestion
from .targets import Target

VERSION = 1
VARIABLE = "AITER_LITE_TUNING"
UNBOUNDED = (1 << 63) - 1
MAX_ROWS = 1000  # of a module in one file

Defines = dict[str, str | int]


class Row(NamedTuple):
    """Each tuple follows the order of its fields in the module's config."""

    when: Mapping[str, Sequence[str]]
    case: int
    up_to: tuple[int, ...]
    tile: tuple[int, ...]
    launch: tuple[int, ...]

    def covers(self, case: int, shape: Sequence[int]) -> bool:
        return case == self.case and all(length <= most for length, most in zip(shape, self.up_to, strict=True))


class _Reader:
    """Checks one file as it reads. A warm start does this too, so it does without a schema validator."""

    def __init__(self, path: str, spec: ModuleSpec) -> None:
        self.file, self.spec, self.form = Config(path), spec, spec.entry["tuning"]

    def mapping(self, place: str, value: Any, known: Any, required: Any = ()) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.file.error(place, f"expected an object, got {value!r}")
        for key in value if known is not None else ():
            if key not in known:
                raise self.file.error(place, f"unknown key {key!r}; {suggestion(key, known)}")
        for key in required:
            if key not in value:
                raise self.file.error(place, f"{key!r} is missing")
        return value

    def member(self, place: str, value: Any, allowed: Sequence[Any] | dict[str, int]) -> Any:
        if isinstance(allowed, dict):
            if type(value) is not int or not allowed["from"] <= value <= allowed["to"]:
                raise self.file.error(
                    place, "expected an integer from {from} to {to}".format(**allowed) + f", got {value!r}"
                )
        elif value not in allowed or type(value) is not type(allowed[0]):
            raise self.file.error(place, f"expected one of {', '.join(map(str, allowed))}, got {value!r}")
        return value

    def texts(self, place: str, value: Any) -> list[str]:
        if not (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
            raise self.file.error(place, f"expected a list of strings, got {value!r}")
        return value

    def fields(self, place: str, row: dict[str, Any], key: str) -> tuple[int, ...]:
        form = self.form[key]
        given = self.mapping(f"{place}.{key}", row[key], form, form)
        return tuple(self.member(f"{place}.{key}.{name}", given[name], allowed) for name, allowed in form.items())

    def rows(self, target: Target) -> Iterator[Row]:
        top = self.mapping("", self.file.data, None, ["version"])
        if top["version"] != VERSION:
            raise self.file.error("version", f"this release reads format version {VERSION}, not {top['version']!r}")
        self.mapping("", top, ["version", "description", "modules"], ["modules"])
        rows = self.mapping("modules", top["modules"], None).get(self.spec.name, [])
        if not isinstance(rows, list) or len(rows) > MAX_ROWS:
            raise self.file.error(f"modules.{self.spec.name}", f"expected a list of at most {MAX_ROWS} rows")
        for index, row in enumerate(rows):
            place = f"modules.{self.spec.name}[{index}]"
            self.mapping(
                place, row, ["targets", "when", "case", "up_to", "tile", "launch", "source"], ["tile", "launch"]
            )
            when = self.mapping(f"{place}.when", row.get("when", {}), self.spec.axes)
            for axis, values in when.items():
                for value in self.texts(f"{place}.when.{axis}", values):
                    self.member(f"{place}.when.{axis}", value, list(self.spec.axes[axis]))
            up_to = self.mapping(f"{place}.up_to", row.get("up_to", {}), self.form["shape"])
            for name, most in up_to.items():
                if type(most) is not int or not 0 < most <= UNBOUNDED:
                    raise self.file.error(f"{place}.up_to.{name}", f"expected a positive integer, got {most!r}")
            cases = self.form["cases"]
            read = Row(
                when,
                cases.index(self.member(f"{place}.case", row.get("case", cases[0]), cases)),
                tuple(up_to.get(name, UNBOUNDED) for name in self.form["shape"]),
                self.fields(place, row, "tile"),
                self.fields(place, row, "launch"),
            )
            if any(
                fnmatchcase(target.arch, each) for each in self.texts(f"{place}.targets", row.get("targets", ["*"]))
            ):
                yield read


def read(path: str, spec: ModuleSpec, target: Target) -> list[Row]:
    return list(_Reader(path, spec).rows(target))


def files(spec: ModuleSpec, target: Target) -> list[str]:
    """Those that exist, in the order in which their rows are tried."""
    own = os.environ.get(VARIABLE)
    if own and not os.path.isdir(own):
        raise ConfigError(f"{VARIABLE} must name a folder of files such as {target.arch}.json, got {own!r}")
    folders = filter(None, [own, os.path.join(os.path.dirname(spec.config.path), spec.entry["tuning"]["folder"])])
    paths = [os.path.join(folder, f"{name}.json") for folder in folders for name in (target.arch, "default")]
    return list(filter(os.path.exists, paths))


def reachable(spec: ModuleSpec, variant: Variant, target: Target) -> list[Row]:
    """The first row that covers a shape wins, so a row whose largest shape an earlier one covers is left out. Where
    rows compete, only one with no limits hides others."""
    if "tuning" not in spec.entry or target.kind not in ("gfx", "sm", "sim"):
        return []
    if target not in spec.rows:
        spec.rows[target] = [row for path in files(spec, target) for row in read(path, spec, target)]
    kept: list[Row] = []
    for row in spec.rows[target]:
        applies = all(variant[axis] in values for axis, values in row.when.items())
        largest = (UNBOUNDED,) * len(row.up_to) if spec.entry["tuning"].get("compete") else row.up_to
        if applies and not any(earlier.covers(row.case, largest) for earlier in kept):
            kept.append(row)
    return kept


def kernel_name(spec: ModuleSpec, case: int, tile: Sequence[int]) -> str:
    return "_".join([spec.name, spec.entry["tuning"]["cases"][case], *map(str, tile)])


def _listed(*values: object) -> str:
    return ",".join(map(str, values))


class Tiles:
    """What the rows add to the units of one recipe."""

    def __init__(self, spec: ModuleSpec, variant: Variant, target: Target) -> None:
        self.spec, self.rows = spec, reachable(spec, variant, target)
        self.tiles = list(dict.fromkeys((row.case, row.tile) for row in self.rows))

    def defines(self, unit: Mapping[str, Any]) -> list[Defines]:
        """The macros of each compilation of a unit."""
        if "tuning" not in self.spec.entry or not (unit.get("each_tile") or unit["kind"] == "launcher"):
            return [{}]
        named = [(kernel_name(self.spec, case, tile), case, tile) for case, tile in self.tiles]
        if unit.get("each_tile"):
            return [
                {"AL_TILE_NAME": name, "AL_TILE_CASE": case, "AL_TILE_FIELDS": _listed(*tile)}
                for name, case, tile in named
            ]
        tiles = (f"AL_TILE({_listed(name, case, *tile)})" for name, case, tile in named)
        rows = (f"AL_ROW({_listed(self.tiles.index((r.case, r.tile)), *r.up_to, *r.launch)})" for r in self.rows)
        return [{"AL_TILES": " ".join(tiles), "AL_ROWS": " ".join(rows)}]

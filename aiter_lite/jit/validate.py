"""Checks a whole config against the JSON Schema, its limits and the files that it names."""

import difflib
import json
import math
import os
from collections.abc import Iterable
from typing import Any

import jsonschema

from . import paths
from .config import MAX_DEPTH, MAX_VARIANTS, Config, ModuleSpec, label, suggestion

_KINDS = {
    "object": "an object",
    "array": "a list",
    "string": "a string",
    "integer": "an integer",
    "boolean": "true or false",
}


def validate(config: Config) -> None:
    """Raises ConfigError, naming the file, the place and the cause."""
    _check_plain(config, config.data, ())
    with open(paths.SCHEMA, "rb") as file:
        errors = list(jsonschema.Draft202012Validator(json.load(file)).iter_errors(config.data))
    if errors:
        # A wrong version explains any other error, and a misspelt key explains a missing one.
        error = min(errors, key=lambda e: (list(e.path) != ["version"], e.validator != "additionalProperties"))
        raise config.error(_place(error.absolute_path), _cause(error))
    for name, module in config.data["modules"].items():
        _check_module(config, ("modules", name), module)


def _place(path: Iterable[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")


def _cause(error: Any) -> str:
    if error.validator == "additionalProperties":
        known = error.schema["properties"]
        key = next(key for key in error.instance if key not in known)
        return f"unknown key {key!r}; {suggestion(key, known)}"
    if error.validator == "enum":
        return f"unknown value {error.instance!r}; {suggestion(str(error.instance), error.validator_value)}"
    if error.validator == "const":
        return f"this release reads format version {error.validator_value}, not {_shown(error.instance)}"
    if error.validator == "type":
        kinds = [error.validator_value] if isinstance(error.validator_value, str) else error.validator_value
        return f"expected {' or '.join(_KINDS[kind] for kind in kinds)}, got {_shown(error.instance)}"
    if error.validator in ("minItems", "minProperties"):
        return "must not be empty"
    if error.validator == "pattern":
        return f"expected {error.schema['title']}, got {_shown(error.instance)}"
    return str(error.message)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:76]} ..."


def _check_plain(config: Config, value: Any, path: tuple[str | int, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise config.error(_place(path), f"nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_plain(config, key, path)
            _check_plain(config, item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_plain(config, item, (*path, index))
    elif (
        isinstance(value, str)
        and path[-1:] != ("description",)
        and any(c < " " or "\ud800" <= c <= "\udfff" for c in value)
    ):
        raise config.error(_place(path), f"{value!r} holds a control character or half a surrogate pair")


def _names_in(folder: str) -> list[str]:
    return next(([*folders, *files] for _, folders, files in os.walk(folder)), [])


def _check_module(config: Config, path: tuple[str, ...], module: dict[str, Any]) -> None:
    axes = module.get("variants", {})
    if (count := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise config.error(_place((*path, "variants")), f"{count} variants; the limit is {MAX_VARIANTS}")

    def check_exists(name: str, *place: str | int, folder: bool = False) -> None:
        full = os.path.join(os.path.dirname(config.path), name)
        if not (os.path.isdir if folder else os.path.isfile)(full):
            near = difflib.get_close_matches(os.path.basename(full), _names_in(os.path.dirname(full)), n=1)
            hint = f"; did you mean {near[0]!r}?" if near and not os.path.exists(full) else ""
            raise config.error(_place((*path, *place)), f"no such {'folder' if folder else 'file'}: {full}{hint}")

    check_exists(module["header"], "header")
    for key in ("depends", "include_dirs"):
        for index, name in enumerate(module.get(key, ())):
            check_exists(name, key, index, folder=key == "include_dirs")
    for name, labels in module.get("uses", {}).items():
        if name not in (modules := config.data["modules"]):
            raise config.error(_place((*path, "uses")), f"no module {name!r}; {suggestion(name, modules)}")
        known = [*map(label, ModuleSpec(config, name).variants())]
        for each in set(labels) - set(known):
            raise config.error(_place((*path, "uses", name)), f"no variant {each!r}; {suggestion(each, known)}")
    if "tuning" in module:
        check_exists(module["tuning"]["folder"], "tuning", "folder", folder=True)
    for index, unit in enumerate(module["units"]):
        if unit.get("each_tile") and "tuning" not in module:
            raise config.error(_place((*path, "units", index, "each_tile")), 'needs "tuning" in the module')
        check_exists(unit["source"], "units", index, "source")
        place = _place((*path, "units", index, "when"))
        for axis, values in unit.get("when", {}).items():
            if axis not in axes:
                raise config.error(place, f"unknown axis {axis!r}; {suggestion(axis, axes)}")
            for value in set(values) - axes[axis].keys():
                raise config.error(f"{place}.{axis}", f"unknown value {value!r}; {suggestion(value, axes[axis])}")

"""Tuned launch rows, their score on shapes that the tuner did not see, and their file."""

import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..arrays.view import Shape
from ..jit import tuning
from ..jit.config import Config

JsonRow = dict[str, Any]


class HeldOut(NamedTuple):
    shape: Shape
    microseconds: float  # of the rows' choice
    best: float  # of any candidate


class Tuned(NamedTuple):
    mode: str
    rows: list[JsonRow]
    held_out: list[HeldOut]
    spilled: int = 0  # candidate tiles

    @property
    def score(self) -> float:
        """The share of the best candidate's speed, in geometric mean."""
        return statistics.geometric_mean(each.best / each.microseconds for each in self.held_out)


def json_row(weight: str, case: str, up_to: JsonRow, tile: JsonRow, launch: JsonRow, units: int) -> JsonRow:
    source = f"measured: {units} compute units"
    return {
        "when": {"weight": [weight]},
        "case": case,
        "up_to": up_to,
        "tile": tile,
        "launch": launch,
        "source": source,
    }


def random_layer(rng: np.random.Generator) -> tuple[int, int]:
    """Outputs and K."""
    outputs, k = (512 * round(math.exp(rng.uniform(*np.log([1024, most]))) / 512) for most in (24576, 12288))
    return outputs, k


def write(path: Path, module: str, tuned: Sequence[Tuned]) -> None:
    """Replaces the rows of the same weight and case, and keeps the rest of the file, which must be valid."""
    content: dict[str, Any] = Config(path).data if path.exists() else {"version": tuning.VERSION, "modules": {}}
    new = [row for each in tuned for row in each.rows]

    def table_of(row: Mapping[str, Any]) -> object:
        return row.get("when"), row.get("case", "plain")

    replaced = list(map(table_of, new))
    content["modules"][module] = new + [
        row for row in content["modules"].get(module, []) if table_of(row) not in replaced
    ]
    lists = [
        f"    {json.dumps(name)}: [\n" + ",\n".join(f"      {json.dumps(row)}" for row in rows) + "\n    ]"
        for name, rows in content.pop("modules").items()
    ]
    head = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in content.items())
    (draft := path.with_suffix(f".{os.getpid()}.tmp")).write_text(
        "{\n" + head + '  "modules": {\n' + ",\n".join(lists) + "\n  }\n}\n"
    )
    draft.replace(path)

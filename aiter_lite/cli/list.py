"""`aiter-lite list`."""

from collections.abc import Sequence
from typing import Any

import click

from ..jit import cache
from ..jit.config import ModuleSpec, label
from ..jit.interface import interface
from ..jit.recipe import Recipe
from ..jit.targets import Target
from ._options import chosen_modules, config_option, json_option, modules_argument, targets_option
from ._output import print_json, print_table


def _describe(spec: ModuleSpec, targets: Sequence[Target]) -> dict[str, Any]:
    verdicts: dict[str, bool] = {}
    return {
        "name": spec.name,
        "description": spec.entry.get("description", ""),
        "functions": list(interface(spec)),
        "axes": {axis: list(values) for axis, values in spec.axes.items()},
        "variants": [label(variant) for variant in spec.variants()],
        "units": [unit["source"] for unit in spec.entry["units"]],
        "cached": {
            str(target): [label(v) for v in spec.variants() if cache.find(Recipe(spec, v, target), verdicts)]
            if spec.supports(target)
            else None
            for target in targets
        },
    }


@click.command()
@modules_argument
@targets_option
@config_option
@json_option
def command(modules: Sequence[str], targets: Sequence[Target], config: str | None, as_json: bool) -> None:
    """List modules, their variants, and how many are cached."""
    described = [_describe(spec, targets) for spec in chosen_modules(modules, config)]
    if as_json:
        print_json({"modules": described})
        return
    rows = [
        [
            module["name"],
            module["description"],
            "\n".join(f"{axis}: {', '.join(values)}" for axis, values in module["axes"].items()),
            "\n".join(module["functions"]),
            "\n".join(
                f"{target}: {'unsupported' if cached is None else f'{len(cached)}/{len(module["variants"])}'}"
                for target, cached in module["cached"].items()
            ),
        ]
        for module in described
    ]
    print_table(["module", "description", "variants", "functions", "cached"], rows)

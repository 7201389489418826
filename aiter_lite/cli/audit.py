"""aiter-lite audit"""

import itertools
import sys
from collections.abc import Sequence

import click

from ..audit import Kernel, audit
from ..jit.config import label
from ..jit.recipe import Recipe
from ..jit.selection import select
from ..jit.targets import Target
from ._options import config_option, json_option, modules_argument, targets_option, usage_errors, variant_option
from ._output import print_json, print_table

_RESOURCES = ("vgprs", "sgprs", "lds", "scratch", "spills")
_LOOP = ("lds_reads", "exposed_reads", "operand_registers")


def _print(target: Target, rows: Sequence[tuple[Recipe, Kernel]]) -> None:
    """Most kinds of instruction occur in few families, so those that no kernel holds get a line, not a column."""
    kinds = list(rows[0][1].instructions)
    used = [kind for kind in kinds if any(kernel.instructions[kind] for _, kernel in rows)]
    looped = _LOOP if any(kernel.loop for _, kernel in rows) else ()
    print_table(
        ["module", "variant", "kernel", *_RESOURCES, "waves", *used, *looped],
        (
            [
                recipe.spec.name,
                label(recipe.variant),
                kernel.name,
                *(getattr(kernel, name) for name in _RESOURCES),
                f"{kernel.occupancy}/{kernel.max_occupancy}",
                *(kernel.instructions[kind] for kind in used),
                *(kernel.loop and kernel.loop[name] for name in looped),
            ]
            for recipe, kernel in rows
        ),
        title=str(target),
    )
    click.echo(f"in no kernel: {', '.join(kind for kind in kinds if kind not in used) or '-'}\n")


@click.command()
@modules_argument
@targets_option
@config_option
@variant_option
@json_option
def command(
    modules: Sequence[str], targets: Sequence[Target], config: str | None, variants: Sequence[str], as_json: bool
) -> None:
    """Show each GPU kernel's registers, occupancy and instructions.

    Builds what is not cached, and needs no GPU. The exit status is 1 if a kernel spills or uses scratch.
    """
    for target in targets:
        if target.kind not in ("gfx", "sm"):
            raise click.UsageError(f"audit reads GPU code, and {target} has none; pass --target gfx942, say, or sm_90")
    with usage_errors():
        *recipes, _call_helper = select(modules, targets, config, variants).recipes
    rows = [(recipe, kernel) for recipe, kernels in zip(recipes, audit(recipes), strict=True) for kernel in kernels]
    if not rows:
        raise click.ClickException(f"no kernel of these modules is built for {', '.join(map(str, targets))}")
    if as_json:
        print_json(
            [
                {"module": recipe.spec.name, "variant": label(recipe.variant), "target": str(recipe.target)}
                | kernel._asdict()
                | {"faults": kernel.faults}
                for recipe, kernel in rows
            ]
        )
    else:
        for target, group in itertools.groupby(rows, lambda row: row[0].target):
            _print(target, list(group))
    faulty = [f"{kernel.name} in {recipe}: {', '.join(kernel.faults)}" for recipe, kernel in rows if kernel.faults]
    if faulty:
        click.echo("\n".join(faulty), err=True)
        sys.exit(1)

"""`aiter-lite tune`."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path

import click

from ..bench import devices_of
from ..jit import tuning
from ..jit.config import module_spec
from ..jit.runtimes import runtime
from ..jit.targets import Target
from ..tuner import rows
from ._options import json_option, targets_option
from ._output import print_json, print_table

MODULES = ("skinny_gemm", "gemm")  # their tuners are imported late: ml_dtypes would slow down every --help


@click.command()
@click.argument("modules", type=click.Choice(MODULES), nargs=-1, metavar="[MODULE]...")
@targets_option
@click.option("--mode", "modes", multiple=True, help="Such as dense, fp8 or int4. The default is all.")
@click.option(
    "--output",
    envvar=tuning.VARIABLE,
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help=f"The folder for ARCH.json. The default is {tuning.VARIABLE}.",
)
@click.option("--held-out", default=10, type=click.IntRange(1), help="Shapes to score on, for each class of tokens.")
@json_option
def command(
    modules: Sequence[str], targets: Sequence[Target], modes: Sequence[str], output: Path, held_out: int, as_json: bool
) -> None:
    """Time every tile that does not spill on this machine's GPU, and write the launch rows that suit it."""
    tuners = {module: importlib.import_module(f"..tuner.{module}", __package__) for module in modules or MODULES}
    known = dict.fromkeys(mode for tuner in tuners.values() for mode in tuner.MODES)
    if unknown := [mode for mode in modes if mode not in known]:
        raise click.UsageError(f"{' and '.join(tuners)} has no mode {' or '.join(unknown)}, only {', '.join(known)}")
    wanted = {
        module: own for module, tuner in tuners.items() if (own := [m for m in tuner.MODES if m in (modes or known)])
    }
    target = targets[0]
    if len(targets) > 1 or target.kind not in ("gfx", "sm") or not (devices := devices_of(target)):
        raise click.UsageError(f"--target must name one GPU of this machine, got {', '.join(map(str, targets))}")
    path = output / f"{target.arch}.json"
    try:  # before the measurements, so that none is wasted
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--output") from None
    if not os.access(output, os.W_OK):
        raise click.BadParameter(f"expected a writable folder, got {str(output)!r}", param_hint="--output")
    for module in MODULES if path.exists() else ():
        tuning.read(str(path), module_spec(module), target)

    units = runtime(devices[0].kind).compute_units(devices[0].number)
    tuned: dict[str, list[rows.Tuned]] = {}
    for module, own in wanted.items():
        click.echo(f"aiter_lite: tuning {module} for {', '.join(own)}", err=True)
        for each in tuners[module].tune(target, devices[0], own, units, held_out):
            tuned.setdefault(module, []).append(each)
            rows.write(path, module, [each])

    if not tuned:
        raise click.UsageError(f"{target} has no tiles of its own for {' or '.join(modes)}")
    if as_json:
        tables = {
            module: {
                each.mode: {
                    "rows": len(each.rows),
                    "spilled_tiles": each.spilled,
                    "score": each.score,
                    "held_out": [h._asdict() for h in each.held_out],
                }
                for each in own
            }
            for module, own in tuned.items()
        }
        print_json({"target": str(target), "file": str(path), "modules": tables})
        return
    cells = [
        [
            module,
            each.mode,
            each.spilled,
            len(each.rows),
            len(each.held_out),
            f"{each.score:.1%}",
            f"{min(h.best / h.microseconds for h in each.held_out):.1%}",
        ]
        for module, own in tuned.items()
        for each in own
    ]
    print_table(
        ["module", "mode", "tiles that spill", "rows", "held out", "of the best tile", "at worst"], cells, str(target)
    )
    click.echo(f"wrote {path}; ops and prewarm follow it when {tuning.VARIABLE}={output.resolve()}")

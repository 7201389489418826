"""`aiter-lite bench`."""

import contextlib
import fnmatch
import itertools
import re
from collections.abc import Sequence

import click

from ..arrays.view import Shape
from ..bench import devices_of, family, harness
from ..bench.workload import Family, Workload
from ..jit.config import suggestion
from ..jit.targets import Target
from ._bench_report import plot_results, print_results
from ._options import chosen_modules, json_option, modules_argument, plot_option, targets_option, usage_errors
from ._output import print_json, progress_bar


def _parse_shapes(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> list[Shape]:
    for text in texts:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", text):
            raise click.BadParameter(f"expected positive lengths such as 256x4096, got {text!r}")
    return [tuple(map(int, text.split("x"))) for text in texts]


def _workloads(of: Family, patterns: Sequence[str], shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[Workload]:
    """A mode and a shape that do not fit each other are left out, unless nothing is left."""
    modes = [
        mode
        for mode in (*of.modes, *of.optional_modes)
        if any(fnmatch.fnmatchcase(mode, pattern) for pattern in patterns)
    ]
    for dtype in set(dtypes) - set(of.dtypes):
        raise ValueError(f"unknown dtype {dtype!r}; {suggestion(dtype, of.dtypes)}")
    cases = list(itertools.product(modes if patterns else of.usual_modes, dtypes or ["bfloat16"], shapes))
    found = []
    for mode, dtype, shape in cases:
        with contextlib.suppress(ValueError):
            found.append(of.workload(mode, shape, dtype))
    return found or [of.workload(mode, shape, dtype) for mode, dtype, shape in cases]


@click.command()
@modules_argument
@targets_option
@click.option("--mode", "patterns", multiple=True, metavar="GLOB", help="Modes such as add or 'norm-fp8*'.")
@click.option("--shape", "shapes", multiple=True, metavar="AxB", callback=_parse_shapes, help="Such as 256x4096.")
@click.option("--dtype", "dtypes", multiple=True, metavar="NAME", help="The default is bfloat16.")
@click.option("--sweep", is_flag=True, help="A grid of shapes, as --plot takes by default.")
@click.option("--cached", is_flag=True, help="Reuse one set of buffers, rather than defeat the caches.")
@plot_option
@json_option
def command(
    modules: Sequence[str],
    targets: Sequence[Target],
    patterns: Sequence[str],
    shapes: Sequence[Shape],
    dtypes: Sequence[str],
    sweep: bool,
    cached: bool,
    plot: str | None,
    as_json: bool,
) -> None:
    """Time the built-in kernels beside a copy or a read of as many bytes. Each result is checked before it is timed."""
    if len(targets) > 1 or not (devices := devices_of(targets[0])):
        raise click.UsageError(
            f"--target must name one target that this machine runs, got {', '.join(map(str, targets))}"
        )
    families = [family(spec.name) for spec in chosen_modules(modules, None)]
    known = [mode for of in families for mode in (*of.modes, *of.optional_modes)]
    for pattern in (pattern for pattern in patterns if not fnmatch.filter(known, pattern)):
        raise click.UsageError(f"no mode matches {pattern!r}; {suggestion(pattern, known)}")
    with usage_errors():
        workloads = {  # families may share some
            str(workload): workload
            for of in families
            for workload in _workloads(
                of, patterns, shapes or (of.sweep_shapes if sweep or plot else of.usual_shapes), dtypes
            )
        }
    results: list[harness.Result] = []
    with progress_bar("timing") as progress:
        for workload in workloads.values():
            if progress:
                progress(len(results), len(workloads))
            results.append(harness.measure(workload, devices[0], cached=cached))
    title = f"{targets[0]} on {devices[0]}"
    if as_json:
        print_json({"target": str(targets[0]), "cached": cached, "results": [result.as_json() for result in results]})
    else:
        print_results(results, title)
    if plot:
        plot_results(results, title, plot)

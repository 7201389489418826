"""`aiter-lite bench-build`."""

from collections.abc import Sequence
from typing import Any

import click

from ..jit import build_bench
from ..jit.build_bench import Case, title
from ..jit.selection import select
from ._options import json_option, plot_option, selection_options, usage_errors
from ._output import print_json, print_table, size_text


def _print_steps(case: Case) -> None:
    print_table(
        [*(names := ("module", "variant", "unit", "kind")), "start s", "time s", "kernels"],
        [
            [*(s[name] for name in names), f"{s['start_s']:.2f}", f"{s['seconds']:.2f}", s["kernels"] or None]
            for s in case["steps"]
        ],
        f"{title(case)} ({case['jobs']} jobs; {'; '.join(case['compilers'])})",
    )
    chain = [f"{step['unit']} {step['seconds']:.2f} s" for step in case["slowest_chain"]]
    click.echo(f"slowest chain: {' -> '.join([f'setup {case["setup_s"]:.2f} s', *chain])}\n")


def _print_summary(cases: Sequence[Case], compared: bool) -> None:
    headings = ["build", "variants", "kernels", "wall s", "range s", "CPU s", "peak memory", "size"]
    rows = [
        [
            title(case),
            len(case["variants"]),
            case["kernels"],
            f"{case['wall_s']:.2f}",
            f"{min(case['wall_runs_s']):.2f}-{max(case['wall_runs_s']):.2f}",
            f"{case['cpu_s']:.2f}",
            size_text(case["peak_memory_bytes"]),
            size_text(case["library_bytes"]),
            *([f"{case['ratio']:.2f}" if "ratio" in case else "new"] if compared else []),
        ]
        for case in cases
    ]
    print_table([*headings, "ratio"] if compared else headings, rows)


@click.command()
@selection_options
@click.option("--repeat", default=3, type=click.IntRange(1), show_default=True, help="Cold builds of each case.")
@click.option("--only", type=click.Choice(["first-call", "family"]), help="Measure one of the two, not both.")
@plot_option
@click.option("--baseline", metavar="FILE", help="An earlier --json report to compare wall times with.")
@click.option("--max-ratio", type=float, metavar="R", help="Exit with 1 if a build takes over R times the baseline's.")
@json_option
def command(
    repeat: int,
    only: str | None,
    plot: str | None,
    baseline: str | None,
    max_ratio: float | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Time cold builds, of a first call and of a whole family."""
    if max_ratio is not None and not (baseline and max_ratio > 0):
        raise click.UsageError("--max-ratio must be positive, and needs --baseline")
    with usage_errors():
        scopes = [only.replace("-", " ")] if only else build_bench.SCOPES
        planned = list(build_bench.cases(select(wanted=chosen.pop("targets"), **chosen), scopes))
        before = build_bench.read_baseline(baseline) if baseline else {}
    if baseline and not any(title({"module": s.name, "target": t, "scope": c}) in before for s, t, c, _ in planned):
        raise click.UsageError(f"{baseline} has none of these builds; it has: {'; '.join(before) or 'nothing'}")
    cases = []
    for arguments in planned:
        cases.append(case := build_bench.measure(*arguments, repeat))
        if title(case) in before:
            case["ratio"] = round(case["wall_s"] / before[title(case)], 3)
        if not as_json:
            _print_steps(case)
    print_json({"repeat": repeat, "cases": cases}) if as_json else _print_summary(cases, bool(baseline))
    if plot:
        from ._timeline import draw

        draw(cases, plot)
    if slower := [case for case in cases if max_ratio and case.get("ratio", 0) > max_ratio]:
        lines = [f"\n  {title(case)}: {case['ratio']:.2f} times {before[title(case)]:.2f} s" for case in slower]
        raise click.ClickException(f"slower than {max_ratio:g} times the baseline:{''.join(lines)}")

"""How reports are printed."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives what takes the steps done and the steps in all, or None if stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def size_text(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Columns of numbers are aligned right. Nothing is cut short or wrapped when the output is not a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        numeric = all(row[index][:1].isdigit() or not row[index] for row in cells)
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    if title:
        click.echo(title)
    console = Console(width=None if sys.stdout.isatty() else 1000, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(map(str.rstrip, captured.get().splitlines())))

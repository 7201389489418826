"""`aiter-lite prewarm`."""

import re
import sys
from collections.abc import Sequence

import click

from ..jit.prewarming import prewarm
from ..jit.selection import select
from ..jit.targets import Target
from ._options import json_option, selection_options, usage_errors
from ._output import print_json, progress_bar


def _parse_shard(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, int]:
    if not (numbers := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise click.BadParameter(f"expected I/N, such as 1/4, got {text!r}")
    return int(numbers[1]), int(numbers[2])


@click.command()
@selection_options
@click.option("--shard", default="1/1", metavar="I/N", callback=_parse_shard, help="Only the I-th of N shares.")
@click.option("--check", is_flag=True, help="Build nothing; list the gaps, and exit with 1 if there are any.")
@click.option("--key", "only_key", is_flag=True, help="Build nothing; print only the key for a CI cache step.")
@json_option
def command(
    modules: Sequence[str],
    targets: list[Target],
    config: str | None,
    variants: Sequence[str],
    shard: tuple[int, int],
    check: bool,
    only_key: bool,
    as_json: bool,
) -> None:
    """Build modules into the cache, with no GPU."""
    if only_key:
        if check:
            raise click.UsageError("give --key or --check, not both")
        with usage_errors():
            key = select(modules, targets, config, variants, shard, with_used=True).key
        print_json({"key": key}) if as_json else click.echo(key)
        return
    with usage_errors(), progress_bar("building") as progress:
        result = prewarm(
            *modules,
            targets=map(str, targets),
            config=config,
            variants=variants,
            shard=shard,
            check=check,
            progress=progress,
        )
    if as_json:
        print_json(result._asdict())
    else:
        for name in result.skipped:
            click.echo(f"skipped: {name}: its config rules that target out")
        for name, reason in result.missing.items():
            click.echo(f"missing: {name}: {reason}")
        outcome = f"{len(result.missing)} missing" if check else f"{len(result.built)} built"
        click.echo(f"{outcome}, {len(result.cached)} already cached\ncache: {result.cache}\nkey: {result.key}")
    if result.missing:
        sys.exit(1)

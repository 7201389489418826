"""Times every command as a user runs it, on a warm cache, beside Python importing numpy."""

import os
import shlex
import subprocess
import sys
import tempfile
import time

from aiter_lite.cli._output import print_table

COMMANDS = [
    "--help",
    "list",
    "prewarm rmsnorm --target gfx942",
    "prewarm rmsnorm --target gfx942 --check",
    "audit rmsnorm --target gfx942",
    "bench rmsnorm --mode norm --shape 64x4096",
    "bench-build rmsnorm --target gfx950 --variant bfloat16-plain",
    "compile-commands rmsnorm --target gfx942",
    "tune --help",
    "doctor",
    "doctor --selftest",
    "new kernel_{run}",
    "cache ls",
    "cache verify",
    "cache gc --max-size 1G",
    "cache clear",
]


def least_seconds(arguments: str, folder: str) -> float:
    """The first run fills the cache."""
    times, variables = [], {**os.environ, "AITER_LITE_CACHE": os.path.join(folder, "cache")}
    for run in range(3):
        start, command = time.perf_counter(), [sys.executable, *shlex.split(arguments.format(run=run))]
        subprocess.run(command, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = ["-c 'import numpy'", *(f"-m aiter_lite {command}" for command in COMMANDS)]
        print_table(["python", "s"], [[line, f"{least_seconds(line, scratch):.2f}"] for line in lines])

"""Draws the plots of the performance pages from the files in docs/results."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

RESULTS = Path(__file__).parents[1] / "docs" / "results"
FAMILIES = ("rmsnorm", "skinny_gemm", "gemm", "exl3", "attention")
PEERS = {"torch", "torch.compile", "numpy", "flashinfer", "flash", "cudnn"}
MOST_MODES = 6  # a suite with more gets one line for all of them
Leads = Mapping[str, Sequence[float]]


def read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def save(figure: Figure, name: str) -> None:
    figure.savefig(RESULTS / f"{name}.png", dpi=80)


def draw_leads(name: str, panels: Mapping[str, Leads]) -> None:
    """A line of dots for each label, with a bar at their geometric mean."""
    lines = max(map(len, panels.values()))
    figure = Figure((12, 1.2 + 0.22 * lines), layout="constrained")
    for axes, (title, leads) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for line, values in enumerate(leads.values()):
            axes.plot(values, [line] * len(values), ".", color="tab:blue", alpha=0.45)
            axes.plot(statistics.geometric_mean(values), line, "|", color="tab:red", markersize=12, markeredgewidth=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.locator_params("x", numticks=7)
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
        axes.set_yticks(range(len(leads)), list(leads), fontsize=9)
        axes.set(title=title, xlabel="times the faster peer's speed", ylim=(lines - 0.5, -0.5))
    save(figure, name)


def family_leads(family: str) -> dict[str, Leads]:
    panels: dict[str, dict[str, list[float]]] = {"H100": defaultdict(list), "CPU": defaultdict(list)}
    for path in sorted(RESULTS.glob(f"{family}-*.json")):
        suite = path.stem.removeprefix(f"{family}-")
        rows = [row for row in read(path.stem) if "times" in row and row["times"].keys() & PEERS]
        by_mode = len({row["mode"] for row in rows}) <= MOST_MODES
        for row in rows:
            times = {name: own["microseconds"] for name, own in row["times"].items()}
            label = f"{suite}: {row['mode'].removeprefix(f'{suite}-')}" if by_mode else suite
            lead = min(times[peer] for peer in times.keys() & PEERS) / times["aiter_lite"]
            panels["CPU" if "cpu" in suite else "H100"][label].append(lead)
    return dict(panels)


def sweep_leads(machine: str, key: str) -> Leads:
    """JAX's fixed cost would hide the differences between ops."""
    leads = defaultdict(list)
    for row in read(f"sweep-{machine.lower()}"):
        if key == "interface" or row["interface"] != "jax":
            leads[row[key]].append(row["peer_us"] / row["us"])
    return leads


def draw_model() -> None:
    figure = Figure((12, 2.8), layout="constrained")
    panels = (
        ("gpu", ", ms", "H100, Llama-3-8B: ms a token"),
        ("cpu", ", tokens/s", "CPU, SmolLM2-135M: tokens a second"),
    )
    for axes, (suite, unit, title) in zip(figure.subplots(1, 2), panels, strict=True):
        bars = {name.removesuffix(unit): value for name, value in read(f"llm-{suite}").items() if name.endswith(unit)}
        colours = ["tab:blue" if name.startswith("aiter_lite") else "tab:gray" for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="{:.3g}", padding=2)
        axes.invert_yaxis()
        axes.set(title=title, xmargin=0.1)
    save(figure, "llm")


if __name__ == "__main__":
    for family in FAMILIES:
        draw_leads(family, family_leads(family))
    for key in "op", "interface":
        draw_leads(f"sweep-{key}s", {machine: sweep_leads(machine, key) for machine in ("H100", "CPU")})
    draw_model()

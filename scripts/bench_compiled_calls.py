"""Host time of rms_norm inside torch.compile, on each device present.

Entering a graph costs the same whatever it holds, so the cost of an op is the difference between two graphs.
"""

import json
import timeit
from typing import Any

import torch

import aiter_lite as al

BATCH = 100  # calls between waits, few enough that a GPU's queue never fills


def microseconds(device: str, ops: int) -> float:
    x, weight = torch.ones(1, 64, device=device), torch.ones(64, device=device)

    def chain(x: Any) -> Any:
        for _ in range(ops):
            x = al.rms_norm(x, weight, 1e-6)
        return x

    compiled = torch.compile(chain, fullgraph=True, dynamic=False)
    times = timeit.repeat(lambda: compiled(x), getattr(torch, device).synchronize, number=BATCH, repeat=51)
    return min(times) / BATCH * 1e6


def main() -> None:
    report: dict[str, float] = {}
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        one, five = (microseconds(device, ops) for ops in (1, 5))
        report |= {f"{device}, a graph of one op": one, f"{device}, each further op": (five - one) / 4}
    print(json.dumps({"microseconds": report}, indent=2))


if __name__ == "__main__":
    main()

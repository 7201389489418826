"""What is known of one compiled kernel, in the same terms for both vendors."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple


class Kernel(NamedTuple):
    name: str
    max_threads: int  # of a block, as declared
    vgprs: int  # of a lane, AGPRs included
    sgprs: int | None  # of a wave; None on NVIDIA
    lds: int  # static bytes of a block
    scratch: int  # bytes of a lane
    dynamic_stack: bool  # it needs scratch beyond that, of a size known only at run time
    spills: int  # registers on AMD; stores to local memory on NVIDIA
    occupancy: int  # waves on a SIMD, or warps on a quarter of an SM
    max_occupancy: int
    instructions: dict[str, int]
    loop: dict[str, int] | None = None  # the fields of loop.Loop, on AMD

    @property
    def faults(self) -> list[str]:
        found = {
            f"{self.spills} spills": self.spills,
            f"{self.scratch} bytes of scratch a lane": self.scratch,
            "a dynamic stack in scratch": self.dynamic_stack,
        }
        return [text for text, present in found.items() if present]


class Core(NamedTuple):
    """What a block must fit in: a CU, a WGP or an SM."""

    wave: int  # lanes
    max_waves: int  # of a SIMD
    registers: int  # of a lane of a SIMD
    granule: int  # registers are allotted in multiples of this
    lds: int  # bytes
    max_blocks: int  # of more than one wave
    simds: int = 4

    def occupancy(self, registers: int, lds: int, max_threads: int) -> int:
        """Resident waves on a SIMD, with the best block size that the kernel allows."""
        by_registers = self.registers // (math.ceil(max(registers, 1) / self.granule) * self.granule)
        slots = self.max_waves * self.simds
        by_blocks = max(
            waves * min(slots // waves, self.lds // max(lds, 1), self.max_blocks if waves > 1 else slots)
            for waves in range(1, math.ceil(max_threads / self.wave) + 1)
        )
        return min(by_registers, math.ceil(by_blocks / self.simds))


def count(patterns: Mapping[str, str], instructions: str) -> dict[str, int]:
    """`instructions` has one on each line, starting with its mnemonic."""
    return {name: len(re.findall(f"^(?:{pattern})", instructions, re.M)) for name, pattern in patterns.items()}

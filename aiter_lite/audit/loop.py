"""How the loop around an AMD kernel's matrix instructions gets their operands from LDS."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MATRIX = r"v_(?:s?mfma|s?wmma)"
_READ = r"ds_(?:read|load)"


class Loop(NamedTuple):
    matrix: int  # instructions
    lds_reads: int  # that feed them
    exposed_reads: int  # of those, the ones that the very next matrix instruction must wait for
    operand_registers: int  # the most that those reads hold at once


class _Instruction(NamedTuple):
    name: str
    operands: list[set[str]]  # the vector registers of each
    address: int
    target: int | None  # of a branch


def _registers(operand: str) -> set[str]:
    found = re.match(r"\s*([va])(?:(\d+)|\[(\d+):(\d+)\])", operand)
    first, last = (int(found[2] or found[end]) for end in (3, 4)) if found else (0, -1)
    return {f"{found[1]}{number}" for number in range(first, last + 1)} if found else set()


def _parse(listing: str) -> list[_Instruction]:
    """A branch's operand counts words from the next instruction, in 16 bits."""
    parsed = []
    for name, rest, at in re.findall(r"^(\w+)(.*?)// (\w+):", listing, re.M):
        address, branches = int(at, 16), re.match(r"s_c?branch", name)
        target = address + 4 + 4 * ((int(rest) + 0x8000) % 0x10000 - 0x8000) if branches else None
        parsed.append(_Instruction(name, list(map(_registers, rest.split(","))), address, target))
    return parsed


def _innermost(code: Sequence[_Instruction]) -> list[_Instruction]:
    """The shortest stretch that ends with a branch to its start, and holds every matrix instruction."""
    places = [each.address for each in code if re.match(MATRIX, each.name)]
    spans = [
        range(each.target, each.address + 1)
        for each in code
        if places and each.target is not None and each.target <= places[0] and each.address > places[-1]
    ]
    span = min(spans, key=len, default=range(0))
    return [each for each in code if each.address in span]


def matrix_loop(listing: str) -> Loop | None:
    """Of llvm-objdump's text for one kernel. None unless LDS feeds matrix instructions in a loop."""
    body = [each for each in _innermost(_parse(listing)) if re.match(f"{MATRIX}|{_READ}", each.name)]
    held = [0] * len(body)
    reads = exposed = 0
    for start, read in enumerate(body):
        if not re.match(_READ, read.name):
            continue
        # For each register that it fills: the steps until each use, once round the loop or until it is filled again.
        uses: dict[str, list[int]] = {register: [] for register in read.operands[0]}
        alive, multiplies, first_use = set(uses), 0, None
        for step in range(1, len(body)):
            later = body[(start + step) % len(body)]
            if re.match(MATRIX, later.name):
                for register in alive & (later.operands[1] | later.operands[2]):
                    uses[register].append(step)
                    first_use = multiplies if first_use is None else first_use
                multiplies += 1
            alive -= later.operands[0]
        reads, exposed = reads + (first_use is not None), exposed + (first_use == 0)
        for steps in uses.values():
            for step in range(max(steps, default=0)):
                held[(start + step) % len(body)] += 1
    return Loop(sum(bool(re.match(MATRIX, each.name)) for each in body), reads, exposed, max(held)) if reads else None

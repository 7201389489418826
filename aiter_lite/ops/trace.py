"""Turns one run of an op's checks into a program that the call helper can run on later calls.

The checks see each pointer, length and stride as a Sym: an integer that records the arithmetic done on it. Branching on
one records a guard. A later call whose values pass the same guards would have taken the same path, so it needs no
Python. Use `&` and `|` on conditions where either outcome is fine: `and` and `or` branch, and so split the plan.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# In the order of Opcode in csrc/helper/plan.h.
_ADD, _SUB, _MUL, _SHIFT, _DIV, _MOD, _AND, _OR, _MIN, _MAX, _EQUAL, _LESS, _FLOAT, _TO_REAL, _COPY, _POINT, _EXPECT = (
    range(17)
)
_EVALUATE: dict[int, Callable[[int, int], int]] = {
    _ADD: operator.add,
    _SUB: operator.sub,
    _MUL: operator.mul,
    _SHIFT: operator.rshift,
    _DIV: operator.floordiv,
    _MOD: operator.mod,
    _AND: operator.and_,
    _OR: operator.or_,
    _MIN: min,
    _MAX: max,
    _EQUAL: operator.eq,
    _LESS: operator.lt,
}
_IDENTITY = {_ADD: 0, _SUB: 0, _MUL: 1, _SHIFT: 0, _OR: 0}
MAX_REGISTERS = 4096

_Register = tuple[int, int]  # (0 for an input, 1 for a constant, 2 for a result; its number among those)


class Sym:
    """A 64-bit integer, whose value in this call is `value`. int() of one pins the plan to that value."""

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: "Trace", register: _Register, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    def __repr__(self) -> str:
        return repr(self.value)

    def __bool__(self) -> bool:
        return self.trace.expect(self)

    def __index__(self) -> int:
        bool(self == self.value)
        return self.value

    def __add__(self, other: "Int") -> "Sym":
        return self.trace.apply(_ADD, self, other)

    def __sub__(self, other: "Int") -> "Sym":
        return self.trace.apply(_SUB, self, other)

    def __rsub__(self, other: int) -> "Sym":
        return self.trace.apply(_SUB, other, self)

    def __mul__(self, other: "Int") -> "Sym":
        return self.trace.apply(_MUL, self, other)

    def __and__(self, other: "Int") -> "Sym":
        return self.trace.apply(_AND, self, other)

    def __or__(self, other: "Int") -> "Sym":
        return self.trace.apply(_OR, self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __floordiv__(self, other: "Int") -> "Sym":
        if _is_power_of_two(other):
            return self.trace.apply(_SHIFT, self, int(other).bit_length() - 1)
        return self.trace.apply(_DIV, self, _positive(other))

    def __mod__(self, other: "Int") -> "Sym":
        return self & (other - 1) if _is_power_of_two(other) else self.trace.apply(_MOD, self, _positive(other))

    def __abs__(self) -> "Sym":
        return self.max(0 - self)

    def min(self, other: "Int") -> "Sym":
        return self.trace.apply(_MIN, self, other)

    def max(self, other: "Int") -> "Sym":
        return self.trace.apply(_MAX, self, other)

    def __eq__(self, other: "Int") -> "Sym":  # type: ignore[override]
        return self.trace.apply(_EQUAL, self, other)

    def __ne__(self, other: "Int") -> "Sym":  # type: ignore[override]
        return (self == other) == 0

    def __lt__(self, other: "Int") -> "Sym":
        return self.trace.apply(_LESS, self, other)

    def __gt__(self, other: "Int") -> "Sym":
        return self.trace.apply(_LESS, other, self)

    def __le__(self, other: "Int") -> "Sym":
        return (self > other) == 0 if isinstance(other, Sym) else self < other + 1

    def __ge__(self, other: "Int") -> "Sym":
        return (self < other) == 0 if isinstance(other, Sym) else self > other - 1


Int = Sym | int


def least(a: Any, b: int) -> Any:
    """Of an integer that may be traced."""
    return a.min(b) if isinstance(a, Sym) else min(a, b)


def _is_power_of_two(value: Int) -> bool:
    return isinstance(value, int) and value > 0 and value.bit_count() == 1


def _positive(divisor: Int) -> Int:
    if not divisor > 0:
        raise ZeroDivisionError("a traced division needs a positive divisor")
    return divisor


class Real(NamedTuple):
    """A floating-point argument, as the bits of a double."""

    bits: Sym
    value: float

    def is_finite_and_not_negative(self) -> Sym:
        return ((self.bits >= 0) & (self.bits < 0x7FF << 52)) | (self.bits == -(1 << 63))


def _wrapped(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


class Trace:
    def __init__(self) -> None:
        self._inputs = self._results = 0
        self._constants: dict[int, int] = {}
        self._code: list[tuple[int, _Register, _Register, _Register | bool]] = []
        self._seen: dict[tuple[int, _Register, _Register], Any] = {}
        self._pointers: dict[tuple[_Register, ...], Sym] = {}

    def input(self, value: int) -> Sym:
        """The next register that the call helper fills from the arguments."""
        self._inputs += 1
        return Sym(self, (0, self._inputs - 1), _wrapped(value))

    def real_input(self, value: float) -> Real:
        return Real(self.input(struct.unpack("q", struct.pack("d", value))[0]), value)

    def sym(self, value: Int) -> Sym:
        if isinstance(value, Sym):
            return value
        value = _wrapped(value)
        return Sym(self, (1, self._constants.setdefault(value, len(self._constants))), value)

    def _emit(self, opcode: int, a: Sym, b: Sym, value: int = 0) -> Sym:
        self._results += 1
        self._code.append((opcode, a.register, b.register, (2, self._results - 1)))
        return Sym(self, (2, self._results - 1), value)

    def apply(self, opcode: int, left: Int, right: Int) -> Sym:
        a, b = self.sym(left), self.sym(right)
        value = _wrapped(_EVALUATE[opcode](a.value, b.value))
        if a.register[0] == b.register[0] == 1 or (a.register == b.register and opcode in (_EQUAL, _LESS, _SUB)):
            return self.sym(value)
        if b.register[0] == 1 and b.value == _IDENTITY.get(opcode):
            return a
        if (key := (opcode, a.register, b.register)) not in self._seen:
            self._seen[key] = self._emit(opcode, a, b, value)
        result: Sym = self._seen[key]
        return result

    def expect(self, condition: Sym) -> bool:
        outcome = condition.value != 0
        if condition.register[0] != 1 and (key := (_EXPECT, condition.register, condition.register)) not in self._seen:
            self._seen[key] = outcome
            self._code.append((*key, outcome))
        return outcome

    def to_real(self, value: Sym) -> Real:
        bits = struct.unpack("q", struct.pack("d", value.value))[0]
        return Real(self._emit(_TO_REAL, value, value, bits), float(value.value))

    def as_float32(self, value: Real) -> Sym:
        """Only to pass to a function."""
        return self._emit(_FLOAT, value.bits, value.bits)

    def as_pointer(self, values: Sequence[Int]) -> Sym:
        """A pointer to the values as an int64_t array on the host. Only to pass to a function."""
        syms = [self.sym(value) for value in values or [0]]
        key = tuple(sym.register for sym in syms)
        if key not in self._pointers:
            bank, first = key[0]
            if any(register != (bank, first + index) for index, register in enumerate(key)):
                syms = [self._emit(_COPY, sym, sym) for sym in syms]
            self._pointers[key] = self._emit(_POINT, syms[0], syms[0])
        return self._pointers[key]

    def index(self, value: Sym) -> int:
        """A register's final number. Ask only when the trace is complete."""
        return self._index(value.register)

    def _index(self, register: _Register) -> int:
        return (0, self._inputs, self._inputs + len(self._constants))[register[0]] + register[1]

    def program(self) -> tuple[list[int], list[bytes]]:
        """The constants and the instructions."""
        if self._inputs + len(self._constants) + self._results > MAX_REGISTERS:
            raise ValueError("must have fewer strided axes; make them contiguous")
        return list(self._constants), [
            struct.pack("4H", opcode, self._index(a), self._index(b), c if isinstance(c, bool) else self._index(c))
            for opcode, a, b, c in self._code
        ]

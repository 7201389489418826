"""One traced call of an op: its arguments, the checks that every op shares, and the C calls that it makes."""

import functools
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.device import CPU, Device
from ..arrays.dlpack import Borrowed
from ..arrays.view import view
from ..jit import targets
from ..jit.config import ModuleSpec, Variant
from ..jit.interface import MAX_FLOATS, MAX_INTEGERS, Parameter, Prototype, interface
from ..jit.loader import Library, Request, address_of, load
from ..jit.runtimes import runtime
from ..jit.targets import Target
from . import helper, overlap, simulation
from .arguments import Kind, blame
from .array import Array
from .trace import Int, Real, Sym, Trace

_HOLD_GIL_BELOW = 1 << 17  # bytes of CPU work; taking the GIL back from a busy thread costs far more than this


class Plan(NamedTuple):
    """The call helper reads the first field."""

    program: bytes
    libraries: list[Library]  # of each C call, for the text of its status
    keys: object  # what the key holds the addresses of


class _Launch(NamedTuple):
    request: Request
    prototype: Prototype
    integers: list[Sym]
    floats: list[Sym]


def target_of(device: Device) -> Target:
    if device != CPU:
        return runtime(device.kind).target(device.number)
    return targets.parse(helper.simulation.target or "cpu")


class Call:
    """What an op's planner is given, to refuse arguments and to launch."""

    def __init__(self, op: str, parameters: Mapping[str, Kind], stream: int, values: Sequence[Any]) -> None:
        """`values` come from arguments.convert."""
        self.op, self.trace = op, Trace()
        self.stream = self.trace.input(stream)
        self.arguments = {
            name: self._traced(name, kind, value)
            for (name, kind), value in zip(parameters.items(), values, strict=True)
        }
        self._arrays = [value for value in self.arguments.values() if isinstance(value, Array)]
        self._outputs = [array for array in self._arrays if parameters[array.name].takes == "out"]
        self._keys = [helper.simulation.target, *(value for value in values if isinstance(value, str))]
        self._launches: list[_Launch] = []

        leader = next((array for array in self._arrays if parameters[array.name].takes == "in"), None) or next(
            iter(self._arrays), None
        )
        self.device = leader.device if leader else CPU
        # Outputs last: one that the op allocated shares its model's faults, and should not take the blame.
        for array in sorted(self._arrays, key=self._outputs.__contains__):
            if leader and array.device != self.device:
                raise self.error(array.name, f"be on {self.device}, as {leader.name} is", array.device)
            if functools.reduce(Sym.min, array.shape, self.trace.sym(0)) < 0:
                raise self.error(array.name, "have no negative length", f"shape {array.shape}")
            if not array.pointer and array.size:
                raise self.error(array.name, "hold data", "an array with no storage")
            if array.pointer % (array.itemsize // (2 if array.dtype.startswith("complex") else 1)):
                raise self.error(
                    array.name, f"be aligned to its {array.itemsize}-byte elements", hex(array.pointer.value)
                )
            # Only a complex array's alignment allows such a stride.
            if array.dtype.startswith("complex") and any(stride % array.itemsize for stride in array.byte_strides):
                raise self.error(array.name, "have strides of whole elements", f"{array.byte_strides} bytes")
        for array in self._outputs:
            if not array.writable:
                raise self.error(array.name, "be writable", "a read-only or immutable array")
        if self.device == CPU and self.stream:
            raise self.error("stream", "be None for arrays on the CPU", hex(stream))

    def _traced(self, name: str, kind: Kind, value: Any) -> Any:
        """Takes input registers in the order in which the call helper fills them."""
        if isinstance(value, np.ndarray | Borrowed):
            with blame(self.op, name):
                return Array(name, view(value), self.trace)
        if isinstance(value, tuple):
            return tuple(map(self.trace.input, value))
        if isinstance(value, float):
            return self.trace.real_input(value)
        if type(value) is int:
            number = self.trace.input(value)
            if value >= 1 << 63 and kind.takes != "flag":  # the helper keys these apart
                if kind.takes == "float":
                    raise self.error(name, "be a float, or an integer below 2**63", value)
                return _BeyondSigned(number, value)
            return (
                bool(number)
                if kind.takes == "flag"
                else self.trace.to_real(number)
                if kind.takes == "float"
                else number
            )
        return value

    def error(self, name: str, expected: str, got: object, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{self.op}: {name} must {expected}, got {got}")

    def check_dtype(self, array: Array, *allowed: str) -> None:
        if array.dtype not in allowed:
            raise self.error(array.name, f"have dtype {' or '.join(dict.fromkeys(allowed))}", array.dtype, TypeError)

    def check_shape(self, array: Array, shape: tuple[Int, ...]) -> None:
        if array.shape != shape:
            raise self.error(array.name, f"have shape {shape}", array.shape)

    def check_apart(self, *outputs: Array | None, among: Iterable[object] | None = None) -> None:
        """Refuses work in place, on any other argument or on those `among`."""
        for output, other in itertools.product(filter(None, outputs), self._arrays if among is None else among):
            if (
                isinstance(other, Array)
                and other is not output
                and output.size
                and overlap.are_same_view(output, other)
            ):
                raise self.error(output.name, f"not overlap {other.name}", "the same view")

    def check_workspace(self, workspace: Array, needed: Int) -> None:
        if not workspace.contiguous or workspace.nbytes < needed or (workspace.size and workspace.pointer % 16):
            got = f"{workspace.nbytes} bytes with strides {workspace.strides} at {workspace.pointer.value:#x}"
            raise self.error("workspace", f"be at least {needed} contiguous bytes, aligned to 16", got)

    def launch(self, spec: ModuleSpec, variant: Variant, function: str, /, **arguments: Any) -> None:
        """Adds a call of a module's C function. Arguments go by the header's names; the stream is filled in."""
        prototype = interface(spec)[function]
        launch = _Launch(Request(spec, variant, target_of(self.device)), prototype, [], [])
        for parameter in prototype.parameters:
            if parameter.type == "stream":
                launch.integers.append(self.stream)
            elif parameter.type.startswith("float") and not parameter.pointer:
                real: Real = arguments.pop(parameter.name)
                launch.floats.append(self.trace.as_float32(real) if parameter.type == "float32" else real.bits)
            else:
                launch.integers.append(self._integer(parameter, arguments.pop(parameter.name)))
        assert not arguments, f"{function} has no parameter {', '.join(arguments)}"
        self._launches.append(launch)

    def _integer(self, parameter: Parameter, value: Any) -> Sym:
        if parameter.pointer:
            if isinstance(value, Array):
                return value.pointer
            return self.trace.sym(0) if value is None else self.trace.as_pointer(value)
        if parameter.type == "uint64" and isinstance(value, _BeyondSigned):
            return value.bits
        if parameter.type != "int64" or isinstance(value, _BeyondSigned):
            limits = (
                (0, 1) if parameter.type == "bool" else (np.iinfo(parameter.type).min, np.iinfo(parameter.type).max)
            )
            if (
                isinstance(value, _BeyondSigned)
                or value < limits[0]
                or (parameter.type != "uint64" and value > limits[1])
            ):
                raise self.error(parameter.name, f"be from {limits[0]} to {limits[1]}", value.value)
        return self.trace.sym(value)

    def _check_overlap(self) -> None:
        """An output may be the very same view as an input. Any other sharing makes the result depend on timing."""
        arrays = [array for array in self._arrays if array.size]
        for output in (array for array in arrays if array in self._outputs):
            if overlap.overlaps_itself(output):
                raise self.error(
                    output.name, "not overlap itself", f"shape {output.shape} with strides {output.strides}"
                )
        for pair in itertools.combinations(arrays, 2):
            output, other = pair if pair[0] in self._outputs else pair[::-1]
            if output not in self._outputs or overlap.are_apart(*pair):
                continue
            if other in self._outputs:
                if overlap.share_elements(*pair):
                    raise self.error(output.name, f"not overlap the output {other.name}", "shared memory")
            elif not overlap.are_same_view(*pair) and overlap.share_elements(*pair):
                raise self.error(output.name, f"be the same view as {other.name} or apart from it", "a partial overlap")

    def finish(self, key: bytes) -> Plan:
        """Loads, or builds, what the launches need. The layout is that of Plan in csrc/helper/plan.h."""
        self._check_overlap()
        *libraries, helper_library = load([*(launch.request for launch in self._launches), helper.request()])
        helper.start(helper_library)
        library = libraries[0] if libraries else helper_library
        calls = [
            (loaded.address(launch.prototype.name), launch.integers, launch.floats)
            for loaded, launch in zip(libraries, self._launches, strict=True)
        ]
        owners = libraries
        guard = [0, 0]
        release_gil = self.trace.sym(1)
        if library.runtime:
            guard = [library.address("al_enter_device"), library.address("al_leave_device")]
        elif self._arrays:
            release_gil = functools.reduce(Sym.max, (array.nbytes for array in self._arrays)) >= _HOLD_GIL_BELOW
        returns = [launch.prototype.returns for launch in self._launches]
        if library.runtime and any(array.unordered for array in self._arrays):
            calls.append((address_of(library.runtime.library, library.runtime.synchronize_name), [self.stream], []))
            returns.append("status")
        if libraries and self._launches[0].request.target.kind == "sim":
            begin = simulation.begin_arguments(self.trace, self._arrays, self._outputs)
            calls = [
                step
                for loaded, call in zip(libraries, calls, strict=True)
                for step in ((loaded.address("al_sim_begin"), begin, []), call, (loaded.address("al_sim_end"), [], []))
            ]
            owners = [loaded for loaded in libraries for _ in range(3)]
            returns = [kind for result in returns for kind in ("void", result, "status")]

        with blame(self.op, "the arrays"):
            constants, code = self.trace.program()
        written = sum(
            1 << index for index, name in enumerate(self.arguments) if any(name == out.name for out in self._outputs)
        )
        header = (
            len(key) // 8,
            len(constants),
            len(code),
            len(calls),
            *guard,
            self.device.number,
            self.trace.index(release_gil),
            written,
        )
        parts = [struct.pack("9Q", *header), key, struct.pack(f"{len(constants)}q", *constants), *code]
        for (function, integers, floats), result in zip(calls, returns, strict=True):
            registers = [*self._padded(integers, MAX_INTEGERS), *self._padded(floats, MAX_FLOATS)]
            parts.append(
                struct.pack(f"2Q{len(registers)}H", function, ("status", "int64", "void").index(result), *registers)
            )
        return Plan(b"".join(parts), [*owners, library], self._keys)  # the last is for the wait, if any

    def _padded(self, values: list[Sym], count: int) -> list[int]:
        return [*map(self.trace.index, values), *[0] * (count - len(values))]


class _BeyondSigned(NamedTuple):
    """An integer from 2^63 on, which only a uint64_t can take."""

    bits: Sym
    value: int

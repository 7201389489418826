"""How an op declares its parameters, and how a caller's values become ones that the call helper can read."""

import contextlib
import numbers
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import gpu_queries
from ..arrays.device import CPU, Device, recording, stream_handle
from ..arrays.dlpack import UNORDERED, Borrowed
from ..arrays.libraries import producer_of
from ..arrays.producers import Producer
from ..arrays.view import Shape
from . import helper
from .cuda_interface import CUDA_INTERFACE


class Kind(NamedTuple):
    """What a parameter takes. An `in` parameter with `or_integers` also takes a tuple, as a host array of int64_t."""

    takes: Literal["in", "out", "int", "float", "flag", "option"]
    optional: bool = False
    or_integers: bool = False

    @property
    def is_array(self) -> bool:
        return self.takes in ("in", "out")


IN, OUT = Kind("in"), Kind("out")
OPTIONAL_IN, OPTIONAL_OUT = Kind("in", optional=True), Kind("out", optional=True)
INT, FLOAT, FLAG, OPTION = Kind("int"), Kind("float"), Kind("flag"), Kind("option")

COMPLAINTS = (TypeError, ValueError, BufferError, RuntimeError)  # what an array library raises over an array

_EXPECTED = {
    "in": "a numpy or DLPack array",
    "out": "a numpy or DLPack array",
    "int": "an integer",
    "float": "a number",
    "flag": "a bool or an integer",
    "option": "a string or None",
}


@contextlib.contextmanager
def blame(op: str, name: str) -> Iterator[None]:
    """Puts the op and the argument in front of a complaint about it."""
    try:
        yield
    except COMPLAINTS as error:
        raise blamed(op, name, error) from error


def blamed(op: str, name: str, error: Exception) -> Exception:
    if "OutOfMemory" in type(error).__name__:  # torch's is a RuntimeError, and callers catch it
        return error
    ours = str(error).startswith(("must ", "requires ", "is a "))
    reason = str(error).partition("\n")[0]  # torch appends a C++ stack trace
    message = f"{op}: {name} {error}" if ours else f"{op}: {name} cannot be read as an array: {reason}"
    return TypeError(message) if isinstance(error, TypeError) else ValueError(message)


def wrong_type(kind: Kind, value: object) -> TypeError:
    return TypeError(f"must be {_EXPECTED[kind.takes]}, got {'None' if value is None else type(value).__name__}")


def producer_for(value: object) -> Producer | None:
    """None if the value is no array."""
    return producer_of(type(value)) or (CUDA_INTERFACE if hasattr(value, "__cuda_array_interface__") else None)


class _Found(NamedTuple):
    position: int
    name: str
    producer: Producer
    device: Device
    current: int | None  # its library's stream


def convert(op: str, parameters: Mapping[str, Kind], stream: object, values: Sequence[Any]) -> tuple[int, list[Any]]:
    """Returns the launch's stream, and the values with each array as an ndarray or a Borrowed.

    Without `stream`, the launch follows the first array whose library has a current stream. An array whose library is
    on another stream, or does not say, is ordered before the launch, and the call then waits for the kernel. With
    `stream`, or in a capture, order is the caller's business wherever the library would have left it so.
    """
    name = "stream"
    try:
        handle = None if stream is None else stream_handle(stream)
        converted = list(values)
        arrays = []
        # Inputs first: an output that the op allocated shares its model's faults, and should not take the blame.
        for position, (name, kind) in sorted(enumerate(parameters.items()), key=lambda item: item[1][1].takes == "out"):
            value = values[position]
            if type(value) is Borrowed:
                continue
            if kind.is_array and (producer := producer_for(value)):
                helper.learn(type(value), producer)
                device = producer.device(value)
                current = 0 if device == CPU else producer.current_stream(value, device)
                arrays.append(_Found(position, name, producer, device, current))
            else:
                converted[position] = _scalar(kind, value)
        on_gpu = [array for array in arrays if array.device != CPU]
        placed = [array for array in on_gpu if not array.producer.is_anywhere(values[array.position])]
        handle, capturing = _launch_stream(placed, handle)
        for array in arrays:
            position, name, producer, device, current = array
            device = placed[0].device if placed and array in on_gpu and array not in placed else device
            unordered = array in placed and (current is None or (current != handle and stream is None))
            if capturing and current is None:
                raise ValueError(f"is a {type(values[position]).__name__}, which cannot be used in a graph capture")
            if unordered and current is not None and not capturing:
                gpu_queries.synchronize(device, current)
            borrowed = producer.borrow(values[position], device, handle if current is None else None)
            if isinstance(borrowed, Borrowed):
                producer.launching(values[position], handle)
                borrowed = borrowed._replace(flags=borrowed.flags | UNORDERED * (unordered and not capturing))
            converted[position] = borrowed
    except COMPLAINTS as error:
        raise blamed(op, name, error) from error
    return handle, converted


def _launch_stream(arrays: list[_Found], explicit: int | None) -> tuple[int, bool]:
    """With it, whether libraries disagree while it is captured: waiting for one of them would break the graph."""
    streams = [(array.device, array.current) for array in arrays if array.current is not None]
    silent = [array.device for array in arrays if array.current is None]
    if explicit is not None:
        return explicit, bool(silent) and gpu_queries.is_capturing(silent[0], explicit)
    if silent and recording.active:
        return 0, True  # no array need lead to that Graph's stream, and the call would run at once, unrecorded
    if len({array.current for array in arrays}) > 1:
        for device, stream in streams:
            if gpu_queries.is_capturing(device, stream):
                return stream, True
    return streams[0][1] if streams else 0, False


def _scalar(kind: Kind, value: Any) -> Any:
    if value is None and (kind.optional or kind.takes == "option"):
        return None
    if kind.or_integers and isinstance(value, tuple | list):
        if (
            all(isinstance(item, numbers.Integral) and -(1 << 63) <= int(item) < 1 << 63 for item in value)
            and len(value) <= 64
        ):
            return tuple(map(operator.index, value))
        raise ValueError(f"must be an array or at most 64 integers of 64 bits, got {value!r}")
    if kind.takes == "option" and isinstance(value, str):
        return sys.intern(str.__str__(value))  # as the helper does, since it keys plans on the address
    if kind.takes in ("flag", "int") and isinstance(value, bool | np.bool_):
        helper.learn(type(value), helper.OPTION)
        return bool(value)
    if kind.takes in ("int", "float", "flag") and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if not -(1 << 63) <= int(value) < 1 << 64:
            raise ValueError(f"must fit in 64 bits, got {value}")
        helper.learn(type(value), helper.INTEGER)
        return int(value)
    if kind.takes == "float" and isinstance(value, numbers.Real) and not isinstance(value, bool):
        helper.learn(type(value), helper.REAL)
        return float(value)
    raise wrong_type(kind, value)


def dtype_name(dtype: Any) -> str:
    """Of a dtype of numpy or torch, a scalar type or a name."""
    if isinstance(dtype, np.dtype):
        return str(dtype.type.__name__)
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def shape_of(owner: str, name: str, array: Any) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"{owner}: {name} must be an array, got {'None' if array is None else type(array).__name__}")
    return tuple(array.shape)


def check_array(owner: str, name: str, array: Any, dtypes: Sequence[str], shape: Shape | None = None) -> None:
    """For a constructor, which only keeps its arrays."""
    given = shape_of(owner, name, array)
    if dtype_name(array.dtype) not in dtypes:
        raise TypeError(f"{owner}: {name} must have dtype {' or '.join(dtypes)}, got {array.dtype}")
    if shape is not None and given != shape:
        raise ValueError(f"{owner}: {name} must have shape {shape}, got {given}")

"""An op: its declared parameters, its planner, and the plans made so far."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..arrays.device import stream_handle
from ..arrays.dlpack import Borrowed
from ..arrays.libraries import producer_of
from ..arrays.of_torch import Symbolic, Torch
from ..arrays.producers import Producer, finished
from ..arrays.view import Shape, view
from . import capture, helper
from .arguments import COMPLAINTS, IN, Kind, blame, blamed, convert, producer_for, wrong_type
from .plan import Call, Plan

MAX_PLANS = 256


class Op:
    """`op.call(stream, *values)` takes a value for each parameter, in order.

    The planner gets a Call and the traced values by name. It checks them and launches. It runs only when no earlier
    plan fits, so it must depend on nothing but its arguments.
    """

    origin = ""  # for a function of a loaded module, what tells it from others of its name
    returns_integer = False
    custom_op: Any  # set by aiter_lite.integrations.torch

    def __init__(self, name: str, planner: Callable[..., None], /, **parameters: Kind) -> None:
        self.name, self.planner, self.parameters = name, planner, parameters
        self.plans: list[Plan] = []
        _ops[id(self)] = self
        for observer in _observers:
            observer(self)

    @capture.traced_as(capture.call)
    def call(self, *stream_and_values: Any) -> Any:
        """The one tuple is passed on as it is, which is quicker than naming the stream."""
        return self.dispatch(*stream_and_values)

    def dispatch(self, stream: object, *values: Any) -> Any:
        """Serves the first call only: the call helper puts its own function in this one's place."""
        if _are_symbolic(values):
            return capture.call(self, stream, *values)
        if not helper.is_started():
            self._plan(b"", stream, values)  # builds the helper and the module together
        helper.bind(self, self.plans)
        return self.dispatch(stream, *values)

    def dispatch_new(self, stream: object, *values: Any) -> Any:
        """Likewise. The first value is a new array, so the helper need not ask autograd about it, nor tell it."""
        return self.dispatch(stream, *values)

    def _plan(self, key: bytes, stream: object, values: tuple[Any, ...]) -> Plan:
        handle, converted = convert(self.name, self.parameters, stream, values)
        call = Call(self.name, self.parameters, handle, converted)
        self.planner(call, **call.arguments)
        return call.finish(key)

    @capture.traced_as(capture.empty)
    def empty(self, like: Any, name: str, stream: object, shape: Shape | None = None, dtype: str = "") -> Any:
        """An output of the library and device of `like`, the argument `name`, and by default of its shape and dtype.

        Pass it to `call` as it is. The caller of the op gets it `finished`.
        """
        try:
            producer = producer_of(type(like)) or _other_producer(like)
            if stream is None:
                if shape is None:
                    return producer.empty_like(like)
                return producer.empty(like, shape, dtype) if dtype else producer.empty_as(like, shape)
        except COMPLAINTS as error:
            raise blamed(self.name, name, error) from error
        with self._allocating_for(like, name, stream):
            return self.empty(like, name, None, shape, dtype)

    @capture.traced_as(capture.scratch)
    def scratch(self, like: Any, name: str, stream: object, size: int) -> Any:
        """A workspace of at least so many bytes, on the device of `like`."""
        try:
            producer = producer_of(type(like)) or _other_producer(like)
            if stream is None:
                return producer.scratch(like, size)
        except COMPLAINTS as error:
            raise blamed(self.name, name, error) from error
        with self._allocating_for(like, name, stream):
            return self.scratch(like, name, None, size)

    def _allocating_for(self, like: Any, name: str, stream: object) -> AbstractContextManager[Any]:
        with blame(self.name, "stream"):
            stream_handle(stream)
        with blame(self.name, name):
            return (producer_of(type(like)) or _other_producer(like)).allocating_for(like, stream)

    @capture.traced_as(capture.call_into_new)
    def call_into_new[A](self, like: A, name: str, stream: object, *values: Any) -> A:
        """The first value is a new array with the library, device, shape and dtype of `like`, the argument `name`."""
        model: Any = like
        out: Any
        if type(like) is np.ndarray:
            out = np.empty(model.shape, model.dtype)
        elif stream is None and type(like) is Torch.plain:
            try:
                plain = model.is_contiguous()
                out = Torch.allocate(like) if plain else Torch.allocate(like, memory_format=Torch.contiguous)
            except RuntimeError:
                out = self.empty(like, name, stream)  # says what is wrong
        else:
            out = self.empty(like, name, stream)
        self.dispatch_new(stream, out, *values)
        return finished(out)  # type: ignore[no-any-return]

    # The call helper calls the rest.

    def convert(self, stream: object, values: tuple[Any, ...]) -> Any:
        """For values that it cannot read by itself."""
        if _are_symbolic(values):
            return capture.call(self, stream, *values)
        for name, value in zip(self.parameters, values, strict=True):
            if type(value) is Borrowed:  # it cannot read what we converted either: say why, or go round for ever
                with blame(self.name, name):
                    view(value)
        handle, converted = convert(self.name, self.parameters, stream, values)
        result = self.dispatch(handle, *converted)
        for kind, value in zip(self.parameters.values(), values, strict=True):
            if kind.takes == "out" and (producer := producer_for(value)):
                producer.written(value)
        return result

    def add_plan(self, key: bytes, stream: int, values: tuple[Any, ...], earlier_misses: int) -> None:
        """For a call that no plan fits."""
        if earlier_misses > 8:
            raise RuntimeError(f"{self.name}: the arguments keep changing while the call is being checked")
        self.plans.insert(0, self._plan(key, stream, values))
        del self.plans[MAX_PLANS:]

    def fail(self, plan: Plan, step: int, status: int) -> None:
        raise plan.libraries[step].error(self.name, status)


_ops: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()
_observers: list[Callable[[Op], None]] = []


def for_each(observer: Callable[[Op], None]) -> None:
    """Calls it with every op that exists, and from now on with each new one."""
    _observers.append(observer)
    for op in list(_ops.values()):
        observer(op)


def _other_producer(like: object) -> Producer:
    if (producer := producer_for(like)) is None:
        raise wrong_type(IN, like)
    return producer


def _are_symbolic(values: tuple[Any, ...]) -> bool:
    """Whether torch.export is running the caller's Python on stand-ins for tensors."""
    return any(type(producer_of(type(value))) is Symbolic for value in values)

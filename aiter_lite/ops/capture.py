"""The way from an op to aiter_lite.integrations.torch, which is imported only once torch traces a call.

torch.compile reads bytecode and cannot enter the call helper, so it is given other bodies to read, at no cost to an
eager call. The two attributes set here are those that torch's own decorators set; those would import torch.
"""

from collections.abc import Callable
from typing import Any


def traced_as[F: Callable[..., Any]](body: Callable[..., Any]) -> Callable[[F], F]:
    def mark(function: F) -> F:
        vars(function)["_torchdynamo_inline"] = body
        return function

    return mark


def constant[F: Callable[..., Any]](function: F) -> F:
    """torch.compile calls it while tracing, and keeps the result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@traced_as(lambda length: False)
def is_fixed(length: object) -> bool:
    """A branch on any other length would tie the traced graph to one side of it."""
    return type(length) is int


def call(op: Any, stream: object, *values: Any) -> Any:
    from aiter_lite.integrations.torch import call

    return call(op, stream, values)


def empty(op: Any, like: Any, name: str, stream: object, shape: Any = None, dtype: str = "") -> Any:
    from aiter_lite.integrations.torch import empty

    return empty(like, shape, dtype)


def scratch(op: Any, like: Any, name: str, stream: object, size: int) -> Any:
    return empty(op, like, name, stream, (size,), "uint8")


def call_into_new(op: Any, like: Any, name: str, stream: object, *values: Any) -> Any:
    out = empty(op, like, name, stream)
    call(op, stream, out, *values)
    return out

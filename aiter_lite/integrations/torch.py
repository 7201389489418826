"""Every op as a torch custom op in torch.ops.aiter_lite, derived from the op's declared parameters.

A custom op allocates nothing: it writes to the arguments declared as outputs, so its fake kernel has no shapes to work
out. The Python around an op, allocation included, is traced like the caller's own. Arguments are checked when the
graph runs, by the op's own planner.
"""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._inductor import pattern_matcher

from ..arrays.of_torch import NEEDS_GRADIENT
from ..ops import op as ops
from ..ops.op import Op

_library = torch.library.Library("aiter_lite", "FRAGMENT")
_names: set[str] = set()

# A Scalar stays a bool, an int or a float, so the op refuses just what it would in an eager call.
_TYPES = {"in": "Tensor", "int": "Scalar", "float": "Scalar", "flag": "Scalar", "option": "str?"}


def _signature(op: Op) -> str:
    """A parameter that takes an array or integers has a second place, after the others, for the integers."""
    parameters, tables = [], []
    for index, (name, kind) in enumerate(op.parameters.items()):
        name = f"arg{index}" if op.origin else name  # a C name may be a keyword of Python or of torch's schemas
        type_ = f"Tensor(a{index}!)" if kind.takes == "out" else _TYPES[kind.takes]
        optional = (kind.optional or kind.or_integers) and kind.takes != "option"
        parameters.append(f"{type_}{'?' * optional} {name}")
        if kind.or_integers:
            tables.append(f"SymInt[]? {name}_integers")
    return f"({', '.join(parameters + tables)}) -> {'Tensor' if op.returns_integer else '()'}"


def _name(op: Op, signature: str) -> str:
    """torch's caches on disk know an op by its name alone, so a user's name changes with what it stands for."""
    stem = f"{op.name.replace('$', '_')}_{zlib.crc32((op.origin + signature).encode()):08x}" if op.origin else op.name
    candidates = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
    _names.add(name := next(name for name in candidates if name not in _names))
    return name


def _kernel(op: Op) -> Callable[..., Any]:
    tables = [position for position, kind in enumerate(op.parameters.values()) if kind.or_integers]
    if not tables and not op.returns_integer:
        return lambda *values: op.dispatch(None, *values)

    def kernel(*given: Any) -> Any:
        values = list(given[: len(op.parameters)])
        for position, integers in zip(tables, given[len(values) :], strict=True):
            if integers is not None:
                values[position] = tuple(integers)
        result = op.dispatch(None, *values)
        return torch.tensor(result, dtype=torch.int64, device="cpu") if op.returns_integer else None

    return kernel


def _register(op: Op) -> None:
    name = _name(op, signature := _signature(op))
    # A launcher's result is a host value, which a graph's replay would not compute again.
    tags = [torch.Tag.needs_exact_strides, *[torch.Tag.cudagraph_unsafe] * op.returns_integer]
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag, *tags])
    _library.impl(name, _kernel(op), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"aiter_lite::{name}",
        lambda *values: torch.empty((), dtype=torch.int64, device="cpu") if op.returns_integer else None,
        lib=_library,
    )
    op.custom_op = getattr(torch.ops.aiter_lite, name).default


def call(op: Op, stream: object, values: Sequence[Any]) -> Any:
    """Op.call, as torch traces it. Unless the graph must be whole, an exception here means an eager call instead."""
    if stream is not None:
        raise ValueError(f"{op.name}: stream must be None in a compiled graph, which runs on torch's current stream")
    arguments, tables, has_effect = [], [], op.returns_integer
    for (name, kind), value in zip(op.parameters.items(), values, strict=True):
        if isinstance(value, np.ndarray) and kind.is_array:
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{op.name}: {name} {NEEDS_GRADIENT}")
            has_effect = has_effect or kind.takes == "out"
        if kind.or_integers:
            is_table = isinstance(value, (tuple, list))
            tables.append(list(value) if is_table else None)
            value = None if is_table else value
        arguments.append(value)
    if not has_effect:
        raise ValueError(f"{op.name} writes no tensor and returns nothing, so a compiled graph would drop the call")
    result = op.custom_op(*arguments, *tables)
    return result.item() if op.returns_integer else None


def empty(like: Any, shape: Sequence[int] | None, dtype: str) -> Any:
    """Op.empty, as torch traces it."""
    if isinstance(like, np.ndarray):
        return empty(torch.from_numpy(like), shape, dtype).numpy()
    return like.new_empty(like.shape if shape is None else shape, dtype=getattr(torch, dtype) if dtype else None)


def _let_inductor_pass_e8m0() -> None:
    """Inductor's rewrites skip any node with an e8m0 operand, even the one that must unwrap a mutating op, and the
    compile then fails (pytorch/pytorch#189522). This exempts our ops only. Passing uint8 views instead would make
    Inductor copy e8m0 values back, for which it has no code."""
    if skips := getattr(pattern_matcher, "fallback_node_due_to_unsupported_type", None):
        pattern_matcher.fallback_node_due_to_unsupported_type = lambda node, *rest, **named: (
            not (node.args and getattr(node.args[0], "namespace", None) == "aiter_lite") and skips(node, *rest, **named)
        )


ops.for_each(_register)
_let_inductor_pass_e8m0()

# After a graph break, torch.compile would try to compile the planners too.
for _method in ("dispatch", "convert", "add_plan"):
    setattr(Op, _method, torch.compiler.disable(getattr(Op, _method)))

"""Any module's C functions as Python callables."""

import os
from collections.abc import Callable
from typing import Any

from ..arrays.device import Device
from ..errors import BuildError
from ..jit import cache, targets
from ..jit.config import Config, ConfigPath, ModuleSpec, Variant, module_spec, suggestion
from ..jit.interface import interface
from ..jit.loader import Request, load
from ..jit.paths import BUILTIN_CONFIG
from ..jit.recipe import Recipe
from . import helper
from .binding import Binding
from .plan import target_of
from .pointers import Pointers


class Module:
    """Its attributes are the functions of its header. Each is built, if need be, for the arrays' device."""

    def __init__(self, spec: ModuleSpec, variant: Variant | str | None, device: Device | None) -> None:
        functions = interface(spec)
        pointers = Pointers(spec, functions)
        self._spec, self._names = spec, list(functions)
        self._variants = spec.matching(variant, open_axes=pointers.axes)
        for name, prototype in functions.items():
            self.__dict__.setdefault(name, Binding(spec, self._variants, pointers, prototype, device).function())

    def __repr__(self) -> str:
        return f"<aiter_lite module {self._spec.name}: {', '.join(self._names)}>"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(f"the module {self._spec.name} has no function {name!r}; {suggestion(name, self._names)}")


def load_module(
    name: str, config: ConfigPath = None, *, variant: Variant | str | None = None, device: object = None
) -> Module:
    """A module of the JSON file `config`, or a built-in one. Its sources are read now; load it again after an edit.

    A dtype axis that `variant` leaves out follows each call's arrays. With `device`, the module is built and loaded for
    it. Without, a user's module that no cache holds is built for GPU_ARCHS, or else the CPU, to show its errors now.
    """
    spec = module_spec(name, config)
    module = Module(spec, variant, None if device is None else Device.parse(device))
    if device is not None:
        preload(module, device=device)
    elif not spec.config.packaged and cache.jit_allowed():
        _build_unless_cached(spec, module._variants)
    return module


def _build_unless_cached(spec: ModuleSpec, variants: list[Variant]) -> None:
    """Touches no GPU runtime: a process may yet fork, or set its visibility mask."""
    if all(any(cache.copies(cache.proof_name(spec, variant))) for variant in variants):
        return
    cpu = target_of(Device("cpu"))
    named = [name for name in targets.split(os.environ.get("GPU_ARCHS", "")) if name != "native"]
    target = next(filter(spec.supports, [*map(targets.parse, named), cpu]), None)
    if target is None:
        return
    recipes = [Recipe(spec, variant, target) for variant in variants]
    if all(map(cache.find, recipes)):
        return
    from ..jit.builder import build

    try:
        build(
            [*recipes, Recipe(*helper.request())],
            cache.writable_root(),
            is_done=lambda recipe: bool(cache.find(recipe)),
        )
    except BuildError as error:
        if target == cpu:
            error.add_note('If it is not meant for the CPU, pass device= or give the module "targets" in its config.')
        raise


def preload(*modules: str | Module, device: object) -> None:
    """Builds and loads modules for a device, so that no later call does: before capturing a graph, say.

    A name stands for every variant of a built-in module; with no module given, all built-in ones are loaded.
    """
    where = Device.parse(device)
    target = target_of(where)
    requests = []
    for module in modules or Config(BUILTIN_CONFIG).names():
        spec = module._spec if isinstance(module, Module) else module_spec(module)
        variants = module._variants if isinstance(module, Module) else spec.variants()
        requests += [Request(spec, variant, target) for variant in variants]
        requests += [Request(other, variant, target) for other, variant in spec.used() if other.supports(target)]
    *libraries, helper_library = load([*requests, helper.request()])
    helper.start(helper_library)
    for library in libraries:
        library.preload(where.number)

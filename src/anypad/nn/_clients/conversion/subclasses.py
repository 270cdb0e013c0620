"""Classes that `convert` derives from a model's own.

A module changes its class in place, as under PyTorch's parametrizations. The new class has the old
one's name, and may add two things: one of our layers, below the module's own methods, and a wrapper
round each of those methods that puts the module's boundary in force.

Hooks would not do for that. They miss methods other than `forward`, and a `KeyboardInterrupt`
passes them by, which would leave the boundary in force outside the model.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from anypad.nn._clients.conversion.interception import intercepted, intercepted_generator


class Derivation(NamedTuple):
    """What a derived class is made from: the module's own class, and what `convert` adds."""

    base: type
    layer: type | None = None  # The layer of ours that is added.
    is_intercepted: bool = False


def derivation_of(module: nn.Module) -> Derivation:
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("_anypad_derivation") or Derivation(kind)


def become(module: nn.Module, derivation: Derivation) -> None:
    """Gives a module, in place, the class with this derivation."""
    kind, names = _derived(derivation), _bound_methods(module)
    if parametrize.is_parametrized(module):
        # Its class was made for it alone, and holds a property for each parametrized tensor.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind
    for attribute, name in names.items():
        vars(module)[attribute] = types.MethodType(getattr(kind, name), module)


def has_foreign_forward(module: nn.Module) -> bool:
    """True if the module has an attribute `forward` that replaces its class's method."""
    return "forward" in vars(module) and not {"forward", "_old_forward"} & {*_bound_methods(module)}


def _bound_methods(module: nn.Module) -> dict[str, str]:
    """The attributes that hold the module's own bound methods, as accelerate's hooks leave one."""
    found = {}
    for attribute, method in vars(module).items():
        if inspect.ismethod(method) and method.__self__ is module:
            function = inspect.unwrap(method.__func__)
            known = [vars(kind).get(function.__name__) for kind in type(module).__mro__]
            if function in [each and inspect.unwrap(each) for each in known]:
                found[attribute] = function.__name__
    return found


@functools.cache
def _derived(derivation: Derivation) -> type:
    base, layer, is_intercepted = derivation
    if not is_intercepted and (layer is None or issubclass(layer, base)):
        return layer or base
    bases = (_derived(Derivation(base, layer)),) if is_intercepted or not layer else (base, layer)
    names: dict[str, object] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": lambda self, _: (_blank_module, tuple(derivation), self.__getstate__()),
        "_anypad_derivation": derivation,
    }
    if final := getattr(base, "cls_to_become", None):  # A lazy module's, after its first call.
        names["cls_to_become"] = _derived(derivation._replace(base=final))
    if is_intercepted:
        for name, method in _methods(bases[0]).items():
            if inspect.isgeneratorfunction(method):
                names[name] = intercepted_generator(method, name)
            else:
                names[name] = intercepted(method, name)
        names["__prepare_scriptable__"] = _refuse_script
    return types.new_class(base.__name__, bases, exec_body=lambda body: body.update(names))


def _blank_module(base: type, layer: type | None, is_intercepted: bool) -> object:
    """An empty module of a derived class. Pickles call this, since they cannot name the class."""
    return object.__new__(_derived(Derivation(base, layer, is_intercepted)))


def _methods(kind: type) -> dict[str, Callable[..., object]]:
    """`forward`, and the methods that a class adds to those of every module."""
    names = [name for name in dir(kind) if not (hasattr(nn.Module, name) or name.startswith("__"))]
    known = [each for each in kind.__mro__ if each.__module__.startswith(("anypad.", "torch.nn."))]
    names = [name for name in names if not any(name in vars(each) for each in known)]
    if kind.__call__ is not nn.Module.__call__:
        names.append("__call__")
    found = {name: inspect.getattr_static(kind, name) for name in ["forward", *names]}
    return {name: method for name, method in found.items() if inspect.isfunction(method)}


def _refuse_script(module: nn.Module) -> nn.Module:
    raise TypeError(
        f"torch.jit.script would compile {type(module).__name__} without the boundary that convert "
        "gave it. Use torch.export or torch.jit.trace"
    )

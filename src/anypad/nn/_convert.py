"""Changes the boundary of a model that already exists."""

import fnmatch
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import fx, nn

from anypad._checks import check_flag
from anypad._spec.modes.names import AxisMode, all_sides
from anypad.nn import _convert_layers as layers
from anypad.nn import _graphs
from anypad.nn._boundary import check_modes, closing, is_partial, is_plain, per_side, tensors_of
from anypad.nn._bytecode import padding_function
from anypad.nn._convert_layers import UnchangeableError
from anypad.nn._functional import _Boundary, kernel_shapes
from anypad.nn._layer import Layer, label
from anypad.nn._subclasses import become, has_foreign_forward, origin_of, stand_in

Model = TypeVar("Model", bound=nn.Module)

_ADVICE = "Pass functional=True to reach that too"
_MAX_NAMES = 3


def convert(
    model: Model,
    padding_mode: AxisMode | Sequence[Any],
    *,
    functional: bool = False,
    skip: str | Iterable[str] = (),
) -> Model:
    """Change the boundary of a model in place, and return it.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1))
    >>> convert(model, (None, "circular"), functional=True)[0].padding_mode
    ('zeros', 'circular')

    Parameters, hooks, `state_dict` keys and output shapes stay. What pads and cannot be changed
    gets a warning. `anypad.audit.find_seam` checks the result.

    Args:
        model: The module to change.
        padding_mode: One mode, or one per spatial axis. None leaves an axis as it is.
        functional: False changes the convolution, pool and pad layers. True also gives the boundary
            to the functions that the model's own code calls, such as `F.pad` and `F.interpolate`.
        skip: Names of submodules to leave as they are, with their children. They may be `fnmatch`
            patterns.

    Returns:
        `model`.

    Raises:
        ValueError: If a mode is unknown, or an entry of `skip` matches no submodule. The model is
            then as it was.
    """
    _check_arguments(model, padding_mode, functional)
    skipped = _skipped(model, skip)
    modules = dict(model.named_modules())
    graphs = {name: _graphs.calls_in(each) for name, each in modules.items() if each not in skipped}
    graphs = {name: calls for name, calls in graphs.items() if calls}
    calls = {
        f"{name}.{_graphs.name_of(node)}".lstrip("."): call
        for name, found in graphs.items()
        for node, call in found.items()
    }
    wanted = {name: each for name, each in (modules | calls).items() if each not in skipped}

    # Each change is made on a stand-in first, so that an error leaves the whole model as it was.
    boundary = _Boundary(padding_mode, _rank(wanted.values(), padding_mode), kernel_shapes(model))
    conversion = _Conversion(boundary, functional)
    changes = {each: conversion.changed(name, each) for name, each in wanted.items()}
    if functional:
        changes |= {module: _shielded(module) for module in skipped}
    for message in conversion.warnings(list(calls)):
        warnings.warn(message, stacklevel=2)
    for module, changed in changes.items():
        if changed is not None:
            become(module, changed)
    for name, found in graphs.items() if functional else []:
        _graphs.move_into_modules(modules[name], found)
    return model


def _check_arguments(model: Any, mode: Any, functional: Any) -> None:
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}. Build the model, and convert that")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, but got a {type(model).__name__}. Convert each "
            "module of a pipeline by itself"
        )
    check_flag(functional, "functional")
    sides = [side for side in all_sides(mode) if side is not None]
    check_modes([side for side in sides if not is_partial(side)])
    if isinstance(mode, Mapping) or mode is None or not all_sides(mode):
        raise ValueError("padding_mode must be one mode, or a sequence with one per spatial axis")
    if any(isinstance(tensor, nn.Parameter) for tensor in tensors_of(mode)):
        raise ValueError("convert keeps the state_dict's keys, so a fill cannot be a Parameter")


def _skipped(model: nn.Module, skip: str | Iterable[str]) -> set[nn.Module]:
    named, found = dict(model.named_modules(remove_duplicate=False)), set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes names of submodules, but got a {type(pattern).__name__}")
        names = [name for name in named if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(
                f"skip has {pattern!r}, which matches no submodule. The names are those of "
                f"model.named_modules(), such as {[*named][-1]!r}"
            )
        found |= {module for name in names for module in named[name].modules()}
    return found


def _rank(modules: Iterable[nn.Module], mode: Any) -> int | None:
    """How many spatial axes the model has, if that can be told."""
    if isinstance(mode, (list, tuple)):
        return len(mode)
    ranks = [
        _graphs.convolution_rank(each)
        if isinstance(each, _graphs._GraphCall)
        else layers.rank_of(each)
        for each in modules
        if isinstance(each, (*layers.CONVOLUTIONS, _graphs._GraphCall))
    ]
    return max(filter(None, ranks), default=None)


def _has_code(module: nn.Module) -> bool:
    """False if the module's own methods are known to call no function that has a boundary."""
    if isinstance(module, (fx.GraphModule, torch.jit.ScriptModule)):
        return False
    base = origin_of(module).base
    if base.__module__.startswith("anypad.nn.") and issubclass(base, Layer):
        return False
    if issubclass(base, (*layers.LAYERS, nn.Upsample, nn.Unfold)):
        return not (isinstance(module, Layer) and base in layers.LAYERS)
    return not base.__module__.startswith(("torch.nn.", "torch._dynamo."))


def _with_boundary(module: nn.Module, boundary: _Boundary | None) -> nn.Module:
    """A stand-in for the module, whose methods run with `boundary` in force."""
    changed = stand_in(module, origin_of(module)._replace(is_intercepted=True))
    vars(changed)["_anypad_boundary"] = boundary
    return changed  # type: ignore[no-any-return]


def _without_boundary(module: nn.Module) -> nn.Module:
    changed = stand_in(module, origin_of(module)._replace(is_intercepted=False))
    vars(changed).pop("_anypad_boundary", None)
    return changed  # type: ignore[no-any-return]


def _shielded(module: nn.Module) -> nn.Module | None:
    """A stand-in for a skipped module that ignores its caller's boundary, or None if not needed."""
    if origin_of(module).is_intercepted or not _has_code(module):
        return None
    return _with_boundary(module, None)


class _Conversion:
    """Decides how each module changes, and collects the warnings for the user."""

    def __init__(self, boundary: _Boundary, functional: bool) -> None:
        mode = self._mode = boundary.mode
        self._functional, self._rank = functional, boundary.rank
        self._is_plain = all(map(is_plain, all_sides(mode)))
        self._wraps = any(closing(sides)[1] is not None for sides in per_side(mode, 1))
        self._boundaries: dict[_Boundary | None, _Boundary] = {None: boundary}
        self._messages: list[str] = []
        self._callers: list[str] = []
        self._has_padding = False

    def changed(self, name: str, module: nn.Module) -> nn.Module | None:
        """The converted stand-in for a module, or None if the module stays as it is."""
        try:
            changed = self._converted(label(name, module), module)
        except UnchangeableError as reason:
            self._messages.append(f"{label(name, module)} does not get {self._mode!r}: {reason}")
            changed = layers.reset(module)
        else:
            self._has_padding |= changed is not None and layers.pads_something(module)
        current = module if changed is None else changed
        if self._functional and _has_code(current):
            changed = _with_boundary(current, self._boundary(vars(module).get("_anypad_boundary")))
        elif "_anypad_boundary" in vars(module):
            changed = _without_boundary(current)
        if changed is not None:
            vars(changed)["_name_in_model"] = name
        return changed

    def warnings(self, graph_calls: list[str]) -> list[str]:
        messages = list(self._messages)
        if self._functional or self._is_plain:
            return messages
        callers = [*self._callers, *[f"the graph's {name}" for name in graph_calls]]
        if callers:
            rest = len(callers) - _MAX_NAMES
            named = ", ".join(callers[:_MAX_NAMES]) + f" and {rest} more" * (rest > 0)
            messages.append(
                f"the model's own code may keep its boundary, and leave a seam: {named}. {_ADVICE}"
            )
        elif not (messages or self._has_padding):
            messages.append(
                "convert found no layer that pads, so it changed nothing. The model's own code "
                f"may pad. {_ADVICE}"
            )
        return messages

    def _converted(self, name: str, module: nn.Module) -> nn.Module | None:
        if not layers.is_known(module):
            self._check_unknown(name, module)
            return None
        if layers.has_overhang(module) and not (self._functional or self._is_plain):
            self._messages.append(f"{name} has ceil_mode, whose overhang gets no mode. {_ADVICE}")
        rank = layers.rank_of(module)
        if self._rank is not None and rank not in (None, self._rank):
            return self._of_another_rank(name, module, rank)
        return layers.converted(module, self._mode, pads_overhang=self._functional)

    def _of_another_rank(self, name: str, layer: nn.Module, rank: int | None) -> nn.Module | None:
        """Handles a layer whose number of spatial axes differs from the model's."""
        is_pad = not hasattr(layer, "kernel_size")
        may_mislead = layers.pads_something(layer) and not (is_pad or self._is_plain)
        if self._functional and not (is_pad and isinstance(layer, Layer)):
            # Channel attention, such as ECA, runs a one-channel Conv1d along the channels.
            if may_mislead and (rank, getattr(layer, "in_channels", None)) != (1, 1):
                raise UnchangeableError(f"it has spatial rank {rank}, and the model {self._rank}")
            return layers.reset(layer)
        changed = layers.converted(layer, self._mode, pads_overhang=False)
        if may_mislead:
            self._messages.append(
                f"{name} gets {self._mode!r}, but has spatial rank {rank} where the model has "
                f"{self._rank}. If it runs along the channels, skip it or pass functional=True"
            )
        return changed

    def _check_unknown(self, name: str, module: nn.Module) -> None:
        """Raises, or notes a warning, if a module that is not a known layer may pad."""
        is_leaf = next(module.children(), None) is None
        pads = isinstance(module, layers.LAYERS) or (is_leaf and layers.pads_something(module))
        is_pytorchs = type(module).__module__.startswith("torch.")
        if isinstance(module, torch.jit.ScriptModule):
            if re.search("conv|pad|pool|upsample", str(getattr(module, "graph", ""))):
                raise UnchangeableError("it is TorchScript. Convert the model before scripting it")
        elif has_foreign_forward(module) and (pads or (self._functional and not is_pytorchs)):
            raise UnchangeableError("its forward has been replaced. Convert the model before that")
        elif pads and not _has_code(module):
            raise UnchangeableError("anypad does not know what its forward does")
        elif pads and not self._functional:
            raise UnchangeableError(f"its own code does the padding. {_ADVICE}")
        elif not self._functional and (function := padding_function(module, wraps=self._wraps)):
            self._callers.append(f"{name} calls {function}")

    def _boundary(self, earlier: _Boundary | None) -> _Boundary:
        """The boundary for a module. Sides given as None are kept from its `earlier` one.

        Modules share one object where they can, so that a call from one to another costs less.
        """
        keeps_sides = any(side is None for side in all_sides(self._mode))
        if not (earlier and keeps_sides and self._rank and earlier.rank in (None, self._rank)):
            return self._boundaries[None]
        if earlier not in self._boundaries:
            mode = layers.with_kept_sides(self._mode, earlier.mode, self._rank)
            self._boundaries[earlier] = replace(self._boundaries[None], mode=mode)
        return self._boundaries[earlier]

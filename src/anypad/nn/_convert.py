"""Changes the boundary of a model that already exists."""

import math
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from anypad._backends.torch.private import copy_buffer_tables
from anypad._spec.arguments import as_list
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import Modes, Sides, all_sides, map_sides, resolve, sides_of
from anypad._spec.modes.pole import NorthFold
from anypad.compat._torch import read_flat
from anypad.nn import _conv, _conv_transpose, _pads, _pools
from anypad.nn._boundary import (
    FILL_PREFIX,
    check_modes,
    is_partial,
    is_zeros,
    register_fills,
    tensors_of,
)
from anypad.nn._windowed import Windowed

Model = TypeVar("Model", bound=nn.Module)


def _by_name(module: ModuleType, *names: str) -> dict[type, type]:
    """PyTorch's layers of each rank, each with ours of the same name."""
    ranked = [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]
    return {getattr(nn, name): getattr(module, name) for name in ranked}


_WINDOWED = {
    **_by_name(_conv, "Conv"),
    **_by_name(_conv_transpose, "ConvTranspose"),
    **_by_name(_pools, "MaxPool", "AvgPool"),
}
_PADS = _by_name(_pads, "ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad")
_FLAT_PADS = {*_PADS, *_PADS.values()}


class _UnchangeableError(Exception):
    """Says why a layer must stay as it is."""


def convert(model: Model, padding_mode: Modes) -> Model:
    """Change the boundary of a model's convolutions, pools and pad layers in place; return it.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1))
    >>> convert(model, ("zeros", "circular"))[0].padding_mode
    ('zeros', 'circular')

    Parameters, hooks, `state_dict` keys and output shapes stay. Each layer that pads and cannot
    be changed gets a warning. Functional calls are out of reach; `anypad.audit` shows them.
    """
    sides = all_sides(padding_mode)
    check_modes([side for side in sides if not is_partial(side)])
    if isinstance(padding_mode, Mapping):
        raise ValueError("padding_mode must be one mode, or a sequence with one per spatial axis")
    if any(isinstance(tensor, nn.Parameter) for tensor in tensors_of(padding_mode)):
        raise ValueError("convert keeps the state_dict's keys, so a fill cannot be a Parameter")

    # Each change is made on a stand-in first, so that an error leaves the whole model as it was.
    changes = []
    for name, layer in model.named_modules():
        label = f"{name} ({type(layer).__name__})" if name else type(layer).__name__
        if _overhangs(layer) and not all(is_partial(side) or is_zeros(side) for side in sides):
            warnings.warn(f"{label} has ceil_mode, whose overhang gets no mode", stacklevel=2)
        try:
            changes.append((layer, _converted(layer, padding_mode)))
        except _UnchangeableError as reason:
            warnings.warn(f"{label} does not get {padding_mode!r}: {reason}", stacklevel=2)
            changes.append((layer, _reset(layer)))
    for layer, changed in changes:
        if changed is not None:
            layer.__class__ = type(changed)
            layer.__dict__.update(changed.__dict__)
    return model


def _converted(layer: nn.Module, mode: Any) -> nn.Module | None:
    kind = parametrize.type_before_parametrizations(layer)
    is_ours = isinstance(layer, (Windowed, _pads.Pad))
    if not (is_ours or kind in _WINDOWED or kind in _FLAT_PADS) or "forward" in vars(layer):
        is_leaf = next(layer.children(), None) is None
        if isinstance(layer, (*_WINDOWED, *_FLAT_PADS)) or (is_leaf and _pads_something(layer)):
            raise _UnchangeableError("anypad does not know what its forward does")
        return None
    if _learns_fill(layer):
        raise _UnchangeableError("it learns its fill")
    if isinstance(layer, _pads.Pad) or kind in _FLAT_PADS:
        return _converted_pad(layer, mode)

    changed = _stand_in(layer, kind if is_ours else _WINDOWED[kind])
    changed._mode_before_convert = _first_mode(changed)
    is_too_flat = changed._rank < 2 and _has_grid(mode)
    if is_too_flat or (isinstance(mode, (list, tuple)) and len(mode) != changed._rank):
        if not _pads_something(layer):
            return None
        raise _UnchangeableError(f"it has {changed._rank} spatial axes")
    if isinstance(changed, _conv_transpose._ConvTranspose):
        mode = _transposed_mode(changed, mode)
    elif isinstance(changed, _pools._Pool):
        mode = map_sides(mode, lambda side: None if is_partial(side) or is_zeros(side) else side)
        if isinstance(changed, _pools._MaxPool) and not _pads_something(layer):
            mode = None  # Nothing reads it, and its indices might refuse it.
        try:
            changed._check_sides(all_sides(mode))
        except ValueError as error:
            raise _UnchangeableError(error) from None
    changed.padding_mode = mode
    return changed  # type: ignore[no-any-return]


def _first_mode(layer: Windowed) -> Any:
    """What a later conversion falls back on. A transposed convolution stops wrapping."""
    mode = getattr(layer, "_mode_before_convert", getattr(layer, "padding_mode", None))
    if isinstance(layer, _conv_transpose._ConvTranspose):
        return map_sides(mode, lambda side: "zeros" if _wraps(side) else side)
    return mode


def _stand_in(layer: nn.Module, kind: type) -> Any:
    """A layer of another class that shares the hooks, parameters and children of this one."""
    if parametrize.is_parametrized(layer):
        # Its class was made for it alone, and holds a property for each parametrized tensor.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    changed: Any = object.__new__(kind)
    changed.__dict__.update(layer.__dict__)
    copy_buffer_tables(changed)  # Where fills are kept.
    return changed


def _reset(layer: nn.Module) -> nn.Module | None:
    """Undo a conversion that this one cannot replace, so that only the last one counts."""
    if not isinstance(layer, Windowed) or "forward" in vars(layer) or _learns_fill(layer):
        return None
    changed = _stand_in(layer, parametrize.type_before_parametrizations(layer))
    changed.padding_mode = changed._mode_before_convert = _first_mode(layer)
    return changed  # type: ignore[no-any-return]


def _learns_fill(layer: nn.Module) -> bool:
    parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
    return any(name == "value" or name.startswith(FILL_PREFIX) for name, _ in parameters)


def _pads_something(layer: nn.Module) -> bool:
    padding = getattr(layer, "padding", 0)
    return any(entry not in (0, (0, 0), "valid", None) for entry in as_list(padding))


def _overhangs(layer: nn.Module) -> bool:
    """True if its last window may pass the end even at sizes that its stride divides."""
    return bool(getattr(layer, "ceil_mode", False)) and layer.kernel_size != layer.stride


def _has_grid(mode: Any) -> bool:
    return any(isinstance(side, FaceGrid) for side in all_sides(mode))


def _wraps(entry: Any) -> bool:
    sides = [side for side in sides_of(entry) if not is_partial(side)]
    modes = [resolve(side) for side in sides]
    return len(modes) == 2 and all(mode.wraps for mode in modes)


def _folded(entry: Any) -> Any:
    """The part of an axis's mode that closes the domain, if any does. A fold closes one side."""
    if _wraps(entry):
        return entry
    after = sides_of(entry)[1]
    return Sides("zeros", after) if isinstance(after, NorthFold) else None


def _transposed_mode(layer: Any, mode: Any) -> Any:
    """Folding a border back restores the missing terms only where the domain closes on itself."""

    def per_axis(given: Any) -> list[Any]:
        return list(given) if isinstance(given, (list, tuple)) else [given] * layer._rank

    wanted = per_axis(mode)
    is_plain = all(is_partial(side) or is_zeros(side) for side in all_sides(mode))
    if not (is_plain or any(map(_folded, wanted))) and _pads_something(layer):
        raise _UnchangeableError("a transposed convolution changes only on axes that wrap")
    kept = per_axis(layer._mode_before_convert)
    entries = [_folded(new) or old for new, old in zip(wanted, kept, strict=True)]
    return entries[0] if all(entry is entries[0] for entry in entries) else tuple(entries)


def _converted_pad(layer: Any, mode: Any) -> nn.Module:
    is_flat = not isinstance(layer, _pads.Pad)
    changed = _stand_in(layer, _pads.Pad if is_flat else type(layer))
    if is_flat:
        changed.widths = {-1 - i: pair for i, pair in enumerate(read_flat(layer.padding))}
        changed.axes = None
        if len(changed.widths) < 2 and _has_grid(mode):
            raise _UnchangeableError("it pads 1 axis")
    # A pad of -inf stands for a max pool's own padding, which zeros leave as it is.
    is_lowest = isinstance(getattr(layer, "value", None), float) and layer.value == -math.inf
    changed._feeds_maximum = getattr(layer, "_feeds_maximum", is_lowest)
    blank = Constant(-math.inf) if changed._feeds_maximum else "zeros"
    mode = map_sides(mode, lambda side: blank if is_partial(side) or is_zeros(side) else side)
    if isinstance(mode, (list, tuple)):
        mode = _by_axis(changed, mode)
    changed.mode, changed.value = mode, None
    register_fills(changed, mode)
    return changed  # type: ignore[no-any-return]


def _by_axis(layer: _pads.Pad, entries: Any) -> dict[int, Any]:
    named = list(layer.widths) if isinstance(layer.widths, Mapping) else as_list(layer.axes)
    if None not in named and all(-len(entries) <= axis < 0 for axis in named):
        return {axis: entries[axis] for axis in named}
    if None not in named and len(named) == len(entries) and min(named) >= 0:
        return dict(zip(sorted(named), entries, strict=True))
    raise _UnchangeableError(f"it does not name {len(entries)} spatial axes")

"""Gives one convolution, pool or pad layer another boundary.

Each function returns a stand-in for the layer, and leaves the layer itself as it is.
"""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from anypad._spec.arguments import as_list
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Sides, all_sides, map_sides, resolve, sides_of
from anypad.compat._torch import read_flat
from anypad.nn import _conv, _conv_transpose, _pads, _pools
from anypad.nn._boundary import (
    FILL_PREFIX,
    closing,
    has_grid,
    is_plain,
    per_side,
    register_fills,
    with_registered_fills,
)
from anypad.nn._bytecode import keeps_pytorchs_padding
from anypad.nn._subclasses import Origin, has_foreign_forward, origin_of, stand_in
from anypad.nn._windowed import Windowed


def _by_name(module: ModuleType, *names: str) -> dict[type, type[Any]]:
    """Maps PyTorch's layers with these names, in each rank, to anypad's of the same name."""
    ranked = [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]
    return {getattr(nn, name): getattr(module, name) for name in ranked}


_TRANSPOSED = _by_name(_conv_transpose, "ConvTranspose")
CONVOLUTIONS = _by_name(_conv, "Conv") | _TRANSPOSED
_WINDOWED = CONVOLUTIONS | _by_name(_pools, "MaxPool", "AvgPool")
_PADS = _by_name(_pads, "ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad")
LAYERS = (*_WINDOWED, *_PADS)


class UnchangeableError(Exception):
    """Says why a layer must stay as it is."""


def _ours(layer: nn.Module, table: dict[type, type[Any]]) -> Any:
    """anypad's class for a layer, from one of the tables above, or None."""
    return next((ours for theirs, ours in table.items() if isinstance(layer, theirs)), None)


def rank_of(layer: nn.Module) -> int | None:
    if _ours(layer, _PADS):
        return len(read_flat(layer.padding))
    return ours._rank if (ours := _ours(layer, _WINDOWED)) else None


def is_known(layer: nn.Module) -> bool:
    """True if the layer leaves all its padding to PyTorch's code or to anypad's."""
    base = origin_of(layer).base
    if has_foreign_forward(layer):
        return False
    if issubclass(base, (Windowed, _pads.Pad)) or base in (*_PADS, *_PADS.values()):
        return True
    return isinstance(layer, tuple(_WINDOWED)) and keeps_pytorchs_padding(base)


def pads_something(layer: nn.Module) -> bool:
    padding = getattr(layer, "padding", 0)
    if isinstance(padding, nn.Module):
        return False
    is_padded = any(entry not in (0, (0, 0), "valid", None) for entry in as_list(padding))
    return is_padded or isinstance(layer, _pads.Pad)


def has_overhang(layer: nn.Module) -> bool:
    """True if ceil_mode's last window may pass the end even at sizes that the stride divides."""
    if not (getattr(layer, "ceil_mode", False) and hasattr(layer, "kernel_size")):
        return False
    return layer.kernel_size != (layer.stride or layer.kernel_size)


def converted(layer: nn.Module, mode: Any, *, pads_overhang: bool) -> nn.Module | None:
    """A stand-in, in the new mode, for a layer that `is_known`. None if the mode does not apply."""
    if _learns_fill(layer):
        raise UnchangeableError("it learns its fill")
    if not isinstance(layer, tuple(_WINDOWED)):
        return _converted_pad(layer, mode)

    changed = _windowed_stand_in(layer)
    rank = changed._rank
    if (rank < 2 and has_grid(mode)) or (isinstance(mode, (list, tuple)) and len(mode) != rank):
        if not pads_something(layer):
            return None
        raise UnchangeableError(f"it has spatial rank {rank}")
    current = with_registered_fills(layer, getattr(layer, "padding_mode", None))
    if isinstance(changed, _conv_transpose._ConvTranspose):
        mode = _transposed_mode(changed, mode, current)
    else:
        mode = with_kept_sides(mode, current, rank)
    if isinstance(changed, _pools._Pool):
        mode = map_sides(mode, lambda side: None if is_plain(side) else side)
        changed._pads_overhang = pads_overhang and has_overhang(layer)
        is_read = pads_something(layer) or changed._pads_overhang
        if isinstance(changed, _pools._MaxPool) and not is_read:
            mode = None  # No border is read, and `return_indices` might reject the mode.
        try:
            changed._check_sides(all_sides(mode))
        except ValueError as error:
            raise UnchangeableError(error) from None
    changed.padding_mode = mode
    return changed  # type: ignore[no-any-return]


def reset(layer: nn.Module) -> nn.Module | None:
    """Undo an earlier conversion that the current one cannot replace, so that only the last counts.

    A transposed convolution still becomes anypad's, since PyTorch's is wrong on a sharded DTensor.
    """
    is_transposed = isinstance(layer, tuple(_TRANSPOSED)) and is_known(layer)
    is_ours = isinstance(layer, Windowed) and not has_foreign_forward(layer)
    if not (is_ours or is_transposed) or _learns_fill(layer):
        return None
    changed = _windowed_stand_in(layer)
    changed.padding_mode = changed._mode_before_convert
    return changed  # type: ignore[no-any-return]


def with_kept_sides(mode: Any, current: Any, rank: int) -> Any:
    """`mode`, with the side from `current` wherever it has None."""
    if all(side is not None for side in all_sides(mode)):
        return mode
    pairs = zip(per_side(mode, rank), per_side(current, rank), strict=True)
    return tuple(_entry(_or_else(new, old)) for new, old in pairs)


def _or_else(new: tuple[Any, Any], old: tuple[Any, Any]) -> tuple[Any, Any]:
    return old[0] if new[0] is None else new[0], old[1] if new[1] is None else new[1]


def _entry(sides: tuple[Any, Any]) -> Any:
    return sides[0] if sides[0] is sides[1] else Sides(*sides)


def _windowed_stand_in(layer: nn.Module) -> Any:
    base = origin_of(layer).base
    ours = None if issubclass(base, Windowed) else _ours(layer, _WINDOWED)
    changed = stand_in(layer, Origin(base, ours))
    # What a later conversion falls back on. A transposed convolution stops wrapping.
    first = getattr(layer, "_mode_before_convert", getattr(layer, "padding_mode", None))
    if isinstance(changed, _conv_transpose._ConvTranspose):
        first = map_sides(first, lambda side: "zeros" if resolve(side).wraps else side)
    changed._mode_before_convert = first
    return changed


def _learns_fill(layer: nn.Module) -> bool:
    parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
    return any(name == "value" or name.startswith(FILL_PREFIX) for name, _ in parameters)


def _transposed_mode(layer: Any, mode: Any, current: Any) -> Any:
    """The mode for a transposed convolution, which changes only on axes that wrap or fold.

    Only there does adding the border back into the output restore the missing terms.
    """
    wanted, now, first = (
        per_side(each, layer._rank) for each in (mode, current, layer._mode_before_convert)
    )
    closes = any(closing(sides)[1] is not None for sides in wanted)
    if not (closes or all(map(is_plain, all_sides(mode)))) and pads_something(layer):
        raise UnchangeableError("a transposed convolution changes only on axes that wrap")
    entries = []
    for new, kept, old in zip(wanted, now, first, strict=True):
        if closing(new)[1] is not None:
            entries.append(_entry(_or_else(closing(new), ("zeros", "zeros"))))
        else:
            entries.append(_entry(kept if new[0] is None and new[1] is None else old))
    return entries[0] if all(entry is entries[0] for entry in entries) else tuple(entries)


def _converted_pad(layer: Any, mode: Any) -> nn.Module:
    is_flat = not isinstance(layer, _pads.Pad)
    changed = stand_in(layer, Origin(_pads.Pad if is_flat else origin_of(layer).base))
    if is_flat:
        changed.widths = {-1 - i: pair for i, pair in enumerate(read_flat(layer.padding))}
        changed.axes = None
        if len(changed.widths) < 2 and has_grid(mode):
            raise UnchangeableError("it pads 1 axis")
    # A pad of -inf stands for a max pool's own padding, which zeros leave as it is.
    is_lowest = isinstance(getattr(layer, "value", None), float) and layer.value == -math.inf
    changed._feeds_maximum = getattr(layer, "_feeds_maximum", is_lowest)
    blank = Constant(-math.inf) if changed._feeds_maximum else "zeros"
    mode = map_sides(mode, lambda side: blank if side is not None and is_plain(side) else side)
    if isinstance(mode, (list, tuple)):
        mode = _by_axis(changed, mode)
    if any(side is None for side in all_sides(mode)):
        mode = {
            axis: _entry(_or_else(sides_of(_at(mode, axis)), sides_of(old)))
            for axis, old in _pad_modes(layer, _named_axes(changed)).items()
        }
    changed.mode, changed.value = mode, None
    register_fills(changed, mode)
    return changed  # type: ignore[no-any-return]


def _named_axes(layer: _pads.Pad) -> list[Any]:
    return list(layer.widths) if isinstance(layer.widths, Mapping) else as_list(layer.axes)


def _at(mode: Any, axis: Any) -> Any:
    return mode.get(axis, "constant") if isinstance(mode, Mapping) else mode


def _pad_modes(layer: Any, axes: list[Any]) -> dict[Any, Any]:
    """The mode that a pad layer has on each of its axes, with its `value` in its constants."""
    if None in axes:
        raise UnchangeableError("it does not name its axes")
    flat, value = _ours(layer, _PADS), getattr(layer, "value", None)
    mode = flat._mode if flat else with_registered_fills(layer, layer.mode)
    if isinstance(mode, (list, tuple)):
        mode = dict(zip(axes, mode, strict=True))

    def filled(side: Any) -> Any:
        is_constant = isinstance(side, str) and isinstance(resolve(side), Constant)
        return Constant(value) if is_constant and value is not None else side

    return {axis: map_sides(_at(mode, axis), filled) for axis in axes}


def _by_axis(layer: _pads.Pad, entries: Any) -> dict[int, Any]:
    """Matches one mode per spatial axis to the axes that a pad layer names."""
    named = _named_axes(layer)
    if None not in named and all(-len(entries) <= axis < 0 for axis in named):
        return {axis: entries[axis] for axis in named}
    if None not in named and len(named) == len(entries) and min(named) >= 0:
        return dict(zip(sorted(named), entries, strict=True))
    raise UnchangeableError(f"it does not name {len(entries)} spatial axes")

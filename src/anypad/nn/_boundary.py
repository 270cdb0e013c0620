"""Modes as layers hold them: checked early, and with tensor fills that belong to the layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Sides, is_bare_number, resolve

FILL_PREFIX = "padding_fill"


def map_sides(mode: Any, change: Callable[[Any], Any]) -> Any:
    """A mode argument of the same form, with each side's mode changed."""
    if isinstance(mode, Mapping):
        return {axis: map_sides(entry, change) for axis, entry in mode.items()}
    if isinstance(mode, (list, tuple)):
        return [map_sides(entry, change) for entry in mode]
    if isinstance(mode, Sides):
        return Sides(change(mode.before), change(mode.after))
    return change(mode)


def all_sides(mode: Any) -> list[Any]:
    sides: list[Any] = []
    map_sides(mode, sides.append)
    return sides


def is_partial(side: Any) -> bool:
    return isinstance(side, str) and side.lower() == "partial"


def has_zero_fill(mode: Mode) -> bool:
    return mode.fill_field is None or (is_bare_number(mode.fill) and mode.fill == 0)


def is_zeros(side: Any) -> bool:
    if side is None or is_partial(side):
        return False
    mode = resolve(side)
    return isinstance(mode, Constant) and has_zero_fill(mode)


def check_modes(mode: Any) -> None:
    for side in map(resolve, all_sides(mode)):
        side.with_axis_numbers(_from_the_end)


def _from_the_end(axis: Any, what: str) -> int:
    if not (isinstance(axis, int) and axis < 0):
        raise ValueError(
            f"a layer takes inputs with or without a batch axis, so {what} must count from the "
            f"end, as in Pole(-1), but got {axis!r}"
        )
    return axis


def _has_tensor(side: Any) -> bool:
    return isinstance(side, Mode) and isinstance(side.fill, torch.Tensor)


def own_tensors(layer: nn.Module) -> list[str]:
    """The names of its parameters and buffers, without its children's."""
    kinds = layer.named_parameters, layer.named_buffers
    return [name for named in kinds for name, _ in named(recurse=False, remove_duplicate=False)]


def register_fills(layer: nn.Module, mode: Any) -> None:
    """Make tensor fills follow `.to()`. Only a Parameter adds a key to the state_dict."""
    for name in own_tensors(layer):
        if name.startswith(FILL_PREFIX):
            delattr(layer, name)
    for index, side in enumerate(filter(_has_tensor, all_sides(mode))):
        if isinstance(side.fill, nn.Parameter):
            layer.register_parameter(f"{FILL_PREFIX}{index}", side.fill)
        else:
            layer.register_buffer(f"{FILL_PREFIX}{index}", side.fill, persistent=False)


def with_registered_fills(layer: nn.Module, mode: Any) -> Any:
    if not hasattr(layer, f"{FILL_PREFIX}0"):
        return mode
    seen: list[Any] = []

    def current(side: Any) -> Any:
        if not _has_tensor(side):
            return side
        seen.append(side)
        return side.with_fill(getattr(layer, f"{FILL_PREFIX}{len(seen) - 1}"))

    return map_sides(mode, current)

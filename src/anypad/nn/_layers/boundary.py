"""Modes as layers hold them: checked early, and with tensor fills that belong to the layer."""

from typing import Any, TypeAlias

import torch
from torch import nn

from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import (
    Modes,
    SideMode,
    Sides,
    all_sides,
    is_bare_number,
    map_sides,
    resolve,
    sides_of,
)
from anypad._spec.modes.pole import NorthFold

# The mode of one side. None is PyTorch's own behaviour in a pool, and elsewhere that there is none.
Side: TypeAlias = SideMode | None
SidePair: TypeAlias = tuple[Side, Side]  # Before and after one axis.

FILL_PREFIX = "padding_fill"


def is_partial(side: object) -> bool:
    return isinstance(side, str) and side.lower() == "partial"


def has_zero_fill(mode: Mode) -> bool:
    return all(is_bare_number(fill) and fill == 0 for fill in mode.fills.values())


def has_arrays(mode: Mode) -> bool:
    return not all(is_bare_number(operand) for operand in mode.operands.values())


def is_zeros(side: Side) -> bool:
    if side is None or is_partial(side):
        return False
    mode = resolve(side)
    return isinstance(mode, Constant) and has_zero_fill(mode)


def is_plain(side: Side) -> bool:
    """True if a side is None, "partial" or zeros, which PyTorch's own layers can provide."""
    return side is None or is_partial(side) or is_zeros(side)


def has_grid(mode: Modes | None) -> bool:
    return any(isinstance(side, FaceGrid) for side in all_sides(mode))


def per_side(mode: Modes | None, rank: int) -> list[SidePair]:
    """The modes before and after each spatial axis."""
    entries = mode if isinstance(mode, (list, tuple)) else [mode] * rank
    return [sides_of(entry) for entry in entries]


def as_sides(pair: SidePair) -> Sides:
    """Inside this package a `Sides` may hold None, as a pool's mode does."""
    return Sides(*pair)  # type: ignore[arg-type]


def closing(sides: SidePair) -> SidePair:
    """The modes of an axis that join it to itself, with None in place of any other.

    Both sides are kept if both wrap. A `NorthFold` is kept alone, on the side after the data.
    """
    if not (is_plain(sides[0]) or is_plain(sides[1])) and all(resolve(s).wraps for s in sides):
        return sides
    return None, sides[1] if isinstance(sides[1], NorthFold) else None


def check_modes(mode: Modes | None) -> None:
    for side in map(resolve, all_sides(mode)):
        side.with_axis_numbers(_from_the_end)


def _from_the_end(axis: object, what: str) -> int:
    """Refuses a mode's reference to an axis unless it is a negative index."""
    if not (isinstance(axis, int) and axis < 0):
        raise ValueError(
            f"a layer takes inputs with or without a batch axis, so {what} must count from the "
            f"end, as in Pole(-1) or HEALPix(-4), but got {axis!r}"
        )
    return axis


def tensor_operands(side: object) -> dict[str, torch.Tensor]:
    operands = side.operands if isinstance(side, Mode) else {}
    return {field: each for field, each in operands.items() if isinstance(each, torch.Tensor)}


def tensors_of(mode: Modes | None) -> list[torch.Tensor]:
    """The operands that are tensors, in the order of their names on a layer."""
    return [tensor for side in all_sides(mode) for tensor in tensor_operands(side).values()]


def own_tensors(layer: nn.Module) -> list[str]:
    """The names of a layer's own parameters and buffers, without those of its children."""
    kinds = layer.named_parameters, layer.named_buffers
    return [name for named in kinds for name, _ in named(recurse=False, remove_duplicate=False)]


def register_fills(layer: nn.Module, mode: Modes | None) -> None:
    """Make tensor fills follow `.to()`. Only a Parameter adds a key to the state_dict."""
    for name in own_tensors(layer):
        if name.startswith(FILL_PREFIX):
            delattr(layer, name)
    for index, tensor in enumerate(tensors_of(mode)):
        if isinstance(tensor, nn.Parameter):
            layer.register_parameter(f"{FILL_PREFIX}{index}", tensor)
        else:
            layer.register_buffer(f"{FILL_PREFIX}{index}", tensor, persistent=False)


def with_registered_fills(layer: nn.Module, mode: Modes | None) -> Any:
    """`mode`, with each tensor fill replaced by the layer's current parameter or buffer."""
    if not hasattr(layer, f"{FILL_PREFIX}0"):
        return mode
    seen: list[str] = []

    def current(side: Side) -> Side:
        found = {}
        for field in tensor_operands(side):
            found[field] = getattr(layer, f"{FILL_PREFIX}{len(seen)}")
            seen.append(field)
        return side.with_operands(found) if found and isinstance(side, Mode) else side

    return map_sides(mode, current)

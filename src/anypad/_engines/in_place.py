"""The portable engine for arrays that can be written: it assigns, where the other concatenates."""

import math

from anypad._engines import borders, portable
from anypad._fills import Fills
from anypad._modes.base import Reduction
from anypad._plan import Axis, Plan
from anypad._toolkit import Toolkit, along
from anypad._types import Array

_PIECE_CELLS = 8192
_PIECES = 256


def fill_axis(kit: Toolkit, plan: Plan, axis: Axis, fills: Fills, y: Array) -> None:
    """Write one axis's borders, across the padding of the axes before it."""
    number = axis.number
    lines = y[(*[slice(None)] * (number + 1), *plan.interior[number + 1 :])]
    data = lines[along(number, axis.before, axis.before + axis.size)]
    if math.prod(lines.shape) == 0:
        return
    # A wide border is made in pieces, so that temporaries stay small beside the output.
    cells_per_position = math.prod(lines.shape) // axis.padded_size
    piece = max(_PIECE_CELLS // cells_per_position, axis.padded_size // _PIECES, 1)
    for border in axis.borders:
        fill, offset = portable.widened_fill(kit, plan, border, fills), axis.start_of(border)
        if border is not axis.borders[0] and _repeats_first_border(axis):
            lines[along(number, offset, offset + border.width)] = kit.xp.asarray(
                lines[along(number, 0, 1)], copy=True
            )
            continue
        step = border.width if border.mode.is_flat else piece
        for start in range(0, border.width, step):
            stop = min(start + step, border.width)
            cells = borders.finished_cells(kit, data, plan, border, fill, start, stop)
            lines[along(number, offset + start, offset + stop)] = cells


def _repeats_first_border(axis: Axis) -> bool:
    """A statistic of the whole axis is the same on both sides, and costs a pass over the data."""
    mode = axis.borders[0].mode
    if not isinstance(mode, Reduction) or not mode.is_flat:
        return False
    return mode == axis.borders[-1].mode and mode.depth(axis.size) == axis.size


def assign(array: Array, index: object, cells: Array) -> None:
    array[index] = cells


def add_at(array: Array, axis: int, start: int, addend: Array) -> Array:
    target = array[along(axis, start, start + addend.shape[axis])]
    target += addend
    return array


def adjoint(kit: Toolkit, x: Array, y: Array, plan: Plan) -> None:
    """Fold one scratch copy of `y` onto itself, then copy its interior into `x`."""
    dtype = kit.xp.float32 if kit.info.is_half else y.dtype
    x[...] = portable.adjoint(kit, kit.xp.astype(y, dtype, copy=True), plan, add_at)

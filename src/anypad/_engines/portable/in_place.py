"""Carries out steps on arrays that can be written: it assigns, where `functional` concatenates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from anypad._engines.portable import cells
from anypad._engines.portable.held import Sliced
from anypad._steps.kinds import Action, Buffer, Step, Summary, Transposed, X
from anypad._toolkit import Toolkit
from anypad._types import Array

# Wide steps are made in pieces, so that temporaries stay small beside the output.
_PIECE_CELLS = 8192
_PIECES = 256
_SUMMARY_CELLS = 1 << 20


def prepare(kit: Toolkit, actions: Sequence[Action], fills: Sequence[Any]) -> Callable[..., None]:
    """A function of x, y and the scratch buffers."""
    work: list[Action] = []
    for action in actions:
        work += _pieces(action) if isinstance(action, Step) else [action]

    def run(x: Array, y: Array, *scratch: Array) -> None:
        arrays = [x, y, *fills, *scratch, 0]  # The last is buffer ZERO.

        def find(buffer: Buffer) -> Sliced:
            array = arrays[buffer.number]
            return Sliced(kit.as_array(array) if buffer.role == "fill" else array, buffer.box)

        for action in work:
            if isinstance(action, Transposed):
                _add(kit, action, find)
            else:
                target = find(action.target)
                target.array[target.index(kit, action.box)] = cells.cells(kit, action, find)

    return run


def _add(kit: Toolkit, action: Transposed, find: Callable[[Buffer], Sliced]) -> None:
    step, sums = action.step, find(action.read.buffer)
    if action.assigns:
        sums.array[...] = 0
    if 0 in step.shape:
        return
    gradient = kit.broadcast(find(step.target).part(kit, step.box), step.shape)
    for box, addend in cells.spread(kit, action, gradient, sums.box):
        view = sums.part(kit, box)
        view += addend


def _pieces(step: Step) -> list[Step]:
    shape, border = step.shape, step.border
    if 0 in shape:
        return []
    if isinstance(step, Summary):
        # Lines that are read from x may be far larger than the output, which is then a window.
        axis = max(range(len(shape)), key=shape.__getitem__)
        count = math.prod(stop - start for start, stop in step.read_box)
        if step.reads[0].buffer.number != X or count <= _SUMMARY_CELLS:
            return [step]
        length = max(_SUMMARY_CELLS * shape[axis] // count, shape[axis] // _PIECES, 1)
    elif border is None or border.mode.is_flat:
        return [step]
    else:
        axis = border.axis
        length = max(_PIECE_CELLS * shape[axis] // math.prod(shape), 1)
        length = max(length, step.target.shape[axis] // _PIECES)
    start, stop = step.box[axis]
    if length >= stop - start:
        return [step]
    return [step.within(axis, (p, min(p + length, stop))) for p in range(start, stop, length)]

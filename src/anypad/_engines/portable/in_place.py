"""Carries out steps on arrays that can be written: it assigns, where `functional` concatenates."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anypad._engines.portable import cells
from anypad._engines.portable.held import Sliced
from anypad._steps.kinds import Action, Buffer, Step, Summary, Transposed, X
from anypad._toolkit import Toolkit
from anypad._types import Array

# On a CPU, wide steps are made in parts, so that temporaries stay small beside the output.
_PART_CELLS = 8192
_MAX_PARTS = 256
_SUMMARY_CELLS = 1 << 20


class _Cut(NamedTuple):
    axis: int
    length: int  # Of each part.


def prepare(kit: Toolkit, actions: Sequence[Action]) -> Callable[..., None]:
    """Prepares actions as a function of x, y, the operands and the scratch buffers."""
    cuts = [_cut(kit, action) if isinstance(action, Step) else None for action in actions]

    def run(*buffers: Array) -> None:
        arrays = [*buffers, 0]  # The last is buffer ZERO.

        def find(buffer: Buffer) -> Sliced:
            array = arrays[buffer.number]
            is_ready = buffer.role != "fill" or buffer.is_number
            return Sliced(array if is_ready else kit.as_array(array), buffer.box)

        for action, cut in zip(actions, cuts, strict=True):
            if isinstance(action, Transposed):
                _add(kit, action, find)
            elif 0 not in action.shape:
                target = find(action.target)
                for part in [action] if cut is None else _parts(action, cut):
                    target.array[target.index(kit, part.box)] = cells.cells(kit, part, find)

    return run


def _add(kit: Toolkit, action: Transposed, find: Callable[[Buffer], Sliced]) -> None:
    """Adds the transpose of one read, in place, to the buffer that it read."""
    step, sums = action.step, find(action.read.buffer)
    if action.assigns:
        sums.array[...] = 0
    if 0 in step.shape:
        return
    gradient = kit.broadcast(find(step.target).part(kit, step.box), step.shape)
    for box, addend in cells.spread(kit, action, gradient, sums.box):
        view = sums.part(kit, box)
        view += addend


def _cut(kit: Toolkit, step: Step) -> _Cut | None:
    """How to run a step in parts. None to run it whole."""
    shape, border = step.shape, step.border
    if 0 in shape:
        return None
    if isinstance(step, Summary):
        # Lines that are read from x may be far larger than the output, which is then a window.
        axis = max(range(len(shape)), key=shape.__getitem__)
        count = math.prod(stop - start for start, stop in step.read_box)
        if step.reads[0].buffer.number != X or count <= _SUMMARY_CELLS:
            return None
        length = max(_SUMMARY_CELLS * shape[axis] // count, shape[axis] // _MAX_PARTS, 1)
    elif border is None or border.mode.is_flat or kit.is_accelerated:
        return None
    else:
        axis = border.axis
        length = max(_PART_CELLS * shape[axis] // math.prod(shape), 1)
        length = max(length, step.target.shape[axis] // _MAX_PARTS)
    return _Cut(axis, length) if length < shape[axis] else None


def _parts(step: Step, cut: _Cut) -> Iterator[Step]:
    axis, length = cut
    start, stop = step.box[axis]
    return (step.within(axis, (p, min(p + length, stop))) for p in range(start, stop, length))

"""Cuts a job of several steps into slices, so that the borders find their cells in cache.

Run one after another, the steps of a large job would each fetch their cells from main memory, and
a column's cells cost a cache line each. Along an axis that no step reads across, such as a batch's,
all steps can finish one slice before the next is begun.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from anypad._engines.base import Memory
from anypad._steps.kinds import Action, Step, Transposed, Y, step_of

_MIN_SLICE_BYTES = 32 << 10  # A smaller slice costs more to start than it saves.
_MIN_STRIDE_BYTES = 1024  # Slices that lie closer together share cache lines.
_MAX_BUFFERS = 64  # As kMaxCount in csrc/program.cpp.


def sliced_axes(actions: Sequence[Action], memory: Memory, itemsize: int) -> list[int]:
    """The axes along which to slice a job, from outermost to innermost."""
    if len(actions) < 2 or len(memory.strides) > _MAX_BUFFERS:
        return []
    shape = step_of(actions[0]).shape
    axes: list[int] = []
    for axis in memory.order:
        if not all(_is_independent(action, axis, actions[0]) for action in actions):
            continue
        rest = [length for other, length in enumerate(shape) if other not in (*axes, axis)]
        if math.prod(rest) * itemsize < _MIN_SLICE_BYTES:
            break
        if shape[axis] > 0 and abs(memory.strides[Y][axis]) >= _MIN_STRIDE_BYTES:
            axes.append(axis)
    return axes


def _is_independent(action: Action, axis: int, first: Action) -> bool:
    """True if an action can run slice by slice along `axis`, over the same span as `first`."""
    step = step_of(action)
    if isinstance(action, Transposed) and action.assigns:
        return False
    written = step.target if isinstance(action, Step) else action.read.buffer
    return (
        axis not in (step.axis, step.border and step.border.axis)
        and written.box[axis] is not None
        and all(r.source_axis(axis) == axis and axis not in dict(r.tracks) for r in step.reads)
        and step.box[axis] == step_of(first).box[axis]
    )


def first_slice(action: Action, axes: Sequence[int]) -> Action:
    step = step_of(action)
    for axis in axes:
        step = step.within(axis, (step.box[axis][0], step.box[axis][0] + 1))
    return step if isinstance(action, Step) else replace(action, step=step)

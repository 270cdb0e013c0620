"""A segment's cycle as an array of indices, for tracers that cannot branch on a size.

Slices need to know how a border compares with its axis: whether it wraps once, or five times.
Indices that are computed in the program do not, so an exported model follows any size. The
transposes gather too. A scatter sums in no fixed order, and older ONNX operator sets drop all but
one of the cells that go to the same place.

An input that the mode refuses gets an index past the end, so that the program fails on it.
"""

from anypad._spec.modes.base import period_of
from anypad._steps.kinds import Segment
from anypad._symbolic import maximum, minimum
from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Span


def is_needed(kit: Toolkit, segment: Segment) -> bool:
    """True if a segment must be gathered, because a tracer cannot branch on its sizes."""
    lengths = [number for run in segment.cycle for number in (run.source, run.length)]
    return not kit.can_branch(*segment.span, *lengths, *(segment.limit or ()))


def follow(kit: Toolkit, data: Array, axis: int, segment: Segment, held: Span | None) -> Array:
    """The cells of a segment, from an array that holds the span `held`."""
    assert held is not None
    xp, cycle, (start, stop) = kit.xp, segment.cycle, segment.span
    phase = _remainder(kit, kit.arange(0, stop - start) + (start - segment.anchor), segment)
    source, offset = cycle[0].source + cycle[0].step * phase, cycle[0].length
    for run in cycle[1:]:
        source = xp.where(phase >= offset, run.source + run.step * (phase - offset), source)
        offset = offset + run.length
    # Only spare cells can fall outside, beside a width of 0 on an axis too short for the mode.
    indices, length = source - held[0], held[1] - held[0]
    indices = xp.where((indices >= 0) & (indices < length), indices, xp.zeros_like(indices))
    return kit.take(data, axis, _checked(kit, indices, segment, length))


def unfollow(
    kit: Toolkit, gradient: Array, axis: int, segment: Segment, held: Span | None
) -> list[Array]:
    """The transpose of `follow`, as addends that each cover `held`."""
    assert held is not None
    (start, stop), period = segment.span, maximum(period_of(segment.cycle), 1)
    count = stop - start
    # Sum the cells that lie a period apart. Both lengths get two spare cells, since a tracer would
    # specialise on a length that may be 0 or 1.
    firsts, repeats = minimum(count, period) + 2, count // period + 2
    cells = kit.arange(0, repeats)[:, None] * period + kit.arange(0, firsts)
    cells = kit.xp.reshape(cells, (repeats * firsts,))
    found = _take_or_zero(kit, gradient, axis, cells, cells < count, segment)
    sums = kit.sum(kit.xp.reshape(found, resized(found.shape, axis, repeats, firsts)), axis)
    sums = kit.xp.reshape(sums, resized(found.shape, axis, firsts))

    positions = kit.arange(0, held[1] - held[0]) + held[0]
    addends, offset = [], segment.anchor - start
    for run in segment.cycle:
        along = (positions - run.source) * (run.step or 1)
        first = _remainder(kit, along + offset, segment)
        is_read = (along >= 0) & (along < run.length) & (first < count)
        addends.append(_take_or_zero(kit, sums, axis, first, is_read))
        offset = offset + run.length
    return addends


def spread_over(kit: Toolkit, cell: Array, axis: int, span: Span, size: int) -> Array:
    """An addend that covers the whole axis: `cell` within the span, and zero elsewhere."""
    positions = kit.laid_along(kit.arange(0, size), axis)
    is_inside = (positions >= span[0]) & (positions < span[1])
    return kit.xp.where(is_inside, cell, kit.xp.zeros_like(cell))


def _remainder(kit: Toolkit, numbers: Array, segment: Segment) -> Array:
    period = maximum(period_of(segment.cycle), 1)
    return numbers % (kit.xp.zeros_like(numbers) + period)  # ONNX export wants an array here.


def _take_or_zero(
    kit: Toolkit,
    array: Array,
    axis: int,
    indices: Array,
    is_wanted: Array,
    segment: Segment | None = None,
) -> Array:
    indices = kit.xp.where(is_wanted, indices, kit.xp.zeros_like(indices))
    if segment is not None:
        indices = _checked(kit, indices, segment, array.shape[axis])
    found = kit.take(array, axis, indices)
    return kit.xp.where(kit.laid_along(is_wanted, axis), found, kit.xp.zeros_like(found))


def _checked(kit: Toolkit, indices: Array, segment: Segment, length: int) -> Array:
    """Adds a run-time check to indices: if the mode refuses the sizes, they go out of range."""
    if segment.limit is None:
        return indices
    (slack, width), zeros = segment.limit, kit.xp.zeros_like(indices)
    return kit.xp.where((zeros + slack < 0) & (zeros + width > 0), zeros + length, indices)

"""A border's cycle as an array of indices, for tracers that cannot branch on a size.

Slices need to know how a border compares with its axis: whether it wraps once, or five times.
Indices that are computed in the program do not, so an exported model follows any size. The
transposes gather too. A scatter sums in no fixed order, and older ONNX operator sets drop all but
one of the cells that go to the same place.

An input that the mode refuses gets an index past the end, so that the program fails on it.
"""

from anypad._modes.base import Cycle
from anypad._plan import Axis, Border
from anypad._symbolic import maximum, minimum
from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Pair


def lay(kit: Toolkit, data: Array, border: Border, cycle: Cycle) -> Array:
    """The cells of the whole border, which repeat the cycle."""
    xp, (start, stop) = kit.xp, border.extent
    cells = kit.arange(start, stop)
    phase = _remainder(kit, cells if border.is_after else border.width - 1 - cells, _period(cycle))
    depth, offset = cycle[0].source + cycle[0].step * phase, cycle[0].length
    for run in cycle[1:]:
        depth = xp.where(phase >= offset, run.source + run.step * (phase - offset), depth)
        offset = offset + run.length
    # Only spare cells can fall outside, beside a width of 0 on an axis too short for the mode.
    depth = xp.where((depth >= 0) & (depth < border.size), depth, xp.zeros_like(depth))
    positions = border.size - 1 - depth if border.is_after else depth
    return kit.take(data, border.axis, _checked(kit, positions, border, border.size))


def unlay(kit: Toolkit, gradient: Array, border: Border, cycle: Cycle) -> list[Array]:
    """The transpose of `lay`, as addends that each cover the whole axis."""
    axis, (start, stop), period = border.axis, border.extent, _period(cycle)
    count = stop - start
    # Sum the cells of each phase. Both lengths have two to spare, to keep them clear of 0 and 1.
    phases, repeats = minimum(count, period) + 2, count // period + 2
    outward = kit.arange(0, repeats)[:, None] * period + kit.arange(0, phases)
    outward = kit.xp.reshape(outward, (repeats * phases,))
    cells = outward if border.is_after else count - 1 - outward
    found = _take_or_zero(kit, gradient, axis, cells, outward < count, border)
    sums = kit.sum(kit.xp.reshape(found, resized(found.shape, axis, repeats, phases)), axis)
    sums = kit.xp.reshape(sums, resized(found.shape, axis, phases))

    positions = kit.arange(0, border.size)
    depth = border.size - 1 - positions if border.is_after else positions
    addends, offset = [], 0
    for run in cycle:
        along = (depth - run.source) * (run.step or 1)
        is_read = (along >= 0) & (along < run.length) & (along + offset < count)
        addends.append(_take_or_zero(kit, sums, axis, along + offset, is_read))
        offset = offset + run.length
    return addends


def spread_over(kit: Toolkit, cell: Array, border: Border, span: Pair) -> Array:
    """An addend that covers the whole axis: `cell` within the span, and zero elsewhere."""
    positions = kit.laid_along(kit.arange(0, border.size), border.axis)
    is_inside = (positions >= span[0]) & (positions < span[1])
    return kit.xp.where(is_inside, cell, kit.xp.zeros_like(cell))


def turn(kit: Toolkit, rows: Array, longitudes: Axis) -> Array:
    """Rows half a turn round. An odd number of longitudes fails."""
    size, before, length = longitudes.size, longitudes.before, longitudes.padded_size
    columns = _remainder(kit, kit.arange(0, length) + (size // 2 - before), size) + before
    return kit.take(rows, longitudes.number, columns + size % 2 * length)


def _remainder(kit: Toolkit, numbers: Array, size: int) -> Array:
    return numbers % (kit.xp.zeros_like(numbers) + size)  # ONNX export wants an array as divisor.


def _period(cycle: Cycle) -> int:
    return maximum(sum(run.length for run in cycle), 1)  # type: ignore[no-any-return]


def _take_or_zero(
    kit: Toolkit,
    array: Array,
    axis: int,
    indices: Array,
    is_wanted: Array,
    border: Border | None = None,
) -> Array:
    indices = kit.xp.where(is_wanted, indices, kit.xp.zeros_like(indices))
    if border is not None:
        indices = _checked(kit, indices, border, array.shape[axis])
    found = kit.take(array, axis, indices)
    return kit.xp.where(kit.laid_along(is_wanted, axis), found, kit.xp.zeros_like(found))


def _checked(kit: Toolkit, indices: Array, border: Border, length: int) -> Array:
    """Indices into `length` cells, moved past them if the border does not fit its axis."""
    mode, zeros = border.mode, kit.xp.zeros_like(indices)
    widest = mode.widest_border(border.size)
    if widest is None and mode.shortest_axis < 2:
        return indices
    slack = border.size - mode.shortest_axis if widest is None else widest - border.width
    is_refused = (zeros + slack < 0) & (zeros + border.width > 0)
    return kit.xp.where(is_refused, zeros + length, indices)

"""The cells of one border, and their transpose, in array-API operations.

Both work on any stretch [start, stop) of the border, so that a wide one can be made in pieces.
A border that a tracer cannot branch on is made whole, by `indexed`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from anypad._engines import indexed
from anypad._modes.base import Map, Reduction, Run, Term
from anypad._modes.pole import Pole
from anypad._plan import Axis, Border, Plan, cut, longitude_of
from anypad._symbolic import maximum
from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Pair

Reader: TypeAlias = Callable[[int, Any], Array]  # Data cells [start, stop) of the border's axis.


def reader(kit: Toolkit, array: Array, axis: int) -> Reader:
    def read(start: int, stop: Any) -> Array:  # Dynamo 2.8 cannot evaluate `int | None`.
        return array if stop is None else kit.part_or_whole(array, axis, start, stop)

    return read


def is_indexed(kit: Toolkit, border: Border) -> bool:
    return not kit.can_branch(border.size, border.width)


def distances(kit: Toolkit, border: Border, start: int, stop: int) -> Array:
    """The `k` of each cell: how far it is from the edge."""
    if border.is_after:
        return kit.count(border.axis, start + 1, stop + 1)
    return border.width - kit.count(border.axis, start, stop)


def terms_of(kit: Toolkit, border: Border, start: int, stop: int) -> tuple[tuple[Term, ...], Array]:
    """The terms of a map's cells, and the `k` that their weights are for."""
    mode = border.mode
    assert isinstance(mode, Map)
    k = None if mode.takes == "anything" else distances(kit, border, start, stop)
    return mode.terms(border.size, None if is_indexed(kit, border) else border.width, k), k


def sources(kit: Toolkit, border: Border, start: int, stop: int) -> list[Pair]:
    """The ranges of data cells that some cells of the border depend on."""
    if isinstance(border.mode, Reduction):
        return [border.nearest(border.mode.depth(border.size))]
    if not isinstance(border.mode, Map):
        return []
    terms, _ = terms_of(kit, border, start, stop)
    return [run.span() for term in terms for run in border.runs(term.cycle, start, stop)]


def cells(kit: Toolkit, read: Reader, border: Border, fill: Any, start: int, stop: int) -> Array:
    """Border cells, as an array that broadcasts to them. A pole's are not turned yet."""
    mode = border.mode
    if isinstance(mode, Reduction):
        summary = mode.summarise(kit, read(*border.nearest(mode.depth(border.size))), border.axis)
        return extend(kit, summary, border, fill, start, stop)
    if not isinstance(mode, Map):
        return kit.as_array(fill)

    terms, k = terms_of(kit, border, start, stop)
    total = None
    for cycle, weight in terms:
        if is_indexed(kit, border):
            copied = indexed.lay(kit, read(0, None), border, cycle)
        else:
            copied = _lay(kit, read, border.axis, border.runs(cycle, start, stop), stop - start)
        if weight is None:
            return copied
        product = _times(kit, weight, copied)
        total = product if total is None else total + product
    share = mode.share(k, border.outward)
    if share is not None:
        total = total + _times(kit, share, kit.as_array(fill))
    return total


def extend(kit: Toolkit, summary: Array, border: Border, fill: Any, start: int, stop: int) -> Array:
    """A reduction's cells, from its summary."""
    assert isinstance(border.mode, Reduction)
    if border.mode.is_flat:
        return summary
    k = distances(kit, border, start, stop)
    fill = None if fill is None else kit.as_array(fill)
    return border.mode.extend(kit, summary, _divisor(border), k, fill)


def _divisor(border: Border) -> int:
    """The width. Where it is 0, spare cells are still made, and their gradient must be finite."""
    return maximum(border.width, 1) if border.spare else border.width


def turned_runs(first: int, size: int, lead: int, count: int) -> list[Run]:
    """Half a turn of the longitudes stored from `first`, starting `lead` columns ahead of them."""
    return cut((Run(first, 1, size),), size // 2 - lead, count)


def turn(kit: Toolkit, rows: Array, longitudes: Axis) -> Array:
    """Rows seen from across the pole. `longitudes` says how far they are padded already."""
    axis, size, before = longitudes.number, longitudes.size, longitudes.before
    if not kit.can_branch(size, before, longitudes.after):
        return indexed.turn(kit, rows, longitudes)
    if size == 0:
        return rows
    runs = turned_runs(before, size, before, longitudes.padded_size)
    return _lay(kit, reader(kit, rows, axis), axis, runs, longitudes.padded_size)


def longitudes_for(border: Border, plan: Plan) -> Axis:
    """The longitude axis as it is when a pole's turn comes: only earlier axes are padded."""
    axis = plan.axes[longitude_of(border)]
    return axis.uncropped() if axis.number < border.axis else Axis(axis.number, axis.size, 0, 0, ())


def finished_cells(
    kit: Toolkit, data: Array, plan: Plan, border: Border, fill: Any, start: int, stop: int
) -> Array:
    """Border cells for `data`, which is padded along the earlier axes and no others."""
    found = cells(kit, reader(kit, data, border.axis), border, fill, start, stop)
    if isinstance(border.mode, Pole):
        found = turn(kit, found, longitudes_for(border, plan))
    return kit.cast(found, data.dtype)


def spread(
    kit: Toolkit, gradient: Array, border: Border, start: int, stop: int
) -> list[tuple[int, Array]]:
    """The transpose of `cells`, as addends, each with the position of its first cell."""
    mode, axis = border.mode, border.axis
    if isinstance(mode, Reduction):
        return [share_out(kit, gather(kit, gradient, border, start, stop), border)]
    if not isinstance(mode, Map):
        return []
    addends = []
    for cycle, weight in terms_of(kit, border, start, stop)[0]:
        weighted = gradient if weight is None else _times(kit, weight, gradient)
        if is_indexed(kit, border):
            addends += [(0, addend) for addend in indexed.unlay(kit, weighted, border, cycle)]
        else:
            addends += _unlay(kit, weighted, axis, border.runs(cycle, start, stop))
    return addends


def gather(kit: Toolkit, gradient: Array, border: Border, start: int, stop: int) -> Array:
    """What each summarised cell is owed by some cells of a reduction's border."""
    assert isinstance(border.mode, Reduction)
    weight = border.mode.weight(border.size, _divisor(border), distances(kit, border, start, stop))
    return kit.sum(_times(kit, weight, gradient), border.axis)


def share_out(kit: Toolkit, total: Array, border: Border) -> tuple[int, Array]:
    assert isinstance(border.mode, Reduction)
    depth = border.mode.depth(border.size)
    if is_indexed(kit, border):
        return 0, indexed.spread_over(kit, total, border, border.nearest(depth))
    return border.nearest(depth)[0], kit.stretch(total, border.axis, depth)


def _times(kit: Toolkit, weight: Any, array: Array) -> Array:
    array = kit.for_sums(array)
    if not hasattr(weight, "shape"):
        return array * weight
    weight = kit.cast(weight, array.dtype)
    # A weight of zero must not turn an infinite cell into NaN.
    return kit.xp.where(weight == 0, weight, array) * weight


def _lay(kit: Toolkit, read: Reader, axis: int, runs: list[Run], count: int) -> Array:
    """`count` cells that repeat the runs, in a number of operations that ignores `count`.

    It takes slices, never indices: their gradient would be a scatter, which is slow, sums in no
    fixed order, and is compiled wrongly by PyTorch 2.13 for channels-last tensors.
    """
    xp, parts = kit.xp, []
    for run in runs:
        part = read(*run.span())
        if run.step == 0:
            part = kit.stretch(part, axis, run.length)
        parts.append(xp.flip(part, axis=axis) if run.step < 0 and run.length > 1 else part)
    laid = kit.join(parts, axis)
    period = laid.shape[axis]
    if period == count:
        return laid
    repeats = -(-count // period)
    tiled = kit.stretch(xp.expand_dims(laid, axis=axis), axis, repeats)
    return kit.part(xp.reshape(tiled, resized(laid.shape, axis, repeats * period)), axis, 0, count)


def _unlay(kit: Toolkit, gradient: Array, axis: int, runs: list[Run]) -> list[tuple[int, Array]]:
    """The transpose of `_lay`."""
    xp, count = kit.xp, gradient.shape[axis]
    period = sum(run.length for run in runs)
    if period < count:
        repeats = -(-count // period)
        whole = kit.join([gradient, kit.zeros(gradient, axis, repeats * period - count)], axis)
        stacked = xp.reshape(whole, resized(gradient.shape, axis, repeats, period))
        gradient = xp.reshape(kit.sum(stacked, axis), resized(gradient.shape, axis, period))
    addends, position = [], 0
    for run in runs:
        part = kit.part(gradient, axis, position, position + run.length)
        if run.length > 1 and run.step != 1:
            part = kit.sum(part, axis) if run.step == 0 else xp.flip(part, axis=axis)
        addends.append((run.span()[0], part))
        position += run.length
    return addends

"""What each kind of step means, and its transpose, in array-API operations.

Tracks are followed with slices, never with indices: their gradient would be a scatter, which is
slow, sums in no fixed order, and is compiled wrongly by PyTorch 2.13 for channels-last tensors.
Only a track that a tracer cannot branch on goes to `indexed`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from anypad._engines.portable import indexed, masked
from anypad._engines.portable.held import Held, Spans, static_spans
from anypad._spec.modes.base import Interpolation, Reduction, Run, period_of
from anypad._steps.kinds import (
    Affine,
    Buffer,
    Copy,
    Ramp,
    Read,
    Step,
    Summary,
    TermScaling,
    Track,
    Transposed,
)
from anypad._toolkit import Toolkit, is_number, resized
from anypad._types import Array, Span

Find: TypeAlias = Callable[[Buffer], Held]
Addend: TypeAlias = tuple[Spans, Array]  # A box of the buffer that was read, and what to add there.

_SYMBOLIC_BITS = 31  # The bits allowed for a count of crossings when the width is symbolic.


def cells(kit: Toolkit, step: Step, find: Find) -> Array:
    """What a step writes, as an array that broadcasts to its box."""
    found = read_by(kit, step, find)
    if isinstance(step, Copy):
        return found[0]
    if isinstance(kit, masked.MaskedToolkit):
        return masked.computed(computed, kit, step, found)
    return computed(kit, step, found)


def read_by(kit: Toolkit, step: Step, find: Find) -> list[Array]:
    """The cells of each of a step's reads."""
    box = _wanted(kit, step)
    return [
        find(read.buffer).array
        if read.buffer.is_number
        else _follow(kit, find, read, box, read.tracks)
        for read in step.reads
    ]


def computed(kit: Toolkit, step: Step, found: Sequence[Array]) -> Array:
    """What a step that is no copy makes of the cells of its reads."""
    border = step.border
    assert border is not None
    mode, axis = border.mode, border.axis
    if isinstance(step, Summary):
        assert isinstance(mode, Reduction)
        return kit.cast(mode.summarise(kit, found[0], axis), kit.dtype)
    if isinstance(step, Affine):
        scaled = _affine(kit, step, *[kit.for_sums(array) for array in found])
        return scaled if step.conjugates else kit.cast(scaled, kit.dtype)  # A gradient stays wide.
    if isinstance(step, Ramp):
        assert isinstance(mode, Interpolation)
        k = step.distances(border, kit.count)
        return kit.cast(mode.interpolate(kit, found[0], border.divisor, k, found[1]), kit.dtype)
    coefficients = [c if is_number(c) else kit.for_sums(c) for c in found[step.addends :]]
    weights, total = step.weights(kit.count, *coefficients), None
    if isinstance(step, TermScaling):
        weights = [kit.conj(weights[0])]
    for weight, array in zip(weights, found[: step.addends], strict=True):
        product = _times(kit, weight, array, may_be_tracked=bool(coefficients))
        total = product if total is None else total + product
    return total if isinstance(step, TermScaling) else kit.cast(total, kit.dtype)


def spread(kit: Toolkit, action: Transposed, gradient: Array, held: Spans) -> list[Addend]:
    """The transpose of one read, as addends to the buffer that it read.

    `gradient` covers the step's box, and `held` is the box that the buffer holds.
    """
    step, read, border = action.step, action.read, action.step.border
    box, held = _wanted(kit, step), _by_step_axis(read, held)
    if isinstance(step, Summary):
        assert border is not None and isinstance(border.mode, Reduction)
        axis, share = border.axis, border.mode.share_of(gradient, border.size)
        start, stop = step.read_box[axis]
        if border.can_branch:
            gradient = kit.stretch(share, axis, stop - start)
        else:
            gradient = indexed.spread_over(kit, share, axis, (start, stop), border.size)
            box = resized(box, axis, None)
    elif not isinstance(step, Copy):
        assert border is not None and not isinstance(step, Affine)
        weight = step.weights(kit.count)[action.term]
        if border.mode.has_complex_weights:
            weight = kit.conj(weight)
        gradient = _times(kit, weight, gradient)
    for axis, span in enumerate(held):
        if span is None:
            gradient = kit.sum(gradient, axis)
    addends = [(box, gradient)]
    for track in read.tracks[::-1]:
        addends = [each for addend in addends for each in _unfollow(kit, addend, track, held)]
    if read.order is None:
        return addends
    back = tuple(read.order.index(axis) for axis in range(kit.rank))
    return [(read.by_buffer_axis(box), kit.xp.permute_dims(a, back)) for box, a in addends]


def _by_step_axis(read: Read, box: Spans) -> Spans:
    return tuple(box[read.source_axis(axis)] for axis in range(len(box)))


def _wanted(kit: Toolkit, step: Step) -> Spans:
    """The box over which a step reads, with None for each symbolic span."""
    box = static_spans(kit, step.box)
    if not isinstance(step, Summary):
        return box
    assert step.border is not None
    return resized(box, step.border.axis, step.read_box[step.border.axis])


def _times(kit: Toolkit, weight: Array, array: Array, *, may_be_tracked: bool = False) -> Array:
    """Multiplies by a weight. A zero weight gives zero, not NaN, even for an infinite cell."""
    array = kit.for_sums(array)
    if is_number(weight):
        return kit.xp.zeros_like(array) if weight == 0 else array * weight
    weight = kit.cast(weight, array.dtype)
    is_dropped = weight == 0
    if may_be_tracked:  # The gradient of a weight is its cell, even where the weight is zero.
        is_dropped = is_dropped & kit.xp.logical_not(kit.xp.isfinite(array))
    return kit.xp.where(is_dropped, weight, array) * weight


def _follow(kit: Toolkit, find: Find, read: Read, box: Spans, tracks: Sequence[Track]) -> Array:
    """The cells of a read, found by following one track at each level of recursion.

    On the axes whose tracks have been followed already, `box` holds source positions.
    """
    if not tracks:
        array = find(read.buffer).part(kit, read.by_buffer_axis(box))
        return array if read.order is None else kit.xp.permute_dims(array, read.order)
    axis, segments = tracks[-1]
    inner, parts = tracks[:-1], []
    for segment in segments:
        count = segment.span[1] - segment.span[0]
        if segment.fill is not None:
            shape = tuple(stop - start for start, stop in resized(box, axis, segment.span))
            parts.append(kit.broadcast(find(segment.fill).array, shape))
        elif indexed.is_needed(kit, segment):
            whole = _follow(kit, find, read, resized(box, axis, None), inner)
            held = find(read.buffer).box[read.source_axis(axis)]
            parts.append(indexed.follow(kit, whole, axis, segment, held))
        elif not kit.is_static(count) or count > 0:
            runs = segment.runs()
            found = [_follow(kit, find, read, resized(box, axis, r.span()), inner) for r in runs]
            if len(read.tracks) == len(segments) == len(runs) == 1 and runs[0].step == 0:
                return found[0]  # It broadcasts.
            parts.append(_repeat(kit, found, axis, runs, count))
    return kit.join(parts, axis)


def _repeat(kit: Toolkit, found: list[Array], axis: int, runs: list[Run], count: int) -> Array:
    """Lays the runs end to end and tiles them to `count` cells.

    The number of operations does not grow with `count`.
    """
    xp, parts = kit.xp, []
    for part, run in zip(found, runs, strict=True):
        if run.step == 0:
            part = kit.stretch(part, axis, run.length)
        parts.append(xp.flip(part, axis=axis) if run.step < 0 and run.length > 1 else part)
    laid = kit.join(parts, axis)
    period = period_of(tuple(runs))
    if period == count:
        return laid
    repeats = -(-count // period)
    tiled = kit.stretch(xp.expand_dims(laid, axis=axis), axis, repeats)
    return kit.part(xp.reshape(tiled, resized(laid.shape, axis, repeats * period)), axis, 0, count)


def _unfollow(kit: Toolkit, addend: Addend, track: Track, held: Spans) -> list[Addend]:
    """The transpose of one track."""
    box, gradient = addend
    axis, segments = track
    addends: list[Addend] = []
    for segment in segments:
        start, stop = [position - segments[0].span[0] for position in segment.span]
        if segment.fill is not None or (kit.is_static(stop - start) and start == stop):
            continue
        part = gradient if len(segments) == 1 else kit.part(gradient, axis, start, stop)
        if indexed.is_needed(kit, segment):
            found = indexed.unfollow(kit, part, axis, segment, held[axis])
            addends += [(resized(box, axis, None), each) for each in found]
        else:
            pairs = _unrepeat(kit, part, axis, segment.runs(), stop - start)
            addends += [(resized(box, axis, span), each) for span, each in pairs]
    return addends


def _unrepeat(
    kit: Toolkit, gradient: Array, axis: int, runs: list[Run], count: int
) -> list[tuple[Span, Array]]:
    """The transpose of `_repeat`."""
    xp, period = kit.xp, period_of(tuple(runs))
    if period < count:
        repeats = -(-count // period)
        rest = kit.zeros(gradient, resized(gradient.shape, axis, repeats * period - count))
        whole = kit.join([gradient, rest], axis)
        stacked = xp.reshape(whole, resized(gradient.shape, axis, repeats, period))
        gradient = xp.reshape(kit.sum(stacked, axis), resized(gradient.shape, axis, period))
    addends, position = [], 0
    for run in runs:
        part = kit.part(gradient, axis, position, position + run.length)
        if run.length > 1 and run.step != 1:
            part = kit.sum(part, axis) if run.step == 0 else xp.flip(part, axis=axis)
        addends.append((run.span(), part))
        position += run.length
    return addends


def _affine(kit: Toolkit, step: Affine, cells: Array, factor: Array, fill: Array = None) -> Array:
    """The cells of an affine step: the map, applied once for each crossing of an edge."""
    border = step.border
    assert border is not None
    factor = kit.conj(factor) if step.conjugates else factor
    times = border.crossings(step.distances(border, kit.count))
    # Widen the factor, since each power would compound its rounding error.
    if not isinstance(times, int):
        factor = kit.cast(factor, kit.widest())
    share = kit.xp.ones_like(factor)
    if border.mode.is_periodic and not border.is_after:
        factor, share = share / factor, -share / factor
    if not isinstance(times, int):
        bits = border.width.bit_length() if kit.is_static(border.width) else _SYMBOLIC_BITS
        factor, share = _applied_repeatedly(kit, factor, share, kit.xp.abs(times), bits)
    scaled = cells * kit.cast(factor, cells.dtype)
    return scaled if fill is None else scaled + fill * kit.cast(share, cells.dtype)


def _applied_repeatedly(
    kit: Toolkit, factor: Array, share: Array, times: Array, bits: int
) -> tuple[Array, Array]:
    """The factor and the fill's weight after `times` applications, by repeated squaring.

    The fill's weight is a geometric series. Its closed form loses precision near a factor of 1.
    """
    xp = kit.xp
    one, zero = xp.ones_like(factor), xp.zeros_like(factor)
    power, total = one, zero
    for _ in range(bits):
        is_odd, times = times % 2 == 1, times // 2
        applied = xp.where(is_odd, factor, one)
        power, total = power * applied, total * applied + xp.where(is_odd, share, zero)
        factor = xp.where(times > 0, factor, one)  # An unused square might overflow.
        factor, share = factor * factor, share * factor + share
    return power, total

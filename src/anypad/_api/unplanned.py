"""NumPy arrays in NumPy's own modes, padded one axis after another, with no plan.

Planning takes as long as `numpy.pad` does on megabytes. So a call is planned only once it has come
often enough, or moved enough, to repay that. The borders have the bits that the engines give them,
but for a mean, which the native engine adds in another order. So its size alone decides.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from anypad import _native
from anypad._api.direct import FORMS, Form
from anypad._api.requests import Arguments, Reader
from anypad._backends.numpy.backend import NUMPY, numpy_toolkit
from anypad._spec.fills import read_number
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import resolve
from anypad._spec.modes.reductions import LinearRamp, Statistic
from anypad._spec.modes.weighted import Antireflect
from anypad._toolkit import Toolkit, is_number, resized

BYTES_BEFORE_PLAN = 1 << 24
TIMES_BEFORE_PLAN = 16
_MAX_MEAN_BYTES = 1 << 22
_MODES = Constant, LinearRamp, Statistic, Antireflect
_PIECE_CELLS = 8192


class _UnplannedSide(NamedTuple):
    width: int
    mode: Mode
    fill: complex | None


def run(
    entry: _native.Direct | None, read: Reader, x: object, arguments: Arguments, times: int
) -> object:
    """The result of a call that has been made `times` before, or None if it is to be planned."""
    form = FORMS.get(read)
    if entry is None or type(x) is not np.ndarray or form not in (Form.PAD, Form.PAD_TO):
        return None
    _, _, value, _ = arguments
    box = entry.sides(form, x.shape, arguments) if value is None else None
    kit = numpy_toolkit(x.dtype, x.ndim)
    if box is None or kit.info.kind not in ("float", "integer"):
        return None
    sides, widths = box
    try:
        axes = [
            (_side(kit, size, before, first), _side(kit, size, after, last))
            for size, (before, after, first, last) in zip(x.shape, sides, strict=True)
        ]
    except (TypeError, ValueError):
        return None
    shape = [
        first.width + size + last.width for size, (first, last) in zip(x.shape, axes, strict=True)
    ]
    size = math.prod(shape) * x.itemsize
    if any(width and mode.name == "mean" for pair in axes for width, mode, _ in pair):
        repays_plan = size > _MAX_MEAN_BYTES
    else:
        repays_plan = times >= TIMES_BEFORE_PLAN or (times + 1) * size > BYTES_BEFORE_PLAN
    if repays_plan:
        return None
    y = _padded(kit, x, axes, shape)
    return (y, widths) if form == Form.PAD_TO else y


def _side(kit: Toolkit, size: int, width: int, given: str | Mode) -> _UnplannedSide:
    """Raises for a side that needs the planner."""
    mode = resolve(given)
    fill = mode.fill
    is_known = type(mode) in _MODES and (mode.fill_field is None or is_number(fill))
    if type(mode) is Antireflect:
        is_known = width < size and kit.info.is_inexact
    if width < 0 or not is_known:
        raise ValueError
    return _UnplannedSide(width, mode, None if fill is None else read_number(fill, kit.info))


def _padded(
    kit: Toolkit, x: np.ndarray, axes: list[tuple[_UnplannedSide, _UnplannedSide]], shape: list[int]
) -> np.ndarray:
    if x.flags.c_contiguous and (x.ndim < 4 or x.shape[1] > 1):
        y = np.empty(shape, x.dtype)
    else:
        y = NUMPY.layout_allocator(NUMPY.layout(x).like(tuple(shape)))(x)
    inner = [
        slice(first.width, first.width + n) for n, (first, _) in zip(x.shape, axes, strict=True)
    ]
    y[tuple(inner)] = x
    for axis, (first, last) in enumerate(axes):
        if first.width or last.width:
            lines = y[(*[slice(None)] * (axis + 1), *inner[axis + 1 :])]
            # Warn of an overflow only where a planned call would: the native engine never does.
            is_native = kit.info.name in ("float32", "float64") and (
                first.mode.is_linear and last.mode.is_linear
            )
            with np.errstate(all="ignore") if is_native else contextlib.nullcontext():
                _write_borders(kit, lines, axis, first, last)
    return y


def _write_borders(
    kit: Toolkit, lines: np.ndarray, axis: int, first: _UnplannedSide, last: _UnplannedSide
) -> None:
    lead, size, summary = (slice(None),) * axis, lines.shape[axis] - first.width - last.width, None
    mirrored = lines[(*lead, slice(None, None, -1))]  # Its first side is the last of `lines`.
    for side, view in [(first, lines), (last, mirrored)]:
        width, mode, fill = side
        if width == 0:
            continue
        if isinstance(mode, Statistic):
            depth = mode.depth(size)
            if summary is None or depth < size or mode != first.mode:  # Else both sides share it.
                start = first.width if view is lines else first.width + size - depth
                summary = mode.summarise(kit, lines[(*lead, slice(start, start + depth))], axis)
            view[(*lead, slice(width))] = summary
        elif isinstance(mode, Constant):
            view[(*lead, slice(width))] = fill
        else:
            _write_computed(kit, view, axis, side)


def _write_computed(kit: Toolkit, lines: np.ndarray, axis: int, side: _UnplannedSide) -> None:
    """Writes the first border in pieces, so that temporaries stay small beside the result."""
    (width, mode, fill), lead = side, (slice(None),) * axis
    edge = lines[(*lead, slice(width, width + 1))]
    length = max(_PIECE_CELLS // edge.size, 1)
    for start in range(0, width, length):
        stop = min(start + length, width)
        if isinstance(mode, LinearRamp):
            k = np.arange(width - start, width - stop, -1.0).reshape(
                resized((1,) * kit.rank, axis, -1)
            )
            cells = mode.interpolate(kit, edge, width, k, np.array(fill, kit.dtype))
        else:
            mirror = lines[(*lead, slice(2 * width - start, 2 * width - stop, -1))]
            cells = 2 * kit.for_sums(edge) - mirror
        lines[(*lead, slice(start, stop))] = cells

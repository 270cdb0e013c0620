"""NumPy arrays in NumPy's own modes, padded one axis after another, with no plan.

Planning takes as long as `numpy.pad` does on megabytes. So a call is planned only once it has come
often enough, or moved enough, to repay that. The borders have the bits that the engines give them,
but for a mean, which the native engine adds in another order. So its size alone decides.
"""

import math
from typing import Any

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
from anypad._types import Array

BYTES_BEFORE_PLAN = 1 << 24
TIMES_BEFORE_PLAN = 16
_MAX_MEAN_BYTES = 1 << 22
_MODES = Constant, LinearRamp, Statistic, Antireflect

Side = tuple[int, Mode, Any]  # A width, a mode and its fill.


def run(
    entry: _native.Direct | None, read: Reader, x: Array, arguments: Arguments, times: int
) -> Any:
    """The result of a call that has been made `times` before, or None if it is to be planned."""
    form = FORMS.get(read)
    if entry is None or type(x) is not np.ndarray or form not in (Form.PAD, Form.PAD_TO):
        return None
    box = entry.sides(form, x.shape, arguments) if arguments[2] is None else None
    kit = numpy_toolkit(x.dtype, x.ndim)
    if box is None or kit.info.kind not in ("float", "integer"):
        return None
    try:
        axes = [
            (_side(kit, size, before, first), _side(kit, size, after, last))
            for size, (before, after, first, last) in zip(x.shape, box[0], strict=True)
        ]
    except (TypeError, ValueError):
        return None
    shape = [first[0] + size + last[0] for size, (first, last) in zip(x.shape, axes, strict=True)]
    size = math.prod(shape) * x.itemsize
    if any(width and mode.name == "mean" for sides in axes for width, mode, _ in sides):
        repays_plan = size > _MAX_MEAN_BYTES
    else:
        repays_plan = times >= TIMES_BEFORE_PLAN or (times + 1) * size > BYTES_BEFORE_PLAN
    if repays_plan:
        return None
    y = _padded(kit, x, axes, shape)
    return (y, box[1]) if form == Form.PAD_TO else y


def _side(kit: Toolkit, size: int, width: int, given: Any) -> Side:
    """Raises for a side that needs the planner."""
    mode = resolve(given)
    fill = mode.fill
    is_known = type(mode) in _MODES and (mode.fill_field is None or is_number(fill))
    if type(mode) is Antireflect:
        is_known = width < size and kit.info.is_inexact
    if width < 0 or not is_known:
        raise ValueError
    return width, mode, None if fill is None else read_number(fill, kit.info)


def _padded(kit: Toolkit, x: Array, axes: list[tuple[Side, Side]], shape: list[int]) -> Array:
    if x.flags.c_contiguous and (x.ndim < 4 or x.shape[1] > 1):
        y = np.empty(shape, x.dtype)
    else:
        y = NUMPY.layout_allocator(NUMPY.layout(x).like(tuple(shape)))(x)
    inner = [slice(first[0], first[0] + n) for n, (first, _) in zip(x.shape, axes, strict=True)]
    y[tuple(inner)] = x
    with np.errstate(all="ignore"):
        for axis, (first, last) in enumerate(axes):
            if first[0] or last[0]:
                lines = y[(*[slice(None)] * (axis + 1), *inner[axis + 1 :])]
                _write_borders(kit, lines, axis, first, last)
    return y


def _write_borders(kit: Toolkit, lines: Array, axis: int, first: Side, last: Side) -> None:
    lead, size, cells = (slice(None),) * axis, lines.shape[axis] - first[0] - last[0], None
    # The second side is the first of the mirrored lines.
    for (width, mode, fill), view in [
        (first, lines),
        (last, lines[(*lead, slice(None, None, -1))]),
    ]:
        if width == 0:
            continue
        if type(mode) is Statistic:
            depth = mode.depth(size)
            if cells is None or depth < size or mode != first[1]:  # Else both sides share it.
                start = first[0] if view is lines else first[0] + size - depth
                cells = mode.summarise(kit, lines[(*lead, slice(start, start + depth))], axis)
        elif type(mode) is Constant:
            cells = fill
        else:
            edge = view[(*lead, slice(width, width + 1))]
            if type(mode) is LinearRamp:
                k = np.arange(width, 0, -1.0).reshape(resized((1,) * kit.rank, axis, width))
                cells = mode.interpolate(kit, edge, width, k, np.array(fill, kit.dtype))
            else:
                cells = 2 * kit.for_sums(edge) - view[(*lead, slice(2 * width, width, -1))]
        view[(*lead, slice(width))] = cells

"""Pads the numbers that a file stores, so that the values which they stand for are padded.

Fills are values, never stored numbers. A mode that copies moves the stored numbers as they are, and
only its fills are packed. Any other mode works on unpacked values.
"""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from anypad._backends.arrays import recognise_array
from anypad._backends.operands import pad_once
from anypad._packing import Packing
from anypad._spec.modes.base import Mode, Reduction
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.named import Padding, used_modes, with_modes
from anypad._types import Array, Pair, Shape

# The padding of each axis, by number. `MISSING` stands for the default fill.
AxisPaddings: TypeAlias = dict[int, Padding]
_SPARE_ROWS = 3  # A mirror reads as deep as its border is wide, and may skip a few rows first.


def with_default(paddings: AxisPaddings, fill: object) -> AxisPaddings:
    return with_modes(paddings, lambda mode: Constant(fill) if is_missing(mode) else mode)


def widths_of(paddings: AxisPaddings, axis: int) -> Pair:
    return paddings[axis].widths if axis in paddings else (0, 0)


def padded_shape(shape: Shape, paddings: AxisPaddings) -> Shape:
    return tuple(size + sum(widths_of(paddings, axis)) for axis, size in enumerate(shape))


def pad_plain(x: Array, paddings: AxisPaddings, out: Array | None = None) -> Array:
    modes = {axis: padding.modes for axis, padding in with_default(paddings, 0).items()}
    return pad_once(
        *recognise_array(x), {axis: p.widths for axis, p in paddings.items()}, modes, out
    )


def pad_packed(stored: Array, packing: Packing, paddings: AxisPaddings) -> tuple[Array, Packing]:
    """Pads stored numbers. The default fill is missing if there is a marker, and else zero.

    Returns the result and its packing. That is plain floats if `packing` cannot hold the border.
    """
    keeps_integers = all(mode.only_copies or mode.takes_integers for mode in used_modes(paddings))
    has_limits = packing.valid_range is not None or packing.default_fill is not None
    # `pad` refuses to compute with plain integers, since they may be labels or counts.
    if packing.is_plain and not (has_limits and (keeps_integers or packing.dtype.kind == "f")):
        return pad_plain(stored, with_default(paddings, np.nan if packing.markers else 0)), packing
    paddings = with_modes(paddings, lambda mode: _as_value(packing, mode))
    used = used_modes(paddings)
    if all(mode.only_copies for mode in used):
        if all(_holds(packing, mode.fill) for mode in used):
            return pad_plain(stored, with_modes(paddings, lambda m: _packed(packing, m))), packing
        return pad_plain(packing.unpack(stored), paddings), Packing(packing.unpacked)

    values, marked = pad_plain(packing.unpack(stored), paddings), packing
    borders = [*_borders(stored, packing, paddings)]
    if keeps_integers and packing.dtype.kind != "f" and not packing.is_scaled:
        borders = [border.round() for border in borders]  # As these modes round any integers.
    if not packing.has_missing and packing.default_fill is not None:
        marked = replace(packing, markers=(packing.default_fill,))
    if not marked.holds(*borders):
        return values, Packing(packing.unpacked)
    if packing.dtype.kind != "f" and len(packing.markers) < 2 and not has_limits:
        return packing.pack(values), packing
    # Unpacking made all kinds of missing value alike, so the interior is copied instead.
    constant = with_modes(paddings, lambda _: Constant(1))
    is_border = pad_plain(np.zeros_like(stored, bool), constant)
    return np.where(is_border, marked.pack(values), pad_plain(stored, constant)), packing


def _borders(stored: Array, packing: Packing, paddings: AxisPaddings) -> Iterator[Array]:
    """The values of each border, with its corners."""
    if not isinstance(stored, np.ndarray):
        # Under new names, since a cluster may fail if it gets a task that it is just forgetting.
        stored = stored.map_blocks(np.asarray, dtype=stored.dtype, name=f"check-{uuid.uuid4()}")
    for axis, padding in paddings.items():
        for span, mode in padding.borders:
            near, own = stored, padding.over(span)
            depth = max(own.widths) + _SPARE_ROWS
            if _reads_near_edge(paddings, axis, mode) and depth < padding.size:  # Unpack only that.
                before, after = own.widths
                if span[0] >= 0:
                    rows, widths = slice(-depth, None), (-depth, after)
                else:
                    rows, widths = slice(depth), (before, -depth)
                near = stored[(slice(None),) * axis + (rows,)]
                own = Padding(depth, widths, own.modes)
            yield pad_plain(packing.unpack(near), paddings | {axis: own})


def _reads_near_edge(paddings: AxisPaddings, axis: int, mode: Mode) -> bool:
    """True if a border is the same without the far cells of its axis."""
    modes = [each for padding in paddings.values() for each in padding.modes]
    is_free = not any(axis in each.other_axes or isinstance(each, FaceGrid) for each in modes)
    are_numbers = all(np.ndim(operand) == 0 for each in modes for operand in each.operands.values())
    return is_free and are_numbers and not (mode.is_periodic or isinstance(mode, Reduction))


def _is_numeric(fill: object) -> bool:
    """If it is not, `pad` says what is wrong with it."""
    return np.asarray(fill).dtype.kind in "biuf"


def _as_value(packing: Packing, mode: Mode) -> Mode:
    """With no scale, a constant that is a marker is meant as one."""
    if is_missing(mode):
        if packing.markers:
            return Constant(np.nan)
        return Constant(0) if packing.is_scaled else mode
    if isinstance(mode, Constant) and _is_numeric(mode.value) and not packing.is_scaled:
        is_marker = np.isin(mode.value, packing.markers)
        return Constant(np.where(is_marker, np.nan, mode.value)) if is_marker.any() else mode
    return mode


def _holds(packing: Packing, fill: object) -> bool:
    """With no scale and no valid range, it is for `pad` to refuse what the dtype cannot hold."""
    is_checked = _is_numeric(fill) and (packing.is_scaled or packing.valid_range is not None)
    return not is_checked or packing.holds(np.asarray(fill, float))


def _packed(packing: Packing, mode: Mode) -> Mode:
    if not _is_numeric(mode.fill):
        return mode
    values = np.asarray(mode.fill, float)
    differs = packing.is_scaled or packing.is_unsigned or np.isnan(values).any()
    return Constant(packing.pack(values).tolist()) if differs and packing.holds(values) else mode

"""What the flags ask of one array, and how to carry it out on the numbers that a file stores.

Flags always give values, never stored numbers. A mode that copies moves the stored numbers as they
are, and only its fills are packed. Any other mode works on unpacked values.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from anypad._api.padding import pad
from anypad._packing import Packing
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.modes.names import Sides
from anypad._spec.named import Padding, used_modes, with_modes
from anypad._types import Array, Pair, Shape

# The padding of each axis. `MISSING` stands for the default fill, which depends on the file.
Job: TypeAlias = dict[int, Padding]


def with_default(job: Job, fill: object) -> Job:
    return with_modes(job, lambda mode: Constant(fill) if is_missing(mode) else mode)


def widths_of(job: Job, axis: int) -> Pair:
    return job[axis].widths if axis in job else (0, 0)


def padded_shape(shape: Shape, job: Job) -> Shape:
    return tuple(size + sum(widths_of(job, axis)) for axis, size in enumerate(shape))


def run(x: Array, job: Job, out: Array | None = None) -> Array:
    modes = {axis: Sides(*padding.modes) for axis, padding in with_default(job, 0).items()}
    return pad(x, {axis: padding.widths for axis, padding in job.items()}, modes, out=out)


def run_packed(stored: Array, packing: Packing, job: Job) -> tuple[Array, Packing]:
    """Pads stored numbers. The default fill is missing if there is a marker, and else zero.

    Returns the result and its packing. That is plain floats if `packing` cannot hold the border.
    """
    used = used_modes(job)
    is_exact = all(mode.only_copies or mode.takes_integers for mode in used)
    if packing.is_plain and packing.dtype.kind != "f" and not is_exact:
        return run(stored, job), packing  # It refuses: such integers may be labels or counts.
    if packing.is_plain and packing.valid_range is None and packing.default_fill is None:
        return run(stored, job), packing
    if packing.markers or packing.is_scaled:
        job = with_default(job, np.nan if packing.markers else 0)
    if all(mode.only_copies for mode in used):
        if all(_holds(packing, fill) for mode in used for fill in mode.fills.values()):
            return run(stored, with_modes(job, lambda mode: _packed(packing, mode))), packing
        return _unpacked(stored, packing, job)

    values, own = run(packing.unpack(stored), job), packing
    if is_exact and packing.dtype.kind != "f" and not packing.is_scaled:
        values = values.round()  # As these modes round any integers.
    if not packing.has_missing and packing.default_fill is not None:
        own = replace(packing, markers=(packing.default_fill,))
    if not all(map(own.holds, _borders(values, job))):
        return _unpacked(stored, packing, job)
    if len(packing.markers) < 2 and packing.valid_range is packing.default_fill is None:
        return own.pack(values), packing
    # Unpacking made all kinds of missing value alike, so the interior is copied instead.
    constant = with_modes(job, lambda _: Constant(1))
    is_border = run(np.zeros_like(stored, bool), constant)
    return np.where(is_border, own.pack(values), run(stored, constant)), packing


def _unpacked(stored: Array, packing: Packing, job: Job) -> tuple[Array, Packing]:
    floats = Packing(packing.unpacked, markers=(np.nan,) * bool(packing.markers))
    return run(packing.unpack(stored), job), floats


def _borders(y: Array, job: Job) -> Iterator[Array]:
    for axis, padding in job.items():
        for span, _ in padding.borders:
            yield y[(*[slice(None)] * axis, slice(*np.add(span, padding.widths[0])))]


def _holds(packing: Packing, fill: object) -> bool:
    values = np.asarray(fill)
    if values.dtype.kind not in "biuf":
        return True  # `pad` says what is wrong with it.
    if packing.is_scaled:
        return packing.holds(values.astype(float))
    # With no scale, a marker that is typed is meant as one, and `pad` checks the dtype's range.
    return packing.valid_range is None or packing.holds(values[~np.isin(values, packing.markers)])


def _packed(packing: Packing, mode: Mode) -> Mode:
    if np.asarray(mode.fill).dtype.kind not in "biuf":
        return mode
    values = np.asarray(mode.fill, float)
    needs_packing = packing.is_scaled or packing.is_unsigned or np.isnan(values).any()
    is_packed = needs_packing and packing.holds(values)
    return Constant(packing.pack(values).tolist()) if is_packed else mode

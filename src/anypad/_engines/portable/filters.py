"""The valid correlation of a padded array, in array-API operations: a sum of shifted views."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from anypad._spec.filters import Filter, Weights
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


def correlate(kit: Toolkit, padded: Array, filter: Filter, weights: Weights) -> Array:
    """Applies one kernel. If that varies by channel, it is an array of the data's library."""
    cells, nonzero, count = weights.cells, weights.nonzero(), math.prod(filter.taps)
    is_constant = isinstance(cells, np.ndarray) and not filter.channels
    numbers = cells.ravel().tolist() if is_constant else []
    is_zero = nonzero is not None and not any(nonzero)
    total = None
    for number, tap in enumerate(taps_of(filter)):
        used = (True,) if nonzero is None else nonzero[number::count]
        if not (any(used) or (is_zero and number == 0)):
            continue
        view = view_of_tap(kit, padded, filter, tap)
        weight: Array = numbers[number] if is_constant else weight_of_tap(kit, cells, filter, tap)
        if not all(used):  # A zero skips its cell, even one that is not finite.
            zero = kit.zeros(view, (1,) * filter.rank)
            is_used = zero != 0 if is_zero else weight != 0  # An array, even if all are False.
            view = kit.xp.where(is_used, view, zero)
        total = view * weight if total is None else total + view * weight
    return total


def weight_gradient(kit: Toolkit, padded: Array, gradient: Array, filter: Filter) -> Array:
    """The gradient of a real kernel, given that of the result."""
    others = tuple(axis for axis in range(filter.rank) if axis not in filter.channels)
    sums = [
        (kit.conj(view_of_tap(kit, padded, filter, tap)) * gradient).sum(others)
        for tap in taps_of(filter)
    ]
    return kit.xp.stack(sums, axis=-1).real.reshape(filter.shapes[0])


def taps_of(filter: Filter) -> Iterator[Shape]:
    return itertools.product(*[range(count) for count in filter.taps])


def view_of_tap(kit: Toolkit, padded: Array, filter: Filter, tap: Shape) -> Array:
    """The cells that one tap reads."""
    for axis, index, dilation in zip(filter.axes, tap, filter.dilations, strict=True):
        if span := filter.spans[axis]:
            start = index * dilation
            padded = kit.part(padded, axis, start, start + padded.shape[axis] - span)
    return padded


def weight_of_tap(kit: Toolkit, cells: Array, filter: Filter, tap: Shape) -> Array:
    channels = filter.channels
    return kit.xp.reshape(
        cells[(..., *tap)], tuple([channels.get(a, 1) for a in range(filter.rank)])
    )

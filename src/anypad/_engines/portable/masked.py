"""Steps on NumPy's masked arrays.

A cell that is computed from a masked one is masked, and a statistic skips masked cells. The sums
are those of plain arrays: `numpy.ma`'s own would also mask each result that is not finite.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from anypad._spec.modes.base import Reduction
from anypad._steps.kinds import Step, Summary, WeightedSum
from anypad._toolkit import HostToolkit, Toolkit, is_number
from anypad._types import Array, Shape


class MaskedToolkit(HostToolkit):
    """Replaces those of NumPy's functions for moving cells that drop a mask."""

    def broadcast(self, array: Array, shape: Shape) -> Array:
        data, mask = np.ma.getdata(array), np.ma.getmaskarray(array)
        return np.ma.MaskedArray(np.broadcast_to(data, shape), np.broadcast_to(mask, shape))

    def join(self, parts: list[Array], axis: int) -> Array:
        return np.ma.concatenate(parts, axis)


def computed(
    compute: Callable[[Toolkit, Step, Sequence[Array]], Array],
    kit: Toolkit,
    step: Step,
    reads: Sequence[Array],
) -> Array:
    """What `compute` makes of a step's reads, with its mask."""
    if isinstance(step, Summary):
        assert step.border is not None and isinstance(step.border.mode, Reduction)
        return summarised(kit, step.border.mode, reads[0], step.border.axis)
    masks = [*map(np.ma.getmaskarray, reads[: step.addends])]
    plain = [read if is_number(read) else np.ma.filled(read, 0) for read in reads]
    if isinstance(step, WeightedSum):
        weights = step.weights(kit.count, *plain[step.addends :])
        masks = [mask & (weight != 0) for mask, weight in zip(masks, weights, strict=True)]
    data = compute(kit, step, plain)
    mask = functools.reduce(np.logical_or, masks)
    shape = np.broadcast_shapes(data.shape, mask.shape)
    return np.ma.MaskedArray(np.broadcast_to(data, shape), np.broadcast_to(mask, shape))


def summarised(kit: Toolkit, mode: Reduction, cells: Array, axis: int) -> Array:
    """A statistic of each line's unmasked cells. It is masked where there are none."""
    lines = np.moveaxis(cells, axis, -1)
    data, is_kept = np.ma.getdata(lines)[None], ~np.ma.getmaskarray(lines)[None]
    counts = is_kept.sum(-1)
    found = np.zeros(counts.shape, cells.dtype)
    for count in np.unique(counts[counts > 0]):  # Lines of one length make a plain array.
        alike = counts == count
        found[alike] = mode.summarise(kit, data[alike][is_kept[alike]].reshape(-1, count), 1)[:, 0]
    return np.moveaxis(np.ma.MaskedArray(found, counts == 0), 0, axis)

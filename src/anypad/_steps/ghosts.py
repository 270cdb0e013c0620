"""A border as a table: each ghost cell as a weighted sum of its own axis's cells and one fill."""

from typing import Any, NamedTuple

import numpy as np

from anypad._spec.modes.base import Interpolation
from anypad._spec.plan import Border
from anypad._steps.kinds import cycles_of, segment_of

_MAX_WEIGHTED_CELLS = 1 << 13  # Each has an entry of its own.


class Ghosts(NamedTuple):
    """Consecutive ghost cells that have the same weights. A table repeats to cover its border."""

    length: int
    share: float  # The weight of the fill.
    terms: list[tuple[int, int, float]]  # The first cell's source, the step to the next, a weight.


def has_table(border: Border) -> bool:
    """True if the border's weights are real and known, and few enough to list."""
    mode = border.mode
    if mode.other_axes or not mode.has_real_weights:
        return False
    is_sum = mode.is_straight if isinstance(mode, Interpolation) else bool(cycles_of(border))
    return mode.only_copies or (is_sum and border.width <= _MAX_WEIGHTED_CELLS)


def table_of(border: Border) -> list[Ghosts]:
    mode, (start, stop) = border.mode, border.span
    reads, count = [segment_of(border, cycle).runs() for cycle in cycles_of(border)], stop - start
    if not mode.reads_data:
        return [Ghosts(count, 1, [])]
    if mode.only_copies:
        return [Ghosts(run.length, 0, [(run.source, run.step, 1)]) for run in reads[0]]

    def listed(weight: Any) -> list[float]:
        return [*map(float, weight)] if np.ndim(weight) else [float(weight)] * count

    positions = np.arange(start, stop, dtype=float)
    weights = border.weights(positions - border.size + 1 if border.is_after else -positions)
    share = 1 - weights[0] if isinstance(mode, Interpolation) else [*weights, 0][len(reads)]
    periods = [
        [run.source + run.step * i for run in runs for i in range(run.length)] for runs in reads
    ]
    terms = [*zip(periods, map(listed, weights), strict=False)]
    return [
        Ghosts(1, own, [(period[i % len(period)], 0, weight[i]) for period, weight in terms])
        for i, own in enumerate(listed(share))
    ]

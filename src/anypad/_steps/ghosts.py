"""A border as a table: each ghost cell as a weighted sum of its own axis's cells and one fill."""

from typing import NamedTuple

import numpy as np

from anypad._spec.modes.base import Interpolation
from anypad._spec.plan import Border
from anypad._steps.kinds import Segment, copied_segment, cycles_of, segment_of
from anypad._types import Array

_MAX_WEIGHTED_CELLS = 1 << 13  # Each has an entry of its own.


class GhostTerm(NamedTuple):
    source: int  # Of the first ghost cell.
    step: int  # To the next one's.
    weight: float


class Ghosts(NamedTuple):
    """Consecutive ghost cells that have the same weights. A table repeats to cover its border."""

    length: int
    share: float  # The weight of the fill.
    terms: list[GhostTerm]


def has_table(border: Border) -> bool:
    """True if the border's weights are real and known, and few enough to list."""
    mode = border.mode
    if mode.other_axes or not mode.has_real_weights:
        return False
    is_sum = mode.is_straight if isinstance(mode, Interpolation) else bool(cycles_of(border))
    return mode.only_copies or (is_sum and border.width <= _MAX_WEIGHTED_CELLS)


def table_of(border: Border) -> list[Ghosts]:
    """The ghost cells of a border that `has_table`, from the lowest position to the highest."""
    mode, (start, stop) = border.mode, border.span
    count = stop - start
    if not mode.reads_data:
        return [Ghosts(count, share=1, terms=[])]
    if mode.only_copies:
        return [
            Ghosts(run.length, share=0, terms=[GhostTerm(run.source, run.step, weight=1)])
            for run in copied_segment(border).runs()
        ]

    def for_each_cell(weight: Array) -> list[float]:
        return [*map(float, weight)] if np.ndim(weight) else [float(weight)] * count

    positions = np.arange(start, stop, dtype=float)
    weights = border.weights(positions - border.size + 1 if border.is_after else -positions)
    periods = [_sources(segment_of(border, cycle)) for cycle in cycles_of(border)]
    if isinstance(mode, Interpolation):
        share = 1 - weights[0]
    else:
        share = weights[-1] if len(weights) > len(periods) else 0
    terms = [*zip(periods, map(for_each_cell, weights), strict=False)]
    return [
        Ghosts(1, own, [GhostTerm(each[i % len(each)], 0, weight[i]) for each, weight in terms])
        for i, own in enumerate(for_each_cell(share))
    ]


def _sources(segment: Segment) -> list[int]:
    """The cell that each position reads, for one period at most."""
    return [run.source + run.step * i for run in segment.runs() for i in range(run.length)]

"""A border as a table: each ghost cell as a weighted sum of its own axis's cells and one fill."""

from typing import Any, NamedTuple

import numpy as np

from anypad._spec.modes.base import Interpolation, Mode
from anypad._spec.plan import Border
from anypad._steps.tracks import cycles_of, segment_of
from anypad._toolkit import LONG_SUM


class Ghosts(NamedTuple):
    """Each list has an entry for each cell of the border's span."""

    sources: list[list[int]]  # For each term.
    weights: list[list[float]]
    shares: list[float]  # The weights of the fill.


def has_table(border: Border) -> bool:
    """True if the border has real, known weights, and is narrow enough to list them."""
    mode: Mode = border.mode
    if border.width > LONG_SUM or mode.other_axes or mode.has_factor or mode.has_complex_weights:
        return False
    if isinstance(mode, Interpolation):
        return mode.is_straight
    return bool(cycles_of(border)) or not mode.reads_data


def ghosts_of(border: Border) -> Ghosts:
    mode, (start, stop) = border.mode, border.span
    count, sources = stop - start, []
    for cycle in cycles_of(border):
        runs = segment_of(border, cycle).runs()
        period = [run.source + run.step * i for run in runs for i in range(run.length)]
        sources.append((period * -(-count // len(period)))[:count])
    if mode.only_copies:
        return Ghosts(sources, [[1.0] * count] * len(sources), [float(not sources)] * count)
    positions = np.arange(start, stop, dtype=float)
    weights = border.weights(positions - border.size + 1 if border.is_after else -positions)
    if isinstance(mode, Interpolation):
        weights.append(1 - weights[0])

    def listed(weight: Any) -> list[float]:
        return [*map(float, weight)] if np.ndim(weight) else [float(weight)] * count

    *terms, shares = map(listed, [*weights, 0][: len(sources) + 1])
    return Ghosts(sources, terms, shares)

"""Counts paths backwards through a recorded run."""

import math
from typing import NamedTuple

import numpy as np
import torch

from anypad.audit._counting import paths_to, zeros
from anypad.audit._geometry import Geometry
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.items import Mix, Read


class _Counts(NamedTuple):
    """`cells * 2 ** exponent`, because a deep network has more paths than a float can hold."""

    cells: torch.Tensor
    exponent: int

    def scaled_to(self, exponent: int) -> torch.Tensor:
        return self.cells * math.ldexp(1, self.exponent - exponent)

    def plus(self, other: "_Counts") -> "_Counts":
        exponent = max(self.exponent, other.exponent)
        return _Counts(self.scaled_to(exponent) + other.scaled_to(exponent), exponent)


def _compact(cells: torch.Tensor) -> torch.Tensor:
    """Shrinks to length 1 each axis along which the counts do not vary."""
    for axis, length in enumerate(cells.shape):
        if length > 1 and (cells == cells.narrow(axis, 0, 1)).all():
            cells = cells.narrow(axis, 0, 1)
    return cells


def _is_followed(read: Read, geometry: Geometry) -> bool:
    """False if an operation is unknown, or picks cells along a spatial axis."""
    unknown = {
        a for a, item in enumerate(read.items) if isinstance(item, Mix) and not item.is_known
    }
    spatial = {tracks[read.source].dim for tracks in geometry.tracks}
    return not unknown & spatial and not (unknown and None in spatial)


def foveation(graph: Graph, end: Node, geometry: Geometry) -> tuple[np.ndarray | None, list[str]]:
    """The foveation map: the paths from each cell of the input to `end`, scaled to at most 1.

    Returns the map and an empty list, or None and the operations that cannot be followed.
    """
    counts, unfollowed = {end: _Counts(zeros((1,) * len(end.shape)) + 1, 0)}, []
    start, reached = graph.inputs[0], geometry.tracks[0]
    for node in reversed(graph.nodes):
        if not node.reads or (own := counts.pop(node, None)) is None:
            continue
        for read in node.reads:  # Masks, indices and weights carry no paths.
            source = read.source
            if (
                read.is_weight
                or source not in reached
                or not source.is_floating
                or 0 in source.shape
            ):
                continue
            if node.replay is not None or _is_followed(read, geometry):
                cells = paths_to(read, node, own.cells)
            else:
                unfollowed.append(node.name)
                cells = zeros((1,) * len(source.shape)) + 1
            if cells.any():
                shift = math.frexp(cells.max().item())[1]
                new = _Counts(_compact(cells) * math.ldexp(1, -shift), own.exponent + shift)
                counts[source] = counts[source].plus(new) if source in counts else new
    if unfollowed:
        return None, [*dict.fromkeys(reversed(unfollowed))]
    space = [tracks[start].dim or 0 for tracks in geometry.tracks]
    size = [start.shape[dim] for dim in space]
    if start not in counts:
        return np.zeros(size), []
    cells = (
        counts[start]
        .cells[None]
        .sum([0, *[a + 1 for a in range(len(start.shape)) if a not in space]])
    )
    return (cells / cells.max()).expand(size).contiguous().numpy(), []

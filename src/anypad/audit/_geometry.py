"""A model's total stride and reach (its receptive field on each side), from its trace."""

import math
from typing import NamedTuple

from anypad._types import Pair, Shape
from anypad.nn._model.footprints import Footprint, follow
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.places import spatial_places


class Geometry(NamedTuple):
    """Each field has an entry for each spatial axis."""

    tracks: list[dict[Node, Footprint]]
    ends: list[list[Footprint]]  # Those of the outputs.

    @property
    def stride(self) -> Shape:
        return tuple(math.lcm(*[track.stride for track in ends]) for ends in self.ends)

    @property
    def reach(self) -> tuple[Pair | None, ...]:
        return tuple(
            (max(track.reach[0] for track in ends), max(track.reach[1] for track in ends))
            if all(track.is_bounded for track in ends)
            else None
            for ends in self.ends
        )

    @property
    def is_dense(self) -> bool:
        """True if the model gives an image as fine as its input, or finer."""
        return all(first.dim is not None and first.step <= 1 for first, *_ in self.ends)


def geometry_of(graph: Graph, space: tuple[int, ...]) -> Geometry:
    places = spatial_places(graph, dims=space)
    tracks = [follow(graph, places, dim) for dim in space]
    ends = [[each[node] for node in graph.outputs if node in each] for each in tracks]
    return Geometry(tracks, [e or [t[graph.inputs[0]]] for e, t in zip(ends, tracks, strict=True)])

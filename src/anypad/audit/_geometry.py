"""A model's total stride and reach (its receptive field on each side), from its trace."""

import math
from typing import NamedTuple

from anypad._types import Pair, Shape
from anypad.nn._tracing.trace import Trace
from anypad.nn._tracing.tracks import Track
from anypad.nn._tracing.wiring import Value, tensors_in


class Geometry(NamedTuple):
    stride: Shape
    reach: tuple[Pair | None, ...]
    is_dense: bool  # True if the model gives an image as fine as its input, or finer.


def output_values(trace: Trace) -> list[Value]:
    """The traced values of the model's outputs.

    If the model returns an opaque object, the output of its last operation is used instead.
    """
    wiring = trace.wiring
    found = wiring.values(tensors_in(trace.result))
    return found or (wiring.links[-1].outputs[:1] if wiring.links else [wiring.start])


def output_tracks(trace: Trace, dim: int) -> list[Track]:
    tracks = trace.wiring.tracks(dim)
    return [tracks[value] for value in output_values(trace)]


def geometry_of(trace: Trace, space: slice) -> Geometry:
    axes = [output_tracks(trace, dim) for dim in range(space.start, space.stop)]
    strides = tuple(math.lcm(*[track.stride for track in tracks]) for tracks in axes)
    first = [tracks[0] for tracks in axes]
    is_dense = all(track.dim is not None and track.step <= 1 for track in first)
    return Geometry(strides, tuple(map(_reach, axes)), is_dense)


def _reach(tracks: list[Track]) -> Pair | None:
    if not all(track.is_bounded for track in tracks):
        return None
    return max(track.reach[0] for track in tracks), max(track.reach[1] for track in tracks)

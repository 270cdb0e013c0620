"""Where tiles lie, and which cells of each tensor they own."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from anypad._types import Shape
from anypad.nn._tracing.tracks import Track


class Cut(NamedTuple):
    """One tile along one axis. `start:stop` is its core, and `low:high` includes the halo."""

    start: int
    stop: int
    low: int
    high: int

    def owned(self, track: Track) -> range:
        """The cells of a tensor that this tile owns. The last tile owns all that are left."""
        start, stop = (min(int(end / track.step), track.length) for end in (self.start, self.stop))
        return range(start, track.length if self.stop == track.size else stop)

    def offset(self, track: Track) -> int:
        """Where the tile, with its halo, starts in a tensor of the whole run."""
        return int(self.low / track.step)

    def length(self, track: Track) -> int:
        """The length of a tensor's axis when the model runs on this tile."""
        return track.length + int((self.high - self.low - track.size) / track.step)


# Both are keyed by the input's axes that are cut. A tensor's layout omits the axes that it lacks.
Tile: TypeAlias = dict[int, Cut]
Layout: TypeAlias = dict[int, Track]


def cuts(size: int, tile_size: int, stride: int, targets: Sequence[Track]) -> list[Cut]:
    """Cuts one axis into tiles, whose halos cover their receptive fields in all `targets`."""
    wraps = any(track.wrapped_by for track in targets)
    # With less than this, a deep layer could be empty, or too short for its own padding.
    shortest = max((max(t.shortest, sum(t.reach) + 2 * stride) for t in targets), default=0)
    found = []
    for start in range(0, size, tile_size):
        core = Cut(start, min(start + tile_size, size), 0, 0)
        owned = [(track, cells) for track in targets if (cells := core.owned(track))]
        low = min([start, *[track.span(cells[0])[0] for track, cells in owned]])
        high = max([core.stop, *[track.span(cells[-1])[1] + 1 for track, cells in owned]])
        low, high = low // stride * stride, size - (size - high) // stride * stride
        if not wraps:
            low, high = max(low, 0), min(high, size)
        while high - low < min(shortest, size):
            low, high = (low, high + stride) if wraps or high < size else (low - stride, high)
        found.append(core._replace(low=low, high=high))
    return found


def shape_in(tile: Tile, shape: Shape, layout: Layout) -> Shape:
    """The shape that a tensor has on one tile, given its shape in the whole run."""
    lengths = list(shape)
    for axis, track in layout.items():
        assert track.dim is not None
        lengths[track.dim] = lengths[track.dim] // track.length * tile[axis].length(track)
    return tuple(lengths)


def owned_part(x: torch.Tensor, tile: Tile, layout: Layout) -> torch.Tensor:
    """Crops a tile's tensor to the cells that the tile owns.

    Two input axes may be flattened into one axis of the tensor. The outer is then cropped first.
    """
    for axis, track in sorted(layout.items(), key=lambda item: -item[1].inner):
        assert track.dim is not None
        cut, cells, inner = tile[axis], tile[axis].owned(track), track.inner
        for other, inside in layout.items():
            if inside.dim == track.dim and inside.inner < track.inner:
                inner = inner // inside.length * tile[other].length(inside)
        x = x.unflatten(track.dim, (-1, cut.length(track), inner))
        x = x.narrow(track.dim + 1, cells.start - cut.offset(track) if cells else 0, len(cells))
        x = x.flatten(track.dim, track.dim + 2)
    return x

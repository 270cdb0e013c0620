"""Where tiles lie, and which cells of each tensor they own."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from anypad._api.padding import pad_in_layer
from anypad._types import Shape
from anypad.nn._model.footprints import Footprint


class Cut(NamedTuple):
    """One tile along one axis. `start:stop` is its core, and `low:high` includes the halo."""

    start: int
    stop: int
    low: int
    high: int

    def owned(self, track: Footprint) -> range:
        """The cells of a tensor that this tile owns. The last tile owns all that are left."""
        start, stop = (min(int(end / track.step), track.length) for end in (self.start, self.stop))
        return range(start, track.length if self.stop == track.size else stop)

    def offset(self, track: Footprint) -> int:
        """Where the tile, with its halo, starts in a tensor of the whole run."""
        return int(self.low / track.step)

    def length(self, track: Footprint) -> int:
        """The length of a tensor's axis when the model runs on this tile."""
        return track.length + int((self.high - self.low - track.size) / track.step)


# Both are keyed by the input's axes that are cut. A tensor's layout omits the axes that it lacks.
Tile: TypeAlias = dict[int, Cut]
Layout: TypeAlias = dict[int, Footprint]


def cuts(size: int, tile_size: int, stride: int, targets: Sequence[Footprint]) -> list[Cut]:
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


def _with_lengths(shape: Shape, layout: Layout, lengths: dict[int, int]) -> Shape:
    found = list(shape)
    for axis, track in layout.items():
        assert track.dim is not None
        found[track.dim] = found[track.dim] // track.length * lengths[axis]
    return tuple(found)


def shape_in(tile: Tile, shape: Shape, layout: Layout) -> Shape:
    """The shape that a tensor has on one tile, given its shape in the whole run."""
    return _with_lengths(shape, layout, {axis: tile[axis].length(t) for axis, t in layout.items()})


def _unflattened(shape: Shape, layout: Layout) -> tuple[list[int], dict[int, int]]:
    """A shape in which each axis that is cut stands alone, and where. Tokens flatten two."""
    lengths, dims = [], {}
    for dim, length in enumerate(shape):
        for axis, track in sorted(layout.items(), key=lambda item: -item[1].inner):
            if track.dim == dim:
                lengths += [length // (track.length * track.inner), track.length]
                dims[axis], length = len(lengths) - 1, track.inner
        lengths.append(length)
    return lengths, dims


def _owned(x: torch.Tensor, shape: Shape, tile: Tile, layout: Layout) -> torch.Tensor:
    lengths, dims = _unflattened(shape, layout)
    for axis, track in layout.items():
        lengths[dims[axis]] = tile[axis].length(track)
    x = x.reshape(lengths)
    for axis, track in layout.items():
        cells = tile[axis].owned(track)
        x = x.narrow(dims[axis], cells.start - tile[axis].offset(track) if cells else 0, len(cells))
    return x


def owned_part(x: torch.Tensor, shape: Shape, tile: Tile, layout: Layout) -> torch.Tensor:
    """Crops a tile's tensor to the cells that the tile owns. `shape` is that in the whole run."""
    lengths = {axis: len(tile[axis].owned(track)) for axis, track in layout.items()}
    return _owned(x, shape, tile, layout).reshape(_with_lengths(shape, layout, lengths))


def put_owned(whole: torch.Tensor, x: torch.Tensor, tile: Tile, layout: Layout) -> None:
    """Writes the cells of `x` that a tile owns into the tensor of the whole run."""
    lengths, dims = _unflattened(whole.shape, layout)
    place = whole.view(lengths)
    for axis, track in layout.items():
        cells = tile[axis].owned(track)
        place = place.narrow(dims[axis], cells.start, len(cells))
    place.copy_(_owned(x, whole.shape, tile, layout))


def part_of(whole: torch.Tensor, tile: Tile, layout: Layout) -> torch.Tensor:
    """A copy of what a tile has of a tensor of the whole run. Its halo may wrap."""
    if not layout:
        return whole.clone()
    (lengths, dims), widths = _unflattened(whole.shape, layout), {}
    for axis, track in layout.items():
        start = tile[axis].offset(track)
        widths[dims[axis]] = -start, start + tile[axis].length(track) - track.length
    part = pad_in_layer(whole.reshape(lengths), widths, "circular")
    return part.reshape(shape_in(tile, whole.shape, layout))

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

    def owned(self, footprint: Footprint) -> range:
        """The cells of a tensor that this tile owns. The last tile owns all that are left."""
        start, stop = (
            min(int(end / footprint.step), footprint.length) for end in (self.start, self.stop)
        )
        return range(start, footprint.length if self.stop == footprint.size else stop)

    def offset(self, footprint: Footprint) -> int:
        """Where the tile, with its halo, starts in a tensor of the whole run."""
        return int(self.low / footprint.step)

    def length(self, footprint: Footprint) -> int:
        """The length of a tensor's axis when the model runs on this tile."""
        return footprint.length + int((self.high - self.low - footprint.size) / footprint.step)


# Both are keyed by the input's axes that are cut. A tensor has no footprint of one that it lacks.
Tile: TypeAlias = dict[int, Cut]
Footprints: TypeAlias = dict[int, Footprint]


def cuts(size: int, tile_size: int, stride: int, targets: Sequence[Footprint]) -> list[Cut]:
    """Cuts one axis into tiles, whose halos cover their receptive fields in all `targets`."""
    wraps = any(footprint.wrapped_by for footprint in targets)
    # With less than this, a deep layer could be empty, or too short for its own padding.
    shortest = max((max(t.shortest, sum(t.reach) + 2 * stride) for t in targets), default=0)
    found = []
    for start in range(0, size, tile_size):
        core = Cut(start, min(start + tile_size, size), 0, 0)
        owned = [(footprint, cells) for footprint in targets if (cells := core.owned(footprint))]
        low = min([start, *[footprint.span(cells[0])[0] for footprint, cells in owned]])
        high = max([core.stop, *[footprint.span(cells[-1])[1] + 1 for footprint, cells in owned]])
        low, high = low // stride * stride, size - (size - high) // stride * stride
        if not wraps:
            low, high = max(low, 0), min(high, size)
        while high - low < min(shortest, size):
            low, high = (low, high + stride) if wraps or high < size else (low - stride, high)
        found.append(core._replace(low=low, high=high))
    return found


def _with_lengths(shape: Shape, footprints: Footprints, lengths: dict[int, int]) -> Shape:
    found = list(shape)
    for axis, footprint in footprints.items():
        assert footprint.dim is not None
        found[footprint.dim] = found[footprint.dim] // footprint.length * lengths[axis]
    return tuple(found)


def shape_in(tile: Tile, shape: Shape, footprints: Footprints) -> Shape:
    """The shape that a tensor has on one tile, given its shape in the whole run."""
    return _with_lengths(
        shape, footprints, {axis: tile[axis].length(t) for axis, t in footprints.items()}
    )


def _unflattened(shape: Shape, footprints: Footprints) -> tuple[list[int], dict[int, int]]:
    """A shape in which each axis that is cut stands alone, and where. Tokens flatten two."""
    lengths, dims = [], {}
    for dim, length in enumerate(shape):
        for axis, footprint in sorted(footprints.items(), key=lambda item: -item[1].inner):
            if footprint.dim == dim:
                lengths += [length // (footprint.length * footprint.inner), footprint.length]
                dims[axis], length = len(lengths) - 1, footprint.inner
        lengths.append(length)
    return lengths, dims


def _owned(x: torch.Tensor, shape: Shape, tile: Tile, footprints: Footprints) -> torch.Tensor:
    lengths, dims = _unflattened(shape, footprints)
    for axis, footprint in footprints.items():
        lengths[dims[axis]] = tile[axis].length(footprint)
    x = x.reshape(lengths)
    for axis, footprint in footprints.items():
        cells = tile[axis].owned(footprint)
        x = x.narrow(
            dims[axis], cells.start - tile[axis].offset(footprint) if cells else 0, len(cells)
        )
    return x


def owned_part(x: torch.Tensor, shape: Shape, tile: Tile, footprints: Footprints) -> torch.Tensor:
    """Crops a tile's tensor to the cells that the tile owns. `shape` is that in the whole run."""
    lengths = {axis: len(tile[axis].owned(footprint)) for axis, footprint in footprints.items()}
    return _owned(x, shape, tile, footprints).reshape(_with_lengths(shape, footprints, lengths))


def put_owned(whole: torch.Tensor, x: torch.Tensor, tile: Tile, footprints: Footprints) -> None:
    """Writes the cells of `x` that a tile owns into the tensor of the whole run."""
    lengths, dims = _unflattened(whole.shape, footprints)
    place = whole.view(lengths)
    for axis, footprint in footprints.items():
        cells = tile[axis].owned(footprint)
        place = place.narrow(dims[axis], cells.start, len(cells))
    place.copy_(_owned(x, whole.shape, tile, footprints))


def part_of(whole: torch.Tensor, tile: Tile, footprints: Footprints) -> torch.Tensor:
    """A copy of what a tile has of a tensor of the whole run. Its halo may wrap."""
    if not footprints:
        return whole.clone()
    (lengths, dims), widths = _unflattened(whole.shape, footprints), {}
    for axis, footprint in footprints.items():
        start = tile[axis].offset(footprint)
        widths[dims[axis]] = -start, start + tile[axis].length(footprint) - footprint.length
    part = pad_in_layer(whole.reshape(lengths), widths, "circular")
    return part.reshape(shape_in(tile, whole.shape, footprints))

"""Reads tiles from any array, and writes results to any other."""

import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from anypad._api.padding import pad_in_layer
from anypad._api.windows import window
from anypad._types import Array, Shape
from anypad.nn._clients.tiling.tiles import Tile

_TILES_PER_READ = 4


def read_each(
    x: Array, tiles: Sequence[Tile], like: torch.Tensor | None
) -> Iterator[tuple[Tile, torch.Tensor]]:
    """Yields each tile with its cells.

    Neighbouring tiles of a chunked array are read together, so that the chunks which their halos
    share are decoded once.
    """
    last, count = max(tiles[0]), _TILES_PER_READ if getattr(x, "chunks", None) else 1
    for _, row in itertools.groupby(tiles, lambda tile: [*tile.values()][:-1]):
        while group := list(itertools.islice(row, count)):
            low, high = min(t[last].low for t in group), max(t[last].high for t in group)
            cells = read(x, {**group[0], last: group[0][last]._replace(low=low, high=high)}, like)
            for tile in group:
                part = cells.narrow(last, tile[last].low - low, tile[last].high - tile[last].low)
                yield tile, part if len(group) == 1 else part.clone()  # The model may change it.


def read(x: Array, tile: Tile, like: torch.Tensor | None) -> torch.Tensor:
    """Reads one tile as a new tensor on the device of `like`, which is a weight of the model.

    An input that is not a tensor also gets the dtype that `dtype_of` gives.
    """
    if isinstance(x, torch.Tensor):
        widths = {axis: (-cut.low, cut.high - x.shape[axis]) for axis, cut in tile.items()}
        return pad_in_layer(x, widths, "circular").to(x.device if like is None else like.device)
    starts = [cut.low for cut in tile.values()] or 0
    sizes = [cut.high - cut.low for cut in tile.values()] or x.shape[0]
    cells = window(x, starts, sizes, "circular", axes=list(tile) or 0)
    if np.ma.is_masked(cells):
        raise ValueError("x has masked cells, which a model cannot take. Fill them first")
    cells = np.asarray(cells)
    cells = torch.from_numpy(np.require(cells, cells.dtype.newbyteorder("="), "W"))
    return cells if like is None else cells.to(like.device, dtype_of(x, like))


def dtype_of(x: Array, like: torch.Tensor | None) -> torch.dtype:
    """The dtype of the tiles of `x`: its own if it is a tensor or complex, else that of `like`."""
    if isinstance(x, torch.Tensor):
        return x.dtype
    if like is not None and np.dtype(x.dtype).kind != "c":
        return like.dtype
    return torch.from_numpy(np.empty(0, np.dtype(x.dtype).newbyteorder("="))).dtype


def empty_like(y: torch.Tensor, shape: Shape, device: torch.device) -> torch.Tensor:
    """A whole result for a tile's `y`, with what a subclass carries, such as MONAI's affine."""
    whole = y.new_empty(shape, device=device)
    if type(y) is not torch.Tensor and type(whole) is type(y):
        vars(whole).update(copy.deepcopy(vars(y)))
    return whole


def write(out: Array, box: tuple[slice, ...], cells: torch.Tensor) -> None:
    if not isinstance(out, torch.Tensor):
        cells = (cells.float() if cells.dtype == torch.bfloat16 else cells).cpu().numpy()  # type: ignore[assignment]
    out[box] = cells


def check_out(out: Array, x: Array, shapes: list[Shape], dtypes: list[torch.dtype]) -> None:
    if len(shapes) != 1:
        raise ValueError(
            f"out takes one tensor, but the model returns {len(shapes)}. Wrap the model in a "
            "module that returns the one that you want"
        )
    if tuple(getattr(out, "shape", shapes[0])) != shapes[0]:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has {shapes[0]}")
    if hasattr(out, "dtype") and not torch.can_cast(dtypes[0], dtype_of(out, None)):
        raise TypeError(
            f"out is {out.dtype}, which cannot hold the model's {dtypes[0]}. To round, end the "
            "model in a cast"
        )
    if _may_overlap(out, x):
        raise ValueError("out cannot be x, because each tile reads its neighbours' cells")


def _may_overlap(a: Array, b: Array) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    if a is b or (_place(a) is not None and _place(a) == _place(b)):
        return True
    first, second = _as_numpy(a), _as_numpy(b)
    return first is not None and second is not None and np.may_share_memory(first, second)


def _as_numpy(x: object) -> np.ndarray | None:
    if isinstance(x, torch.Tensor):
        return x.detach().numpy() if x.is_cpu and x.dtype != torch.bfloat16 else None
    return x if isinstance(x, np.ndarray) else None


def _place(x: Array) -> object:
    """Where an array is stored on disk, or None. It shows when two handles refer to one array."""
    if isinstance(x, np.memmap):
        return x.filename, x.offset
    if hasattr(x, "store_path"):  # Zarr's.
        return str(x.store_path)
    return (x.file.filename, x.name) if hasattr(getattr(x, "file", None), "filename") else None

"""The passes over the tiles, and the result that is put together from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from anypad._backends.torch.private import map_tensors
from anypad._types import Shape
from anypad.nn._tiling import storage
from anypad.nn._tiling.passes import TileRunner, strayed
from anypad.nn._tiling.plan import TilePlan
from anypad.nn._tiling.tiles import Layout, Tile, owned_part, shape_in
from anypad.nn._tracing.subject import first_weight
from anypad.nn._tracing.wiring import tensors_in


def run_tiles(model: nn.Module, x: Any, tile_size: Sequence[int], out: Any, progress: bool) -> Any:
    like, device = first_weight(model), x.device if isinstance(x, torch.Tensor) else "cpu"
    if all(wanted >= size for wanted, size in zip(tile_size, x.shape[2:], strict=True)):
        return _run_whole(model, x, out, device)
    plan = TilePlan(model, tuple(x.shape), storage.dtype_of(x, like), tile_size)
    if plan.tiles == [{}]:
        return _run_whole(model, x, out, device)
    if out is not None:
        storage.check_out(out, x, plan.shapes, plan.dtypes)

    runner, results = TileRunner(model, plan), [] if out is None else [out]
    # If the outputs are all statistics, as a classifier's are, any tile gives them.
    last_pass = plan.tiles if any(plan.layouts) else plan.tiles[:1]
    total = len(plan.statistics) * len(plan.tiles) + len(last_pass)
    with tqdm(total=total, unit="tile", disable=not progress) as bar:
        for statistic in plan.statistics:
            for tile, cells in storage.read_each(x, plan.tiles, like):
                runner.gather(statistic, cells, tile)
                bar.update()
        for tile, cells in storage.read_each(x, last_pass, like):
            result = runner.run(cells, tile)
            parts = list(zip(tensors_in(result), plan.shapes, plan.layouts, strict=True))
            results = results or [storage.empty_like(y, shape, device) for y, shape, _ in parts]
            for whole, part in zip(results, parts, strict=True):
                _put(whole, tile, *part)
            bar.update()
    return map_tensors(lambda _: results.pop(0), result) if out is None else out


def _run_whole(model: nn.Module, x: Any, out: Any, device: Any) -> Any:
    result = model(storage.read(x, {}, first_weight(model)))
    if out is None:
        return map_tensors(lambda y: y.to(device), result)
    tensors = tensors_in(result)
    storage.check_out(out, x, [tuple(y.shape) for y in tensors], [y.dtype for y in tensors])
    storage.write(out, (slice(None),) * tensors[0].ndim, tensors[0])
    return out


def _put(whole: Any, tile: Tile, y: torch.Tensor, shape: Shape, layout: Layout) -> None:
    """Writes the cells that a tile owns, from its output `y`, into the whole result."""
    if y.shape != shape_in(tile, shape, layout):
        raise strayed("its output")
    cells = {track.dim: tile[axis].owned(track) for axis, track in layout.items()}
    box = [cells.get(dim, range(length)) for dim, length in enumerate(shape)]
    if all(box):
        storage.write(
            whole, tuple(slice(r.start, r.stop) for r in box), owned_part(y, tile, layout)
        )

"""The passes over the tiles, and the result that is put together from them."""

from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from anypad._backends.torch.private import map_tensors
from anypad._spec.arguments import as_list
from anypad._types import Shape
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.subject import first_weight
from anypad.nn._model.trace import NeedsValuesError
from anypad.nn._tiling import storage
from anypad.nn._tiling.passes import TileRunner, strayed
from anypad.nn._tiling.plan import TilePlan, refuse
from anypad.nn._tiling.stored import names_in
from anypad.nn._tiling.tiles import Layout, Tile, owned_part, shape_in


def run_tiles(
    model: nn.Module, x: Any, further: Any, tile_size: Any, whole: Any, out: Any, progress: bool
) -> Any:
    """`further` has the model's other positional and keyword arguments."""
    like, device = first_weight(model), x.device if isinstance(x, torch.Tensor) else "cpu"
    names, shape, sizes = names_in(model, whole), tuple(x.shape), as_list(tile_size)
    if max(shape) <= min(sizes) or "" in names:
        return _run_whole(model, x, further, out, device)
    example = torch.empty(shape, dtype=storage.dtype_of(x, like), device="meta")
    try:
        plan = TilePlan(model, (example, *further[0]), further[1], tile_size, names)
    except NeedsValuesError as error:
        # With no trace, the input is taken to be (batch, channels, *spatial).
        last = zip(shape[:1:-1], sizes[::-1] * len(shape), strict=False)
        if len(shape) < 3 or any(size > wanted for size, wanted in last):
            module, place = error.args
            refuse(f"{place} reads a tensor's values, which a trace does not have", None, [module])
        return _run_whole(model, x, further, out, device)
    if plan.tiles == [{}]:
        return _run_whole(model, x, further, out, device)
    shapes = [node.shape for node in plan.outputs]
    if out is not None:
        storage.check_out(out, x, shapes, [node.dtype for node in plan.outputs])

    runner, results = TileRunner(model, plan, *further), [] if out is None else [out]
    # If the outputs are all statistics, as a classifier's are, any tile gives them.
    last_pass = plan.tiles if any(plan.layouts) else plan.tiles[:1]
    total = len(plan.stops) * len(plan.tiles) + len(last_pass)
    with tqdm(total=total, unit="tile", disable=not progress) as bar:
        for stop in plan.stops:
            for tile, cells in storage.read_each(x, plan.tiles, like):
                runner.gather(stop, cells, tile)
                bar.update()
            runner.complete(stop)
        for tile, cells in storage.read_each(x, last_pass, like):
            result = runner.run(cells, tile)
            parts = list(zip(tensors_in(result), shapes, plan.layouts, strict=True))
            results = results or [storage.empty_like(y, shape, device) for y, shape, _ in parts]
            for each, part in zip(results, parts, strict=True):
                _put(each, tile, *part)
            bar.update()
    return map_tensors(lambda _: results.pop(0), result) if out is None else out


def _run_whole(model: nn.Module, x: Any, further: Any, out: Any, device: Any) -> Any:
    result = model(storage.read(x, {}, first_weight(model)), *further[0], **further[1])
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
            whole, tuple(slice(r.start, r.stop) for r in box), owned_part(y, shape, tile, layout)
        )

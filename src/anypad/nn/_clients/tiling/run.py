"""The passes over the tiles, and the result that is put together from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anypad._backends.torch.private import map_tensors
from anypad._checks import as_positive, check_flag
from anypad._spec.arguments import as_list
from anypad._types import Array, Shape
from anypad.nn._clients.tiling import storage
from anypad.nn._clients.tiling.passes import TileRunner, strayed
from anypad.nn._clients.tiling.plan import TilePlan, refuse
from anypad.nn._clients.tiling.stored import names_in
from anypad.nn._clients.tiling.tiles import Layout, Tile, owned_part, shape_in
from anypad.nn._layers.base import label
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.subject import check_further_arguments, check_model, first_weight
from anypad.nn._model.trace import NeedsValuesError


def run_tiled(
    model: nn.Module,
    x: Array,
    tile_size: int | Sequence[int],
    *,
    out: Array | None = None,
    progress: bool = False,
    whole: str | Iterable[str] = (),
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Return `model(x)`, to rounding, with one tile's activations in memory at a time.

    >>> layers = torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), torch.nn.GroupNorm(2, 8)
    >>> model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 3, 50, 70)
    >>> torch.allclose(run_tiled(model, x, 16), model(x), atol=1e-5)
    True

    The halo follows from the model. Each statistic over space, as in a group norm, takes one more
    pass over the tiles. There are no gradients.

    Args:
        model: A module in evaluation mode, which returns tensors.
        x: Its first argument, which is cut along the axes that the model slides over. A tensor, or
            anything that `window` reads, such as a Zarr array, which is cast to the model's dtype.
        tile_size: A tile's length in `x` before its halo, for all spatial axes or for each. It is
            rounded up to the model's total stride.
        out: Anything of the result's shape that can be assigned by slices.
        progress: Whether to show a progress bar.
        whole: Names of submodules, such as attention, that run once on all of their input. They
            may be `fnmatch` patterns.
        args: The model's further positional arguments. A mask or a second image is cut with `x`.
        kwargs: Its keyword arguments, likewise.

    Returns:
        `out`, or else what the model returns, on the device of `x`.

    Raises:
        ValueError: If tiles would not give the model's result. The message names the layer, and
            nothing has been written.
    """

    check_model(model)
    check_flag(progress, "progress")
    check_further_arguments(args, kwargs)
    if not (getattr(x, "shape", ()) and hasattr(x, "dtype")):
        found = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise ValueError(f"x must be an array with at least one axis, but got {found}")
    sizes = [as_positive(size, "tile_size") for size in as_list(tile_size) or [0]]
    if training := [each for each in model.named_modules() if each[1].training]:
        layers = [each for each in training if next(each[1].children(), None) is None]
        raise ValueError(
            f"{label(*(layers or training)[0])} is in training mode. Call model.eval()"
        )
    with torch.no_grad():
        return run_tiles(model, x, (tuple(args), dict(kwargs or {})), sizes, whole, out, progress)


def run_tiles(
    model: nn.Module, x: Any, further: Any, tile_size: Any, whole: Any, out: Any, progress: bool
) -> Any:
    """`further` has the model's other positional and keyword arguments."""
    from tqdm.auto import tqdm  # The layers do not need it.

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

"""`run_tiled`: its checks, its passes over the tiles, and the result that it puts together."""

import itertools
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
from anypad.nn._clients.tiling.tiles import Footprints, Tile, owned_part, shape_in
from anypad.nn._layers.base import label
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.subject import check_further_arguments, check_model, first_weight
from anypad.nn._model.table import Args, Kwargs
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
    _check_input(x)
    sizes = [as_positive(size, "tile_size") for size in as_list(tile_size) or [0]]
    _check_evaluating(model)
    args, kwargs = tuple(args), dict(kwargs or {})
    with torch.no_grad():
        plan = _plan(model, x, args, kwargs, sizes, names_in(model, whole))
        if plan is None:
            return _run_whole(model, x, args, kwargs, out)
        runner = TileRunner(model, plan, args, kwargs)
        return _run_tiles(runner, plan, x, first_weight(model), out, progress=progress)


def _check_input(x: Array) -> None:
    if not (getattr(x, "shape", ()) and hasattr(x, "dtype")):
        found = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise ValueError(f"x must be an array with at least one axis, but got {found}")


def _check_evaluating(model: nn.Module) -> None:
    """Names a module that is in training mode, and a layer if there is one."""
    training = {name: module for name, module in model.named_modules() if module.training}
    layers = [name for name, module in training.items() if next(module.children(), None) is None]
    if training:
        name = (layers or [*training])[0]
        raise ValueError(f"{label(name, training[name])} is in training mode. Call model.eval()")


def _plan(
    model: nn.Module, x: Array, args: Args, kwargs: Kwargs, sizes: list[int], whole: list[str]
) -> TilePlan | None:
    """None if no axis needs cutting."""
    shape = tuple(x.shape)
    if max(shape) <= min(sizes) or "" in whole:
        return None
    example = torch.empty(shape, dtype=storage.dtype_of(x, first_weight(model)), device="meta")
    try:
        plan = TilePlan(model, (example, *args), kwargs, sizes, whole)
    except NeedsValuesError as error:
        # With no trace, the input is taken to be (batch, channels, *spatial).
        from_the_end = zip(reversed(shape[2:]), itertools.cycle(reversed(sizes)))
        if len(shape) < 3 or any(size > wanted for size, wanted in from_the_end):
            module, place = error.args
            refuse(f"{place} reads a tensor's values, which a trace does not have", None, [module])
        return None
    return None if plan.tiles == [{}] else plan


def _device_of(x: Array) -> torch.device:
    return x.device if isinstance(x, torch.Tensor) else torch.device("cpu")


def _run_whole(model: nn.Module, x: Array, args: Args, kwargs: Kwargs, out: Array | None) -> object:
    result = model(storage.read(x, {}, first_weight(model)), *args, **kwargs)
    if out is None:
        return map_tensors(lambda y: y.to(_device_of(x)), result)
    tensors = tensors_in(result)
    storage.check_out(out, x, [tuple(y.shape) for y in tensors], [y.dtype for y in tensors])
    storage.write(out, (slice(None),) * tensors[0].ndim, tensors[0])
    return out


def _run_tiles(
    runner: TileRunner,
    plan: TilePlan,
    x: Array,
    like: torch.Tensor | None,
    out: Array | None,
    *,
    progress: bool,
) -> object:
    """Makes one pass over the tiles for each of the plan's stops, and one for the result."""
    from tqdm.auto import tqdm  # The layers do not need it.

    shapes = [node.shape for node in plan.outputs]
    if out is not None:
        storage.check_out(out, x, shapes, [node.dtype for node in plan.outputs])
    wholes = [] if out is None else [out]
    # If the outputs are all statistics, as a classifier's are, any tile gives them.
    last_pass = plan.tiles if any(plan.output_footprints) else plan.tiles[:1]
    total = len(plan.stops) * len(plan.tiles) + len(last_pass)
    with tqdm(total=total, unit="tile", disable=not progress) as bar:
        for stop in plan.stops:
            for tile, cells in storage.read_each(x, plan.tiles, like):
                runner.gather(stop, cells, tile)
                bar.update()
            runner.complete(stop)
        for tile, cells in storage.read_each(x, last_pass, like):
            result = runner.run(cells, tile)
            parts = list(zip(tensors_in(result), shapes, plan.output_footprints, strict=True))
            if not wholes:
                wholes = [storage.empty_like(y, shape, _device_of(x)) for y, shape, _ in parts]
            for whole, (y, shape, footprints) in zip(wholes, parts, strict=True):
                _put(whole, tile, y, shape, footprints)
            bar.update()
    return map_tensors(lambda _: wholes.pop(0), result) if out is None else out


def _put(whole: Array, tile: Tile, y: torch.Tensor, shape: Shape, footprints: Footprints) -> None:
    """Writes the cells that a tile owns, from its output `y`, into the whole result."""
    if y.shape != shape_in(tile, shape, footprints):
        raise strayed("its output")
    cells = {footprint.dim: tile[axis].owned(footprint) for axis, footprint in footprints.items()}
    box = [cells.get(dim, range(length)) for dim, length in enumerate(shape)]
    if all(box):
        storage.write(
            whole,
            tuple(slice(r.start, r.stop) for r in box),
            owned_part(y, shape, tile, footprints),
        )

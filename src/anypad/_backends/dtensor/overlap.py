"""`map_overlap` on DTensors: each rank calls the function on its own shards, with their halos."""

from collections.abc import Sequence
from typing import Any

import torch

from anypad._backends.dtensor.exchange import Exchange
from anypad._backends.dtensor.routes import route_of
from anypad._backends.dtensor.shards import Shards, is_dtensor, member_shards
from anypad._backends.dtensor.splits import own_shape
from anypad._backends.dtensor.weights import call_on_blocks
from anypad._backends.stencil import Field, Results, Stencil, check_lengths, grid_shape
from anypad._backends.torch import private
from anypad._checks import type_name
from anypad._steps.boxes import as_index
from anypad._types import Array, Shape


def map_shards(stencil: Stencil, fields: Sequence[Field]) -> Results:
    arrays = [field.array for field in fields]
    shapes = [tuple(x.shape) for x in arrays]
    given = [member_shards(x) if is_dtensor(x) else None for x in arrays]
    grid, shape = _grid_of(arrays, given, shapes), grid_shape(shapes)
    stencil, routes, blocks = stencil._replace(counts=grid.split.counts), [], []
    for (x, plan, fills), own, own_lengths in zip(fields, given, shapes, strict=True):
        if own is not None and own.split is grid.split and own_lengths == shape:
            shards, local = own, own.local(x)
        else:
            shards, local = _on_grid(x, own, grid, shape)
        routes.append(route_of(shards.split, local, plan, fills))
        blocks.append(local)
    padded = Exchange(grid, routes).pad(blocks, [field.fills for field in fields])
    results = call_on_blocks(lambda padded: _plain(stencil(padded)), padded, grid)
    del padded  # Free them before a trimmed result is copied.
    x, local = arrays[0], blocks[0]
    is_template = (
        is_dtensor(x)
        and x.placements == grid.placements
        and shapes[0] == shape
        and x.is_contiguous()
    )
    return {
        name: private.with_shard(x, y)
        if is_template and _is_alike(y, local)
        else _whole(y, stencil, grid, shape)
        for name, y in results.items()
    }


def _is_alike(y: Array, local: Array) -> bool:
    """True if a result could stand in place of a shard, and needs no gradient."""
    is_dense = y.is_contiguous() and local.is_contiguous() and min(y.shape, default=0) > 1
    return (
        is_dense
        and y.shape == local.shape
        and y.dtype == local.dtype
        and y.device == local.device
        and not y.requires_grad
    )


def _grid_of(
    arrays: Sequence[Array], given: Sequence[Shards | None], shapes: Sequence[Shape]
) -> Shards:
    """How the grid is split: along each axis that any field is split along."""
    first, *others = [shards for shards in given if shards is not None]
    if len(arrays) == 1:
        return first
    for x in arrays:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"beside a DTensor, each field must be a tensor, not a {type_name(x)}")
        if x.device != arrays[0].device:
            raise ValueError(f"the fields lie on both {x.device} and {arrays[0].device}")
    if any(other.mesh != first.mesh for other in others):
        raise ValueError("the fields lie on different meshes. Put them all on one")
    axes = zip(*[each.split.axes for each in (first, *others)], strict=True)
    merged = tuple(next((a for a in each if a is not None), None) for each in axes)
    grid = first if merged == first.split.axes else first.along(merged)
    check_lengths(shapes, [*filter(grid.is_split, range(len(shapes[0])))], "split")
    return grid


def _on_grid(x: Array, own: Shards | None, grid: Shards, shape: Shape) -> tuple[Shards, Array]:
    """How a field is split once it follows the grid, and this rank's shard of it.

    A field that every rank holds whole is sliced, which needs no message.
    """
    given = own or grid.along([None] * grid.mesh.ndim)
    local = x if own is None else own.local(x)
    follows = [axis is not None and x.shape[axis] == shape[axis] for axis in grid.split.axes]
    axes = [axis if each else None for axis, each in zip(grid.split.axes, follows, strict=True)]
    shards = given.along(axes)
    replicas = [each for each in grid.split.splitting if given.split.axes[each] is None]
    (local,) = grid.shared(local, over=replicas)  # Each of those ranks adds to its gradient.
    pairs = zip(given.split.dimensions, shards.split.dimensions, strict=True)
    for axis, (has, needs) in enumerate(pairs):
        if has and has != needs:
            raise ValueError(
                f"the fields are split differently: one has the placements {given.placements}, "
                f"and needs {shards.placements}. Redistribute it first"
            )
        if needs and not has:
            start, stop = shards.blocks(tuple(x.shape)).box(shards.split.index)[axis]
            local = local.narrow(axis, start, stop - start)
    return shards, local


def _plain(results: dict[Any, Any]) -> Results:
    for y in results.values():
        if is_dtensor(y) or not isinstance(y, torch.Tensor):
            raise TypeError(f"the function must return a local tensor, not a {type_name(y)}")
    return results


def _whole(local: Array, stencil: Stencil, grid: Shards, grid_shape: Shape) -> Array:
    """The DTensor of which each rank's function made one shard."""
    pairs = zip(stencil.grid_axes(local), local.shape, strict=True)
    shape = tuple([length if axis is None else grid_shape[axis] for axis, length in pairs])
    shards = grid if len(shape) == len(grid_shape) else grid.for_rank(len(shape))
    own = own_shape(shards.split, shape)
    if own != local.shape:  # Drop the cell that an empty shard borrowed.
        local = local[as_index(tuple((0, length) for length in own))]
    return shards.whole(local, shape)

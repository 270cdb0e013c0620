"""`map_overlap` on DTensors: each rank calls the function on its own shards, with their halos."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from anypad._backends.dtensor.exchange import Exchange
from anypad._backends.dtensor.messages import route_of
from anypad._backends.dtensor.shards import Shards, is_dtensor, member_shards, own_shape
from anypad._backends.dtensor.weights import call_on_blocks
from anypad._backends.stencil import Field, Results, Stencil, check_lengths, grid_shape
from anypad._backends.torch import private
from anypad._checks import type_name
from anypad._steps.boxes import as_index
from anypad._types import Shape

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def map_shards(stencil: Stencil, fields: Sequence[Field]) -> Results:
    """Beside DTensors, a field may be a plain tensor that every rank holds whole."""
    arrays = [field.array for field in fields]
    shapes = [tuple(x.shape) for x in arrays]
    given = [member_shards(x) if is_dtensor(x) else None for x in arrays]
    grid, shape = _grid_of(arrays, given, shapes), grid_shape(shapes)
    stencil, routes, blocks = stencil._replace(counts=grid.split.counts), [], []
    for field, shards, field_shape in zip(fields, given, shapes, strict=True):
        if shards is not None and shards.split is grid.split and field_shape == shape:
            local = shards.local(field.array)
        else:
            shards, local = _on_grid(field.array, shards, grid, shape)
        routes.append(route_of(shards.split, local, field.plan, field.fills))
        blocks.append(local)
    padded = Exchange(grid, routes).pad(blocks, [field.fills for field in fields])
    results = call_on_blocks(lambda padded: _checked(stencil(padded)), padded, grid)
    del padded  # Free them before a trimmed result is copied.
    # A result that is like the first field borrows its description, which is much quicker.
    first = arrays[0]
    is_template = (
        is_dtensor(first)
        and first.placements == grid.placements
        and shapes[0] == shape
        and first.is_contiguous()
    )
    return {
        name: private.with_shard(first, y)
        if is_template and _can_replace(y, blocks[0])
        else _as_dtensor(y, stencil, grid, shape)
        for name, y in results.items()
    }


def _can_replace(y: Tensor, shard: Tensor) -> bool:
    """True if a result could stand in place of a shard, and needs no gradient."""
    is_dense = y.is_contiguous() and shard.is_contiguous() and min(y.shape, default=0) > 1
    return (
        is_dense
        and y.shape == shard.shape
        and y.dtype == shard.dtype
        and y.device == shard.device
        and not y.requires_grad
    )


def _grid_of(
    arrays: Sequence[Tensor], given: Sequence[Shards | None], shapes: Sequence[Shape]
) -> Shards:
    """How the grid is split: along each axis that any field is split along."""
    first, *others = [shards for shards in given if shards is not None]
    if len(arrays) == 1:
        return first
    for x in arrays:
        if not isinstance(x, Tensor):
            raise TypeError(f"beside a DTensor, each field must be a tensor, not a {type_name(x)}")
        if x.device != arrays[0].device:
            raise ValueError(f"the fields lie on both {x.device} and {arrays[0].device}")
    if any(other.mesh != first.mesh for other in others):
        raise ValueError("the fields lie on different meshes. Put them all on one")
    axes = first.split.axes
    for other in others:
        axes = tuple(b if a is None else a for a, b in zip(axes, other.split.axes, strict=True))
    grid = first if axes == first.split.axes else first.along(axes)
    check_lengths(shapes, [*filter(grid.is_split, range(len(shapes[0])))], "split")
    return grid


def _on_grid(x: Tensor, given: Shards | None, grid: Shards, shape: Shape) -> tuple[Shards, Tensor]:
    """How a field is split once it follows the grid, and this rank's shard of it.

    A field that every rank holds whole is sliced, which needs no message.
    """
    given = given or grid.along([None] * grid.mesh.ndim)
    local = given.local(x) if is_dtensor(x) else x
    # A field that is broadcast along an axis is not split along it.
    axes = [None if a is None or x.shape[a] != shape[a] else a for a in grid.split.axes]
    shards = given.along(axes)
    replicas = [d for d in grid.split.splitting if given.split.axes[d] is None]
    (local,) = grid.shared(local, over=replicas)  # Each of those ranks adds to its gradient.
    pairs = zip(given.split.dimensions, shards.split.dimensions, strict=True)
    for axis, (has, needs) in enumerate(pairs):
        if has and has != needs:
            raise ValueError(
                f"the fields are split differently: one has the placements {given.placements}, "
                f"and needs {shards.placements}. Redistribute it first"
            )
        if needs and not has:
            start, stop = shards.own_box(tuple(x.shape))[axis]
            local = local.narrow(axis, start, stop - start)
    return shards, local


def _checked(results: Results) -> Results:
    for y in results.values():
        if is_dtensor(y) or not isinstance(y, Tensor):
            raise TypeError(f"the function must return a local tensor, not a {type_name(y)}")
    return results


def _as_dtensor(local: Tensor, stencil: Stencil, grid: Shards, grid_shape: Shape) -> DTensor:
    """The DTensor of which each rank's function made one shard."""
    pairs = zip(stencil.grid_axes(local), local.shape, strict=True)
    shape = tuple([length if axis is None else grid_shape[axis] for axis, length in pairs])
    shards = grid if len(shape) == len(grid_shape) else grid.with_ndim(len(shape))
    own = own_shape(shards.split, shape)
    if own != local.shape:  # Drop the cell that an empty shard borrowed.
        local = local[as_index(tuple((0, length) for length in own))]
    return shards.whole(local, shape)

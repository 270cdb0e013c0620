"""A DTensor on its mesh: its shard on this rank, and the ranks that hold the others.

A tensor has *axes*, and a mesh has *dimensions*. A rank lies at a *coordinate* on the mesh, and its
block has an *index* among the tensor's blocks. `Split` relates those with numbers alone, so it is
cached. `Shards` adds the mesh, and all that needs PyTorch.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node

from anypad._backends.dtensor.linear import LinearMap, empty, map_of
from anypad._backends.torch.private import set_shard_strides, timeout_of
from anypad._backends.torch.toolkit import needs_gradient
from anypad._layout import dense_strides, stride_order
from anypad._steps.boxes import Blocks, lengths
from anypad._types import Box, Shape

if TYPE_CHECKING:  # The package is slow to import, and not in every build.
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

_Other = TypeVar("_Other")

# Each mesh's ranks, cached because a mesh is slow to list them.
_RANKS: WeakKeyDictionary[DeviceMesh, np.ndarray] = WeakKeyDictionary()
# For each world, the started group of each mesh and of the dimensions that split a tensor on it.
_GROUPS: WeakKeyDictionary[
    ProcessGroup, WeakValueDictionary[tuple[DeviceMesh, Shape], ProcessGroup]
] = WeakKeyDictionary()


def is_dtensor(x: object) -> TypeGuard[DTensor]:
    return hasattr(x, "device_mesh") and isinstance(x, Tensor)


@dataclass(frozen=True, eq=False)
class Split:
    """How a tensor is split over a mesh, and this rank's place in it. Equal ones are one object."""

    mesh_shape: Shape
    coordinate: Shape  # This rank's, on the mesh.
    axes: tuple[int | None, ...]  # For each dimension of the mesh, the axis that it splits.
    order: Shape  # The tensor's axes in memory, outermost first.

    @functools.cached_property
    def splitting(self) -> Shape:
        """The dimensions of the mesh that split any axis."""
        return tuple(
            dimension
            for dimension, axis in enumerate(self.axes)
            if axis is not None and self.mesh_shape[dimension] > 1
        )

    @functools.cached_property
    def dimensions(self) -> tuple[Shape, ...]:
        """For each axis, the dimensions of the mesh that split it, outermost first."""
        return tuple(
            tuple(dimension for dimension in self.splitting if self.axes[dimension] == axis)
            for axis in range(len(self.order))
        )

    @functools.cached_property
    def index(self) -> Shape:
        """The index of this rank's block."""

        def place(dimensions: Shape) -> int:
            found = 0
            for dimension in dimensions:
                found = found * self.mesh_shape[dimension] + self.coordinate[dimension]
            return found

        return tuple(map(place, self.dimensions))

    @functools.cached_property
    def counts(self) -> Shape:
        """The number of blocks along each axis."""
        return tuple(math.prod(self.mesh_shape[d] for d in each) for each in self.dimensions)

    def coordinate_of(self, index: Shape) -> Shape:
        """Where a block is. Among replicas, it is the one nearest this rank."""
        coordinate = [*self.coordinate]
        for place, dimensions in zip(index, self.dimensions, strict=True):
            for dimension in reversed(dimensions):
                place, coordinate[dimension] = divmod(place, self.mesh_shape[dimension])
        return tuple(coordinate)

    def blocks(self, shape: Shape) -> Blocks:
        """The blocks of a tensor of this shape."""
        counts = [tuple(self.mesh_shape[d] for d in each) for each in self.dimensions]
        return Blocks.of([*map(_chunks, shape, counts)])


_split_of = functools.lru_cache(maxsize=256)(Split)


@functools.lru_cache(maxsize=1024)
def own_shape(split: Split, shape: Shape) -> Shape:
    """The shape of this rank's block."""
    return lengths(split.blocks(shape).box(split.index))


@functools.lru_cache(maxsize=256)
def _chunks(size: int, counts: Shape) -> Shape:
    """The lengths that `torch.chunk` gives, when applied once for each count in turn.

    The last chunks may be short or empty.
    """
    if not counts:
        return (size,)
    most = math.ceil(size / counts[0])
    outer = [min(most, max(0, size - place * most)) for place in range(counts[0])]
    return tuple(length for each in outer for length in _chunks(each, counts[1:]))


class Shards:
    """How a DTensor is split over its mesh, and this rank's place in it.

    Any placement but a plain `Shard`, such as `Partial`, is redistributed to `Replicate`.
    """

    def __init__(self, x: DTensor) -> None:
        self.mesh = mesh = x.device_mesh
        coordinate = mesh.get_coordinate()
        self.is_member = coordinate is not None
        coordinate = tuple(coordinate or (0,) * mesh.ndim)
        self.split, self.placements = _read_placements(
            tuple(mesh.shape), coordinate, tuple(x.placements), x.shape, x.stride()
        )

    def along(self, axes: Sequence[int | None], order: Shape | None = None) -> Shards:
        """Shards on the same mesh, whose dimensions split these axes."""
        other, split = copy.copy(self), self.split
        order = split.order if order is None else order
        other.split = _split_of(split.mesh_shape, split.coordinate, tuple(axes), order)
        other.placements = _placements(other.split)
        return other

    def with_ndim(self, ndim: int) -> Shards:
        """The shards of a tensor that has more or fewer axes in front."""
        added = ndim - len(self.split.order)
        axes = [None if a is None or a + added < 0 else a + added for a in self.split.axes]
        kept = [axis + added for axis in self.split.order if axis + added >= 0]
        return self.along(axes, order=(*range(added), *kept))

    def is_split(self, axis: int) -> bool:
        return bool(self.split.dimensions[axis])

    def blocks(self, shape: Shape) -> Blocks:
        """The blocks of a tensor that has this shape and these placements."""
        return self.split.blocks(shape)

    def own_box(self, shape: Shape) -> Box:
        """This rank's block of such a tensor."""
        return self.blocks(shape).box(self.split.index)

    def rank_at(self, coordinate: Shape) -> int:
        ranks = _RANKS.get(self.mesh)
        if ranks is None:
            ranks = _RANKS[self.mesh] = self.mesh.mesh.numpy()
        return int(ranks[coordinate])

    def group(self, device: torch.device) -> ProcessGroup | None:
        """A process group of the mesh's own backend that holds all blocks. All ranks must ask.

        A group's first operation needs all its ranks on NCCL, and in an exchange some may have
        nothing to send. So it is started with a barrier.
        """
        splitting = self.split.splitting
        if not splitting:
            return None
        world = dist.group.WORLD
        assert world is not None
        groups = _GROUPS.get(world)
        if groups is None:
            groups = _GROUPS[world] = WeakValueDictionary()
        group = groups.get((self.mesh, splitting))
        if group is None:
            group = self._spanning_group(world, device)
            dist.barrier(group, device_ids=None if device.type == "cpu" else [device.index])
            groups[self.mesh, splitting] = group
        return group

    def _spanning_group(self, world: ProcessGroup, device: torch.device) -> ProcessGroup:
        splitting = self.split.splitting
        first = self.mesh.get_group(splitting[0])
        backend = dist.get_backend(first)
        if self.mesh.size() == dist.get_world_size() and backend == dist.get_backend():
            return world
        if len(splitting) == 1:
            return first
        ranks, timeout = self.mesh.mesh.flatten().tolist(), timeout_of(first, device)
        group: ProcessGroup = dist.new_group(
            ranks, timeout, backend, use_local_synchronization=True
        )
        return group

    def local(self, x: DTensor) -> Tensor:
        """This rank's shard."""
        if tuple(x.placements) != self.placements:
            x = x.redistribute(placements=self.placements)
        if x.requires_grad:
            local = x.to_local()
        else:
            with torch.no_grad():  # It is quicker.
                local = x.to_local()
        expected = own_shape(self.split, tuple(x.shape))
        if self.is_member and tuple(local.shape) != expected:
            raise ValueError(
                f"this rank's shard has shape {tuple(local.shape)}, but a DTensor of shape "
                f"{tuple(x.shape)} with placements {self.placements} has {expected} here. Split it "
                "as torch.chunk does, which distribute_tensor follows"
            )
        return local

    def whole(self, local: Tensor, shape: Shape) -> DTensor:
        """The DTensor of the given shape whose shard on this rank is `local`."""
        from torch.distributed.tensor import DTensor

        assert not self.is_member or local.shape == own_shape(self.split, shape)
        order = self.split.order
        if self.is_member and not local.permute(order).is_contiguous():
            local = empty(local, tuple(local.shape), order).copy_(local)
        strides = dense_strides(shape, order, 1)
        y = DTensor.from_local(
            local, self.mesh, self.placements, shape=torch.Size(shape), stride=strides
        )
        if self.is_member and 1 in local.shape:
            # `from_local` changes the stride of such an axis, and norms read the format from it.
            set_shard_strides(y, dense_strides(tuple(local.shape), order, 1))
        return y

    def shared(
        self, *operands: Tensor | _Other, over: Sequence[int] | None = None
    ) -> list[Tensor | _Other]:
        """Weights or fills that all ranks use, as local tensors with all-reduced gradients.

        `over` has the dimensions of the mesh to sum over, if not all that split the tensor.
        """
        whole = [each.full_tensor() if is_dtensor(each) else each for each in operands]
        tracked = {
            place: each
            for place, each in enumerate(whole)
            if isinstance(each, Tensor) and needs_gradient(each)
        }
        dimensions = self.split.splitting if over is None else over
        if tracked and dimensions:
            share = LinearMap(_unchanged, _AllReduce(self.mesh, dimensions))
            for place, tensor in zip(tracked, share(*tracked.values()), strict=True):
                whole[place] = tensor
        return whole

    def all_reduce(self, local: Tensor) -> Tensor:
        """Sums a tensor over the blocks. It is the transpose of `shared`."""
        (total,) = LinearMap(_AllReduce(self.mesh, self.split.splitting), _unchanged)(local)
        return total


@dataclass(frozen=True)
class _AllReduce:
    """Sums tensors over some dimensions of a mesh, as one, since each message has a cost."""

    mesh: DeviceMesh
    dimensions: Sequence[int]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        total = torch.cat([tensor.reshape(-1) for tensor in tensors])
        for dimension in self.dimensions:
            dist.all_reduce(total, group=self.mesh.get_group(dimension))
        parts = zip(total.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        return [part.view(like.shape).to(like.dtype, copy=True) for part, like in parts]


def _unchanged(*tensors: Tensor) -> Sequence[Tensor]:
    return [tensor.view_as(tensor) for tensor in tensors]


def is_all_reduce(node: Node) -> bool:
    """True for the autograd node of a sum over the ranks, which is the same on all of them."""
    linear_map = map_of(node)
    return linear_map is not None and isinstance(linear_map.forward, _AllReduce)


def member_shards(x: DTensor) -> Shards:
    """The shards of `x`. Raises if this rank is not in its mesh."""
    shards = Shards(x)
    if not shards.is_member:
        raise ValueError(
            "this rank is not in the DTensor's mesh, so it has no shard to compute on. "
            "Make the call only on the ranks of the mesh"
        )
    return shards


@functools.lru_cache(maxsize=256)
def _read_placements(
    mesh_shape: Shape,
    coordinate: Shape,
    placements: tuple[Placement, ...],
    shape: Shape,
    strides: Shape,
) -> tuple[Split, tuple[Placement, ...]]:
    from torch.distributed.tensor import Shard

    axes = tuple(p.dim % len(shape) if type(p) is Shard else None for p in placements)
    split = _split_of(mesh_shape, coordinate, axes, stride_order(tuple(shape), strides, 1))
    return split, _placements(split)


def _placements(split: Split) -> tuple[Placement, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return tuple(Replicate() if axis is None else Shard(axis) for axis in split.axes)

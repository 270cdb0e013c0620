"""Where a DTensor's cells lie: the block of each rank, and the rank of each block."""

import functools
import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist

from anypad._backends.dtensor.linear import empty, linear
from anypad._backends.torch.private import set_shard_strides, timeout_of
from anypad._backends.torch.toolkit import needs_gradient
from anypad._layout import dense_strides, stride_order
from anypad._steps.boxes import Blocks, lengths
from anypad._types import Array, Shape

# Each mesh's ranks, cached because a mesh is slow to list them.
_RANKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
# For each world, the started group of each mesh and of the dimensions that split a tensor on it.
_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_dtensor(x: Any) -> bool:
    return hasattr(x, "device_mesh") and isinstance(x, torch.Tensor)


class Shards:
    """How a DTensor is split over its mesh, and this rank's place in it.

    Any placement but a plain `Shard`, such as `Partial`, is redistributed to `Replicate`.
    """

    def __init__(self, x: Array) -> None:
        from torch.distributed.tensor import Replicate, Shard  # Slow, and not in every build.

        self.mesh, self.shape = x.device_mesh, tuple(x.shape)
        self.placements = tuple(p if type(p) is Shard else Replicate() for p in x.placements)
        self.order = stride_order(self.shape, tuple(x.stride()), 1)
        # For each axis, the dimensions of the mesh that split it, outermost first.
        self._dimensions: list[list[int]] = [[] for _ in self.shape]
        for dimension, placement in enumerate(self.placements):
            if isinstance(placement, Shard) and self.mesh.size(dimension) > 1:
                self._dimensions[placement.dim].append(dimension)
        self._counts = tuple(tuple(map(self.mesh.size, each)) for each in self._dimensions)
        self.is_member = self.mesh.get_coordinate() is not None
        self._coordinate = tuple(self.mesh.get_coordinate() or (0,) * self.mesh.ndim)
        self.index = tuple(map(self._place, self._dimensions))

    def _place(self, dimensions: list[int]) -> int:
        place = 0
        for dimension in dimensions:
            place = place * self.mesh.size(dimension) + self._coordinate[dimension]
        return place

    def is_split(self, axis: int) -> bool:
        return bool(self._dimensions[axis])

    def blocks(self, shape: Shape) -> Blocks:
        """The blocks of a tensor that has this shape and these placements."""
        return Blocks.of([*map(_chunks, shape, self._counts)])

    def rank_of(self, index: Shape) -> int:
        """The global rank that holds a block.

        Among replicas, it picks the one with this rank's coordinates on the other mesh dimensions.
        """
        coordinate = [*self._coordinate]
        for place, dimensions in zip(index, self._dimensions, strict=True):
            for dimension in reversed(dimensions):
                place, coordinate[dimension] = divmod(place, self.mesh.size(dimension))
        if self.mesh not in _RANKS:
            _RANKS[self.mesh] = self.mesh.mesh.numpy()
        return int(_RANKS[self.mesh][tuple(coordinate)])

    def group(self, device: torch.device) -> Any:
        """A process group of the mesh's own backend that holds all blocks. All ranks must ask.

        A group's first operation needs all its ranks on NCCL, and in an exchange some may have
        nothing to send. So it is started with a barrier.
        """
        splitting = tuple(sorted(each for axis in self._dimensions for each in axis))
        if not splitting:
            return None
        groups, key = (
            _GROUPS.setdefault(dist.group.WORLD, WeakValueDictionary()),
            (self.mesh, splitting),
        )
        if key not in groups:
            group = self._spanning_group(splitting, device)
            dist.barrier(group, device_ids=None if device.type == "cpu" else [device.index])
            groups[key] = group
        return groups[key]

    def _spanning_group(self, splitting: Shape, device: torch.device) -> Any:
        first = self.mesh.get_group(splitting[0])
        backend = dist.get_backend(first)
        if self.mesh.size() == dist.get_world_size() and backend == dist.get_backend():
            return dist.group.WORLD
        if len(splitting) == 1:
            return first
        ranks, timeout = self.mesh.mesh.flatten().tolist(), timeout_of(first, device)
        return dist.new_group(ranks, timeout, backend, use_local_synchronization=True)

    def local(self, x: Array) -> Array:
        if tuple(x.placements) != self.placements:
            x = x.redistribute(placements=self.placements)
        local, expected = x.to_local(), lengths(self.blocks(tuple(x.shape)).box(self.index))
        if self.is_member and tuple(local.shape) != expected:
            raise ValueError(
                f"this rank's shard has shape {tuple(local.shape)}, but a DTensor of shape "
                f"{tuple(x.shape)} with placements {self.placements} has {expected} here. Split it "
                "as torch.chunk does, which distribute_tensor follows"
            )
        return local

    def whole(self, local: Array, shape: Shape) -> Array:
        """The DTensor of the given shape whose shard on this rank is `local`."""
        from torch.distributed.tensor import DTensor

        assert not self.is_member or local.shape == lengths(self.blocks(shape).box(self.index))
        if self.is_member and not local.permute(self.order).is_contiguous():
            local = empty(local, tuple(local.shape), self.order).copy_(local)
        strides = dense_strides(shape, self.order, 1)
        y = DTensor.from_local(
            local, self.mesh, self.placements, shape=torch.Size(shape), stride=strides
        )
        if self.is_member and 1 in local.shape:
            # `from_local` changes the stride of such an axis, and norms read the format from it.
            set_shard_strides(y, dense_strides(tuple(local.shape), self.order, 1))
        return y

    def shared(self, *operands: Any) -> list[Any]:
        """Weights or fills that all ranks use, as local tensors with all-reduced gradients."""
        found = [each.full_tensor() if is_dtensor(each) else each for each in operands]
        places = [i for i, each in enumerate(found) if each is not None and needs_gradient(each)]
        if places and any(self._dimensions):
            tracked = linear(_same, self._sums, *[found[place] for place in places])
            for place, tensor in zip(places, tracked, strict=True):
                found[place] = tensor
        return found

    def sum(self, local: Array) -> Array:
        """All-reduces a tensor over the blocks. It is the transpose of `shared`."""
        return linear(self._sums, _same, local)[0]

    def _sums(self, *tensors: Array) -> Sequence[Array]:
        """All-reduces several tensors as one, since small messages have a fixed cost."""
        total = torch.cat([tensor.reshape(-1) for tensor in tensors])
        for dimension in sorted(each for axis in self._dimensions for each in axis):
            dist.all_reduce(total, group=self.mesh.get_group(dimension))
        parts = zip(total.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        return [part.view(like.shape).to(like.dtype, copy=True) for part, like in parts]


def _same(*tensors: Array) -> Sequence[Array]:
    return [tensor.view_as(tensor) for tensor in tensors]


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

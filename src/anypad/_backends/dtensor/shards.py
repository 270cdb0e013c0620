"""A DTensor on its mesh: its shard on this rank, and the ranks that hold the others."""

import copy
import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist

from anypad._backends.dtensor.linear import empty, linear
from anypad._backends.dtensor.splits import Split, own_shape, split_of
from anypad._backends.torch.private import set_shard_strides, timeout_of
from anypad._backends.torch.toolkit import needs_gradient
from anypad._layout import dense_strides, stride_order
from anypad._steps.boxes import Blocks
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
        self.mesh = x.device_mesh
        coordinate = self.mesh.get_coordinate()
        self.is_member = coordinate is not None
        where = tuple(self.mesh.shape), tuple(coordinate or (0,) * self.mesh.ndim)
        self.split, self.placements = _read(*where, tuple(x.placements), x.shape, x.stride())

    def along(self, axes: Sequence[int | None], order: Shape | None = None) -> "Shards":
        """Shards on the same mesh, whose dimensions split these axes."""
        other, split = copy.copy(self), self.split
        order = split.order if order is None else order
        other.split = split_of(split.mesh_shape, split.coordinate, tuple(axes), order)
        other.placements = _placements(other.split)
        return other

    def for_rank(self, rank: int) -> "Shards":
        """The shards of a tensor that has more or fewer axes in front."""
        more = rank - len(self.split.order)
        axes = [None if a is None or a + more < 0 else a + more for a in self.split.axes]
        order = *range(more), *[axis + more for axis in self.split.order if axis + more >= 0]
        return self.along(axes, order)

    def is_split(self, axis: int) -> bool:
        return bool(self.split.dimensions[axis])

    def blocks(self, shape: Shape) -> Blocks:
        """The blocks of a tensor that has this shape and these placements."""
        return self.split.blocks(shape)

    def rank_at(self, coordinate: Shape) -> int:
        ranks = _RANKS.get(self.mesh)
        if ranks is None:
            ranks = _RANKS[self.mesh] = self.mesh.mesh.numpy()
        return int(ranks[coordinate])

    def group(self, device: torch.device) -> Any:
        """A process group of the mesh's own backend that holds all blocks. All ranks must ask.

        A group's first operation needs all its ranks on NCCL, and in an exchange some may have
        nothing to send. So it is started with a barrier.
        """
        splitting = self.split.splitting
        if not splitting:
            return None
        groups = _GROUPS.get(dist.group.WORLD)
        if groups is None:
            groups = _GROUPS[dist.group.WORLD] = WeakValueDictionary()
        group = groups.get((self.mesh, splitting))
        if group is None:
            group = self._spanning_group(splitting, device)
            dist.barrier(group, device_ids=None if device.type == "cpu" else [device.index])
            groups[self.mesh, splitting] = group
        return group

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

    def whole(self, local: Array, shape: Shape) -> Array:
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

    def shared(self, *operands: Any, over: Sequence[int] | None = None) -> list[Any]:
        """Weights or fills that all ranks use, as local tensors with all-reduced gradients.

        `over` has the dimensions of the mesh to sum over, if not all that split the tensor.
        """
        found = [each.full_tensor() if is_dtensor(each) else each for each in operands]
        places = [i for i, each in enumerate(found) if each is not None and needs_gradient(each)]
        dimensions = self.split.splitting if over is None else over
        if places and dimensions:
            sums = functools.partial(self._sums, dimensions)
            tracked = linear(_same, sums, *[found[place] for place in places])
            for place, tensor in zip(places, tracked, strict=True):
                found[place] = tensor
        return found

    def sum(self, local: Array) -> Array:
        """All-reduces a tensor over the blocks. It is the transpose of `shared`."""
        return linear(functools.partial(self._sums, self.split.splitting), _same, local)[0]

    def _sums(self, dimensions: Sequence[int], *tensors: Array) -> Sequence[Array]:
        """All-reduces several tensors as one, since small messages have a fixed cost."""
        total = torch.cat([tensor.reshape(-1) for tensor in tensors])
        for dimension in dimensions:
            dist.all_reduce(total, group=self.mesh.get_group(dimension))
        parts = zip(total.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        return [part.view(like.shape).to(like.dtype, copy=True) for part, like in parts]


def _same(*tensors: Array) -> Sequence[Array]:
    return [tensor.view_as(tensor) for tensor in tensors]


def member_shards(x: Array) -> Shards:
    """The shards of `x`. Raises if this rank is not in its mesh."""
    shards = Shards(x)
    if not shards.is_member:
        raise ValueError(
            "this rank is not in the DTensor's mesh, so it has no shard to compute on. "
            "Make the call only on the ranks of the mesh"
        )
    return shards


@functools.lru_cache(maxsize=256)
def _read(
    mesh_shape: Shape, coordinate: Shape, placements: tuple[Any, ...], shape: Shape, strides: Shape
) -> tuple[Split, tuple[Any, ...]]:
    from torch.distributed.tensor import Shard  # Slow, and not in every build.

    axes = tuple(p.dim % len(shape) if type(p) is Shard else None for p in placements)
    split = split_of(mesh_shape, coordinate, axes, stride_order(tuple(shape), strides, 1))
    return split, _placements(split)


def _placements(split: Split) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return tuple(Replicate() if axis is None else Shard(axis) for axis in split.axes)

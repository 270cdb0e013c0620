"""How a JAX array is split over a mesh."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from anypad._backends.jax import private
from anypad._steps.boxes import Blocks
from anypad._types import Shape

_Results = TypeVar("_Results")


@dataclass(frozen=True)
class Partition:
    """Which axes of a mesh split each axis of an array."""

    mesh: Mesh | AbstractMesh
    spec: PartitionSpec
    manual: frozenset[Hashable]  # The mesh axes that `shard_map` takes over.

    def names(self, axis: int) -> tuple[Hashable, ...]:
        """The mesh axes that split one axis of the array, outermost first."""
        entry = self.spec[axis] if axis < len(self.spec) else None
        if entry is None:
            return ()
        return entry if isinstance(entry, tuple) else (entry,)

    @property
    def splitting(self) -> tuple[Hashable, ...]:
        """The mesh axes that split the array, in the mesh's order, as `ppermute` counts devices."""
        used = [name for axis in range(len(self.spec)) for name in self.names(axis)]
        return tuple(name for name in self.mesh.axis_names if name in used)

    def count(self, names: Sequence[Hashable]) -> int:
        """How many blocks these mesh axes make."""
        return math.prod(self.mesh.shape[name] for name in names)

    def blocks(self, shape: Shape) -> Blocks:
        counts = [self.count(self.names(axis)) for axis in range(len(shape))]
        return Blocks.of([(size // n,) * n for size, n in zip(shape, counts, strict=True)])

    def indices(self, ndim: int) -> list[Shape]:
        """The index of each device's block, for an array of `ndim` axes."""

        def place(coordinate: dict[Hashable, int], axis: int) -> int:
            found = 0
            for name in self.names(axis):
                found = found * self.mesh.shape[name] + coordinate[name]
            return found

        devices = itertools.product(*[range(self.mesh.shape[name]) for name in self.splitting])
        coordinates = [dict(zip(self.splitting, device, strict=True)) for device in devices]
        return [tuple(place(each, axis) for axis in range(ndim)) for each in coordinates]

    def map(
        self, function: Callable[..., _Results], specs: Sequence[object], *inputs: object
    ) -> _Results:
        """Runs a function on each device. All of its results are split as the array is."""
        mapped = jax.shard_map(
            function,
            mesh=self.mesh,
            axis_names=self.manual,
            in_specs=tuple(specs),
            out_specs=self.spec,
        )
        return mapped(*inputs)

    def along(self, names: Sequence[tuple[Hashable, ...]]) -> "Partition":
        """A partition over the same mesh, with these mesh axes for each axis of the array."""
        return replace(self, spec=PartitionSpec(*[each or None for each in names]))


def shards_of(x: jax.Array) -> Partition | None:
    """How `x` is sharded. None if it is not, or if the compiler has yet to choose how."""
    known = private.concrete_value(x)
    sharding = jax.typeof(x).sharding if known is None else known.sharding
    if not isinstance(sharding, NamedSharding) or 0 in x.shape:
        return None
    mesh = sharding.mesh
    manual = mesh.explicit_axes if known is None else mesh.axis_names
    partition = Partition(mesh, sharding.spec, frozenset(manual))
    return partition if partition.count(partition.splitting) > 1 else None

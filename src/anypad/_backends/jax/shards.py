"""How a JAX array is split over a mesh."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from anypad._backends.jax import private
from anypad._steps.boxes import Blocks
from anypad._types import Array, Shape


@dataclass(frozen=True)
class Shards:
    mesh: Any
    spec: PartitionSpec
    manual: frozenset[Hashable]  # The mesh axes that `shard_map` takes over.

    def names(self, axis: int) -> tuple[Hashable, ...]:
        """The mesh axes that split one axis of the array, outermost first."""
        entry = self.spec[axis] if axis < len(self.spec) else None
        return () if entry is None else entry if isinstance(entry, tuple) else (entry,)

    @property
    def splitting(self) -> tuple[Hashable, ...]:
        """The mesh axes that split the array, in the mesh's order, as `ppermute` counts devices."""
        used = [name for axis in range(len(self.spec)) for name in self.names(axis)]
        return tuple(name for name in self.mesh.axis_names if name in used)

    def count(self, names: Sequence[Hashable]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def blocks(self, shape: Shape) -> Blocks:
        counts = [self.count(self.names(axis)) for axis in range(len(shape))]
        return Blocks.of([(size // n,) * n for size, n in zip(shape, counts, strict=True)])

    def indices(self, rank: int) -> list[Shape]:
        """The index of each device's block, for an array of `rank` axes."""

        def place(at: dict[Hashable, int], names: Sequence[Hashable]) -> int:
            return sum(at[name] * self.count(names[i + 1 :]) for i, name in enumerate(names))

        devices = itertools.product(*[range(self.mesh.shape[name]) for name in self.splitting])
        places = [dict(zip(self.splitting, device, strict=True)) for device in devices]
        return [tuple(place(at, self.names(axis)) for axis in range(rank)) for at in places]

    def map(self, function: Callable[..., Any], specs: Sequence[Any], *inputs: Any) -> Any:
        """Runs a function on each device. All of its results are split as the array is."""
        options = {"mesh": self.mesh, "axis_names": self.manual, "out_specs": self.spec}
        return jax.shard_map(function, in_specs=tuple(specs), **options)(*inputs)

    def along(self, names: Sequence[tuple[Hashable, ...]]) -> "Shards":
        """Shards on the same mesh, with these mesh axes for each axis of the array."""
        return replace(self, spec=PartitionSpec(*[each or None for each in names]))


def shards_of(x: Array) -> Shards | None:
    """How `x` is sharded. None if it is not, or if the compiler has yet to choose how."""
    known = private.concrete_value(x)
    sharding = jax.typeof(x).sharding if known is None else known.sharding
    if not isinstance(sharding, NamedSharding) or 0 in x.shape:
        return None
    mesh = sharding.mesh
    manual = mesh.explicit_axes if known is None else mesh.axis_names
    shards = Shards(mesh, sharding.spec, frozenset(manual))
    return shards if shards.count(shards.splitting) > 1 else None

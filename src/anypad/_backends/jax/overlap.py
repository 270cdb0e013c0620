"""`map_overlap` on a sharded JAX array: `ppermute` moves the pieces, within `shard_map`.

All devices run one program, but those at an edge have different work from the rest. So each picks
its own branch of a `switch`. The messages go in *rounds*: all that have the same size and the same
offset round the mesh form one permutation. JAX transposes all this for the gradient.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from anypad._backends.jax import private
from anypad._backends.jax.toolkit import toolkit_of
from anypad._backends.stencil import Stencil
from anypad._engines.portable.blocks import Part, cut, parts_of, pieces_of
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, lengths
from anypad._steps.halos import Halo, Halos, Piece, halos_of, with_halos
from anypad._toolkit import is_number
from anypad._types import Array, Shape


@dataclass(frozen=True)
class Shards:
    """How a JAX array is split over a mesh."""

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

    def map(self, function: Callable[..., Array], x: Array, *whole: Array) -> Array:
        specs = self.spec, *[PartitionSpec()] * len(whole)
        options = {"mesh": self.mesh, "axis_names": self.manual}
        return jax.shard_map(function, in_specs=specs, out_specs=self.spec, **options)(x, *whole)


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


def map_shards(stencil: Stencil, x: Array, plan: Plan, fills: Fills) -> Array:
    shards = shards_of(x)
    assert shards is not None
    blocks, is_tracked = shards.blocks(plan.shape), isinstance(x, jax.core.Tracer)
    wanted, info = with_halos(blocks, plan), toolkit_of(x).info
    halos = halos_of(plan, fills, blocks, wanted, info, is_tracked=is_tracked)
    operands = [np.asarray(f, x.dtype) if is_number(f) else f for f in distinct_fills(fills)]
    # The halo exchange is a separate stage, so that it is compiled once, whatever function follows.
    return shards.map(stencil.on(blocks), _padded_blocks(shards, halos, x, *operands))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _padded_blocks(shards: Shards, halos: Halos, x: Array, *operands: Array) -> Array:
    whole = [
        jax.sharding.reshard(fill, NamedSharding(shards.mesh, PartitionSpec()))
        if any(jax.typeof(fill).sharding.spec)
        else fill
        for fill in operands
    ]
    return shards.map(functools.partial(_padded_block, shards, halos), x, *whole)


def _padded_block(shards: Shards, halos: Halos, block: Array, *operands: Array) -> Array:
    kit, names, indices = toolkit_of(block), shards.splitting, shards.indices(block.ndim)
    # A fill's gradient is summed over the mesh, which must not happen within a branch.
    operands = tuple(_varying(fill, names) for fill in operands)

    def branch(cases: Sequence[Any], make: Callable[[Any], Array]) -> Array:
        """Calls `make` on this device's entry of `cases`, through a `switch` if they differ."""
        distinct = [*dict.fromkeys(cases)]
        if len(distinct) == 1:
            return make(distinct[0])
        number = jnp.asarray([*map(distinct.index, cases)])[jax.lax.axis_index(names)]
        return jax.lax.switch(number, [functools.partial(make, case) for case in distinct])

    def round_of(pieces: Sequence[Piece]) -> Hashable:
        way = tuple(by % n for by, n in zip(pieces[0].offset, halos.blocks.counts, strict=True))
        return way, sum(piece.size for piece in pieces)

    def pack(pieces: Sequence[Piece]) -> Array:
        return jnp.concatenate([cut(kit, block, piece).ravel() for piece in pieces])

    rounds: dict[Hashable, dict[int, tuple[int, tuple[Piece, ...]]]] = {}
    for sender, owner in enumerate(indices):
        for reader, pieces in halos.outgoing(owner).items():
            rounds.setdefault(round_of(pieces), {})[sender] = indices.index(reader), (*pieces,)
    received = {}
    for key, sent in rounds.items():
        idle = next(iter(sent.values()))  # A dummy message, for devices that send nothing.
        message = branch([sent.get(sender, idle)[1] for sender in range(len(indices))], pack)
        pairs = [(sender, reader) for sender, (reader, _) in sent.items()]
        received[key] = jax.lax.ppermute(message, names, pairs)

    def make(halo: Halo) -> Array:
        found: dict[int, Array] = {}
        for offset, numbers in halo.by_offset.items():
            if any(offset):
                pieces = [halo.pieces[number] for number in numbers]
                cells = _unpacked(received[round_of(pieces)], pieces)
                found.update(zip(numbers, cells, strict=True))
        ordered = pieces_of(kit, halo, block, found)
        return _assemble(parts_of(kit, halo, ordered, operands, _assemble), lengths(halo.box))

    return branch([halos.halo(index) for index in indices], make)


def _varying(array: Array, names: Sequence[Hashable]) -> Array:
    if hasattr(jax.lax, "pcast"):  # JAX 0.8.0 has the older name.
        return jax.lax.pcast(array, names, to="varying")
    return jax.lax.pvary(array, names)  # type: ignore[attr-defined]


def _unpacked(message: Array, pieces: Sequence[Piece]) -> list[Array]:
    spans = itertools.pairwise(itertools.accumulate([piece.size for piece in pieces], initial=0))
    return [message[a:b].reshape(piece.shape) for (a, b), piece in zip(spans, pieces, strict=True)]


def _assemble(parts: Sequence[Part], shape: Shape) -> Array:
    """Builds an array from parts.

    The largest is padded, and XLA writes the others into the result in place.
    """
    (box, whole), *others = sorted(parts, key=lambda part: -part[1].size)
    widths = [(start, size - stop, 0) for (start, stop), size in zip(box, shape, strict=True)]
    whole = jax.lax.pad(whole, jnp.zeros((), whole.dtype), widths)
    for box, part in others:
        whole = jax.lax.dynamic_update_slice(whole, part, [start for start, _ in box])
    return whole

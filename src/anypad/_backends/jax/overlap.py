"""`map_overlap` on a sharded JAX array: `ppermute` moves the pieces, within `shard_map`.

All devices run one program, but those at an edge have different work from the rest. So each picks
its own branch of a `switch`. The messages go in *rounds*: all that have the same size, dtype and
offset round the mesh form one permutation, for all fields.
JAX transposes all this for the gradient.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from anypad._backends.jax import private
from anypad._backends.jax.shards import Shards, shards_of
from anypad._backends.jax.toolkit import toolkit_of
from anypad._backends.stencil import Field, Results, Stencil, check_lengths, grid_shape
from anypad._checks import type_name
from anypad._engines.portable.blocks import Part, cut, parts_of, pieces_of
from anypad._spec.fills import distinct_fills
from anypad._steps.boxes import lengths
from anypad._steps.halos import Halo, Halos, Piece, halos_of, stand_ins, with_halos
from anypad._types import Array, Shape

_Message: TypeAlias = tuple[tuple[int, Piece], ...]  # Each piece with the number of its field.


class _Route(NamedTuple):
    """How one field is split, and what its blocks need."""

    spec: PartitionSpec
    halos: Halos


def as_jax_array(x: Array) -> Array:
    if not isinstance(x, (jax.Array, np.ndarray)) or isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"beside JAX's, a field must be a NumPy array, not a {type_name(x)}")
    return jnp.asarray(x)


def map_shards(stencil: Stencil, fields: Sequence[Field]) -> Results:
    """The fills of the fields are arrays."""
    grid, shape = (
        _grid_of([field.array for field in fields]),
        grid_shape([f.plan.shape for f in fields]),
    )
    arrays, routes = [], []
    for x, plan, fills in fields:
        shards = grid.along([grid.names(a) if x.shape[a] == n else () for a, n in enumerate(shape)])
        blocks, is_tracked = shards.blocks(plan.shape), isinstance(x, jax.core.Tracer)
        job = plan, stand_ins(fills), blocks, with_halos(blocks, plan), toolkit_of(x).info
        routes.append(_Route(shards.spec, halos_of(*job, is_tracked=is_tracked)))
        arrays.append(_split_as(x, shards))
    # The halo exchange is a separate stage, so that it is compiled once, whatever function follows.
    padded = _padded_blocks(grid, (*routes,), arrays, [distinct_fills(f.fills) for f in fields])
    return _call_on_blocks(stencil._replace(counts=grid.blocks(shape).counts), grid, padded)


def _grid_of(arrays: Sequence[Array]) -> Shards:
    """How the grid is split: along each axis that any field is split along."""
    found = [shards for shards in map(shards_of, arrays) if shards is not None]
    first = max(found, key=lambda shards: isinstance(shards.mesh, AbstractMesh))
    axes = range(arrays[0].ndim)
    names = [{shards.names(axis) for shards in found} - {()} for axis in axes]
    used = [name for each in names for entry in each for name in entry]
    meshes = {shards.mesh.abstract_mesh for shards in found}
    if len(meshes) > 1 or any(len(each) > 1 for each in names) or len({*used}) < len(used):
        raise ValueError(
            f"the fields are split differently, as {[shards.spec for shards in found]}, or over "
            "different meshes. Reshard them first"
        )
    grid = first.along([each.pop() if each else () for each in names])
    check_lengths([x.shape for x in arrays], [*filter(grid.names, axes)], "split")
    return grid


def _split_as(x: Array, shards: Shards) -> Array:
    """Slices a field that every device holds whole along some axis."""
    own, axes = shards_of(x), range(x.ndim)
    if own is not None and all(own.names(axis) == shards.names(axis) for axis in axes):
        return x
    sharding = NamedSharding(shards.mesh, shards.spec)
    if isinstance(shards.mesh, AbstractMesh):
        return jax.sharding.reshard(x, sharding)
    return jax.device_put(x, sharding)


def _call_on_blocks(stencil: Stencil, grid: Shards, padded: Sequence[Array]) -> Results:
    """`shard_map` wants the results' layout in advance, so new axes leave it at the back."""
    rank, ranks = len(stencil.widths), {}

    def call(*blocks: Array) -> list[Array]:
        results = stencil(blocks)
        ranks.update({name: y.ndim for name, y in results.items()})
        return [_grid_first(y, y.ndim - rank) for y in results.values()]

    try:
        found = grid.map(call, [grid.spec] * len(padded), *padded)
    except NotImplementedError as error:
        if "Closing over" in str(error):
            error.add_note(
                "map_overlap runs the function in shard_map. Give that array as a field, as in "
                "map_overlap(function, {'u': u, 'weight': weight}, ...)."
            )
        raise
    return {
        name: _grid_last(y, n - rank) for (name, n), y in zip(ranks.items(), found, strict=True)
    }


def _grid_first(y: Array, new: int) -> Array:
    if new < 0:
        return y[(None,) * -new]
    return jnp.moveaxis(y, range(new), range(-new, 0)) if new else y


def _grid_last(y: Array, new: int) -> Array:
    if new < 0:
        return jnp.squeeze(y, range(-new))
    return jnp.moveaxis(y, range(-new, 0), range(new)) if new else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _padded_blocks(
    grid: Shards, routes: Sequence[_Route], arrays: list[Array], operands: list[list[Array]]
) -> Any:
    def whole(fill: Array) -> Array:
        is_split = any(jax.typeof(fill).sharding.spec)
        return (
            jax.sharding.reshard(fill, NamedSharding(grid.mesh, PartitionSpec()))
            if is_split
            else fill
        )

    specs = [route.spec for route in routes], PartitionSpec()
    pad = functools.partial(_pad_on_device, grid, [route.halos for route in routes])
    return grid.map(pad, specs, arrays, jax.tree.map(whole, operands))


def _pad_on_device(
    grid: Shards, fields: Sequence[Halos], blocks: list[Array], operands: list[list[Array]]
) -> list[Array]:
    names, indices = grid.splitting, grid.indices(blocks[0].ndim)
    # What devices share has its gradient summed over the mesh, which must not be within a branch.
    blocks, operands = jax.tree.map(lambda each: _varying(each, names), (blocks, operands))
    kits = [*map(toolkit_of, blocks)]

    def branch(cases: Sequence[Any], make: Callable[[Any], Array]) -> Array:
        """Calls `make` on this device's entry of `cases`, through a `switch` if they differ."""
        distinct = [*dict.fromkeys(cases)]
        if len(distinct) == 1:
            return make(distinct[0])
        number = jnp.asarray([*map(distinct.index, cases)])[jax.lax.axis_index(names)]
        return jax.lax.switch(number, [functools.partial(make, case) for case in distinct])

    def pack(message: _Message) -> Array:
        return jnp.concatenate([cut(kits[f], blocks[f], piece).ravel() for f, piece in message])

    rounds, places = _rounds(fields, [block.dtype for block in blocks], indices)
    received = []
    for sent in rounds:
        idle = next(iter(sent.values()))  # A dummy message, for devices that send nothing.
        message = branch([sent.get(sender, idle)[1] for sender in range(len(indices))], pack)
        pairs = [(sender, reader) for sender, (reader, _) in sent.items()]
        received.append(jax.lax.ppermute(message, names, pairs))

    def make(field: int, case: tuple[Halo, tuple[_Place, ...]]) -> Array:
        halo, kit, found = case[0], kits[field], {}
        for number, round_number, start in case[1]:
            piece = halo.pieces[number]
            found[number] = received[round_number][start : start + piece.size].reshape(piece.shape)
        pieces = pieces_of(kit, halo, blocks[field], found)
        return _assemble(parts_of(kit, halo, pieces, operands[field], _assemble), lengths(halo.box))

    def cases(field: int) -> Iterator[tuple[Halo, tuple[_Place, ...]]]:
        for device, index in enumerate(indices):
            halo = fields[field].halo(fields[field].blocks.own_index(index))
            yield halo, tuple(places.get((device, field), ()))

    return [branch([*cases(f)], functools.partial(make, f)) for f in range(len(fields))]


class _Place(NamedTuple):
    """Where a device finds a piece among the messages that it received."""

    piece: int
    round_number: int
    start: int


def _rounds(
    fields: Sequence[Halos], dtypes: Sequence[Any], indices: Sequence[Shape]
) -> tuple[list[dict[int, tuple[int, _Message]]], dict[tuple[int, int], list[_Place]]]:
    """The reader and message of each sender in each round, and the places by reader and field."""
    counts = [max(places) + 1 for places in zip(*indices, strict=True)]
    rounds: dict[Hashable, dict[int, tuple[int, _Message]]] = {}
    places: dict[tuple[int, int], list[_Place]] = {}
    for reader, index in enumerate(indices):
        halos = [each.halo(each.blocks.own_index(index)) for each in fields]
        wanted: dict[tuple[Shape, Any], list[tuple[int, int]]] = {}
        for field, halo in enumerate(halos):
            for number, piece in enumerate(halo.pieces):
                if any(piece.offset):
                    wanted.setdefault((piece.offset, dtypes[field]), []).append((field, number))
        for (offset, dtype), numbers in wanted.items():
            message = tuple((field, halos[field].pieces[number]) for field, number in numbers)
            *starts, size = itertools.accumulate([piece.size for _, piece in message], initial=0)
            key = tuple(by % n for by, n in zip(offset, counts, strict=True)), dtype, size
            sender = indices.index(tuple(a + b for a, b in zip(index, offset, strict=True)))
            rounds.setdefault(key, {})[sender] = reader, message
            for (field, number), start in zip(numbers, starts, strict=True):
                place = _Place(number, [*rounds].index(key), start)
                places.setdefault((reader, field), []).append(place)
    return [*rounds.values()], places


def _varying(array: Array, names: Sequence[Hashable]) -> Array:
    names = tuple(name for name in names if name not in private.varying_axes(jax.typeof(array)))
    if hasattr(jax.lax, "pcast"):  # JAX 0.8.0 has the older name.
        return jax.lax.pcast(array, names, to="varying")
    return jax.lax.pvary(array, names)  # type: ignore[attr-defined]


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

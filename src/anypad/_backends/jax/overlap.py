"""`map_overlap` on a sharded JAX array: `ppermute` moves the pieces, within `shard_map`.

All devices run one program, but those at an edge have different work from the rest. So each picks
its own branch of a `switch`. The messages go in *rounds*: all that have the same size, dtype and
offset round the mesh form one permutation, for all fields.
JAX transposes all this for the gradient.
"""

# JAX's transformations are not typed.
# mypy: warn-return-any=False

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from anypad._backends.jax import private
from anypad._backends.jax.composed import toolkit_of
from anypad._backends.stencil import Field, Results, Stencil, check_lengths, grid_shape
from anypad._checks import type_name
from anypad._engines.portable.blocks import Part, cut, parts_of, pieces_of
from anypad._spec.fills import distinct_fills
from anypad._steps.boxes import Blocks, lengths
from anypad._steps.halos import Halo, Halos, Piece, halos_of, stand_ins, with_halos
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


_Case = TypeVar("_Case", bound=Hashable)
_Message: TypeAlias = tuple[tuple[int, Piece], ...]  # Each piece with the number of its field.


class _FieldHalos(NamedTuple):
    """How one field is split, and what its blocks need."""

    spec: PartitionSpec
    halos: Halos


class _Arrival(NamedTuple):
    """Where a device finds a piece among the messages that it received."""

    piece: int
    round_number: int
    start: int


class _Assembly(NamedTuple):
    """How a device makes its padded block of one field."""

    halo: Halo
    arrivals: tuple[_Arrival, ...]


class _Permutation(NamedTuple):
    """One round: for each device that sends, its message and the device that reads it."""

    number: int
    messages: dict[int, _Message]
    readers: dict[int, int]


def as_jax_array(x: object) -> Array:
    if not isinstance(x, (Array, np.ndarray)) or isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"beside JAX's, a field must be a NumPy array, not a {type_name(x)}")
    return jnp.asarray(x)


def map_shards(stencil: Stencil, fields: Sequence[Field]) -> Results:
    """The fills of the fields are arrays."""
    grid = _grid_of([each.array for each in fields])
    shape = grid_shape([each.plan.shape for each in fields])
    arrays, splits = [], []
    for x, plan, fills in fields:
        # A field that is broadcast along an axis is not split along it.
        own = grid.along([grid.names(a) if x.shape[a] == n else () for a, n in enumerate(shape)])
        blocks, is_tracked = own.blocks(plan.shape), isinstance(x, jax.core.Tracer)
        wanted, dtype = with_halos(blocks, plan), toolkit_of(x).info
        halos = halos_of(plan, stand_ins(fills), blocks, wanted, dtype, is_tracked=is_tracked)
        splits.append(_FieldHalos(own.spec, halos))
        arrays.append(_split_as(x, own))
    operands = [distinct_fills(each.fills) for each in fields]
    # The halo exchange is a separate stage, so that it is compiled once, whatever function follows.
    padded = _padded_blocks(grid, tuple(splits), arrays, operands)
    return _call_on_blocks(stencil._replace(counts=grid.blocks(shape).counts), grid, padded)


def _grid_of(arrays: Sequence[Array]) -> Partition:
    """How the grid is split: along each axis that any field is split along."""
    found = [each for each in map(shards_of, arrays) if each is not None]
    axes = range(arrays[0].ndim)
    choices = [{each.names(axis) for each in found} - {()} for axis in axes]
    used = [name for choice in choices for names in choice for name in names]
    meshes = {each.mesh.abstract_mesh for each in found}
    if len(meshes) > 1 or any(len(choice) > 1 for choice in choices) or len({*used}) < len(used):
        raise ValueError(
            f"the fields are split differently, as {[each.spec for each in found]}, or over "
            "different meshes. Reshard them first"
        )
    # If any field is traced, the grid must lie on its abstract mesh.
    model = next((each for each in found if isinstance(each.mesh, AbstractMesh)), found[0])
    grid = model.along([choice.pop() if choice else () for choice in choices])
    check_lengths([x.shape for x in arrays], [*filter(grid.names, axes)], "split")
    return grid


def _split_as(x: Array, wanted: Partition) -> Array:
    """Slices a field that every device holds whole along some axis."""
    own, axes = shards_of(x), range(x.ndim)
    if own is not None and all(own.names(axis) == wanted.names(axis) for axis in axes):
        return x
    sharding = NamedSharding(wanted.mesh, wanted.spec)
    if isinstance(wanted.mesh, AbstractMesh):
        return jax.sharding.reshard(x, sharding)
    return jax.device_put(x, sharding)


def _call_on_blocks(stencil: Stencil, grid: Partition, padded: Sequence[Array]) -> Results:
    """`shard_map` wants the results' layout in advance, so new axes leave it at the back."""
    added: dict[Hashable, int] = {}  # How many more axes than the grid each result has.

    def call(*blocks: Array) -> list[Array]:
        results = stencil(blocks)
        added.update({name: y.ndim - len(stencil.widths) for name, y in results.items()})
        return [_grid_first(y, added[name]) for name, y in results.items()]

    try:
        found = grid.map(call, [grid.spec] * len(padded), *padded)
    except NotImplementedError as error:
        if private.is_closure_error(error):
            error.add_note(
                "map_overlap runs the function in shard_map. Give that array as a field, as in "
                "map_overlap(function, {'u': u, 'weight': weight}, ...)."
            )
        raise
    return {name: _grid_last(y, added[name]) for name, y in zip(added, found, strict=True)}


def _grid_first(y: Array, added: int) -> Array:
    """Moves a result's new axes to the back, or restores with length 1 those that it left out."""
    if added < 0:
        return jnp.expand_dims(y, tuple(range(-added)))
    return jnp.moveaxis(y, range(added), range(-added, 0)) if added else y


def _grid_last(y: Array, added: int) -> Array:
    """Undoes `_grid_first`."""
    if added < 0:
        return jnp.squeeze(y, range(-added))
    return jnp.moveaxis(y, range(-added, 0), range(added)) if added else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _padded_blocks(
    grid: Partition, fields: Sequence[_FieldHalos], arrays: list[Array], operands: list[list[Array]]
) -> list[Array]:
    """For each field, an array whose shards are its blocks with their halos."""

    def replicated(fill: Array) -> Array:
        if any(jax.typeof(fill).sharding.spec):
            fill = jax.sharding.reshard(fill, NamedSharding(grid.mesh, PartitionSpec()))
        return fill

    specs = [each.spec for each in fields], PartitionSpec()
    pad = functools.partial(_pad_on_device, grid, [each.halos for each in fields])
    return grid.map(pad, specs, arrays, jax.tree.map(replicated, operands))


def _pad_on_device(
    grid: Partition, fields: Sequence[Halos], blocks: list[Array], operands: list[list[Array]]
) -> list[Array]:
    names, indices = grid.splitting, grid.indices(blocks[0].ndim)
    # What devices share has its gradient summed over the mesh, which must not be within a branch.
    blocks, operands = jax.tree.map(lambda each: _varying(each, names), (blocks, operands))
    kits = [*map(toolkit_of, blocks)]
    rounds, assemblies = _schedule(fields, [block.dtype for block in blocks], indices)

    def pack(message: _Message) -> Array:
        return jnp.concatenate([cut(kits[f], blocks[f], piece).ravel() for f, piece in message])

    received = []
    for each in rounds:
        dummy = next(iter(each.messages.values()))  # For the devices that send nothing.
        messages = [each.messages.get(device, dummy) for device in range(len(indices))]
        packed = _on_own_case(pack, messages, names)
        received.append(jax.lax.ppermute(packed, names, [*each.readers.items()]))

    def pad(field: int, assembly: _Assembly) -> Array:
        halo, kit, arrived = assembly.halo, kits[field], {}
        for number, round_number, start in assembly.arrivals:
            piece, message = halo.pieces[number], received[round_number]
            arrived[number] = message[start : start + piece.size].reshape(piece.shape)
        pieces = pieces_of(kit, halo, blocks[field], arrived)
        return _assemble(parts_of(kit, halo, pieces, operands[field], _assemble), lengths(halo.box))

    return [
        _on_own_case(functools.partial(pad, field), cases, names)
        for field, cases in enumerate(assemblies)
    ]


def _on_own_case(
    function: Callable[[_Case], Array], cases: Sequence[_Case], names: tuple[Hashable, ...]
) -> Array:
    """Calls the function on this device's entry of `cases`, through a `switch` if they differ."""
    distinct = [*dict.fromkeys(cases)]
    if len(distinct) == 1:
        return function(distinct[0])
    number = jnp.asarray([*map(distinct.index, cases)])[jax.lax.axis_index(names)]
    return jax.lax.switch(number, [functools.partial(function, case) for case in distinct])


def _schedule(
    fields: Sequence[Halos], dtypes: Sequence[np.dtype], indices: Sequence[Shape]
) -> tuple[list[_Permutation], list[list[_Assembly]]]:
    """The rounds, and for each field the assembly of each device."""
    counts = [max(places) + 1 for places in zip(*indices, strict=True)]
    rounds: dict[Hashable, _Permutation] = {}
    assemblies: list[list[_Assembly]] = [[] for _ in fields]
    for reader, index in enumerate(indices):
        halos = [each.halo(each.blocks.own_index(index)) for each in fields]
        arrivals: list[list[_Arrival]] = [[] for _ in fields]
        for (offset, dtype), numbers in _foreign_pieces(halos, dtypes).items():
            message = tuple((field, halos[field].pieces[number]) for field, number in numbers)
            *starts, size = itertools.accumulate([piece.size for _, piece in message], initial=0)
            shift = tuple(by % count for by, count in zip(offset, counts, strict=True))
            permutation = rounds.setdefault((shift, dtype, size), _Permutation(len(rounds), {}, {}))
            sender = indices.index(tuple(a + b for a, b in zip(index, offset, strict=True)))
            permutation.messages[sender], permutation.readers[sender] = message, reader
            for (field, number), start in zip(numbers, starts, strict=True):
                arrivals[field].append(_Arrival(number, permutation.number, start))
        for field, halo in enumerate(halos):
            assemblies[field].append(_Assembly(halo, tuple(arrivals[field])))
    return [*rounds.values()], assemblies


def _foreign_pieces(
    halos: Sequence[Halo], dtypes: Sequence[np.dtype]
) -> dict[tuple[Shape, np.dtype], list[tuple[int, int]]]:
    """The field and number of each piece that another device owns, by its offset and dtype."""
    found = defaultdict(list)
    for field, halo in enumerate(halos):
        for number, piece in enumerate(halo.pieces):
            if any(piece.offset):
                found[piece.offset, dtypes[field]].append((field, number))
    return found


def _varying(array: Array, names: Sequence[Hashable]) -> Array:
    names = tuple(name for name in names if name not in private.varying_axes(array))
    if hasattr(jax.lax, "pcast"):  # JAX 0.8.0 has the older name.
        return jax.lax.pcast(array, names, to="varying")
    return jax.lax.pvary(array, names)  # type: ignore[attr-defined]


def _assemble(parts: Sequence[Part], shape: Shape) -> Array:
    """Builds an array from parts.

    The largest is padded, and XLA writes the others into the result in place.
    """

    def size_of(part: Part) -> int:
        box, _ = part
        return math.prod(lengths(box))

    (box, largest), *others = sorted(parts, key=size_of, reverse=True)
    widths = [(start, size - stop, 0) for (start, stop), size in zip(box, shape, strict=True)]
    whole = jax.lax.pad(largest, jnp.zeros((), largest.dtype), widths)
    for box, part in others:
        whole = jax.lax.dynamic_update_slice(whole, part, [start for start, _ in box])
    return whole

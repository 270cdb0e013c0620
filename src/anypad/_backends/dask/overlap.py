"""`map_overlap` on Dask: one task for each chunk, and one for each neighbour that it reads.

The second kind cuts the pieces out of the neighbour, so no whole chunk is sent between workers.
"""

# Most of Dask's functions are not typed.
# mypy: warn-return-any=False

import itertools
import operator
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, List

from anypad._backends.dask import tasks
from anypad._backends.dask.graph import Tasks, is_masked, tidy
from anypad._backends.dask.private import meta_of
from anypad._backends.numpy.backend import NUMPY, numpy_toolkit
from anypad._backends.stencil import Field, Results, Stencil, grid_shape
from anypad._checks import type_name
from anypad._engines.portable.blocks import Part, cut, parts_of, pieces_of
from anypad._spec.fills import distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, as_index, lengths
from anypad._steps.halos import Halo, Piece, halos_of, stand_ins, with_halos
from anypad._types import Shape

_Entry = TypeVar("_Entry")

_TRIAL_CELLS = 4  # The size of the trial block along each axis, not counting its halo.


def map_chunks(stencil: Stencil, fields: Sequence[Field]) -> Results:
    arrays, chunks = _on_one_grid([field.array for field in fields])
    grid = Blocks.of(chunks)
    stencil = stencil._replace(counts=grid.counts)
    trials = _try_out(stencil, arrays, [field.plan for field in fields])
    identity = [(repr(field.plan), [*field.fills.items()]) for field in fields]
    layer = Tasks("map_overlap", arrays[0], arrays[1:], stencil, identity)
    sources = [
        _FieldTasks(layer, number, field._replace(array=x))
        for number, (field, x) in enumerate(zip(fields, arrays, strict=True))
    ]
    for index in grid.indices():
        own = lengths(grid.box(index))
        expected = {
            name: _Expected(_per_axis(stencil, y, own, y.shape), np.empty_like(y, shape=0))
            for name, y in trials.items()
        }
        if all(0 in each.shape for each in expected.values()):
            task = layer.add("empty", index, _BlockTask(stencil, (), expected).empty)
        else:
            block = _BlockTask(stencil, tuple(source.halo(index) for source in sources), expected)
            task = layer.add("block", index, block, *[each.inputs(index) for each in sources])
        layer.finish(index, task)
    return _collected(layer, stencil, chunks, trials)


def _on_one_grid(arrays: Sequence[da.Array | np.ndarray]) -> tuple[list[da.Array], list[Shape]]:
    """Dask arrays whose chunks line up, and the chunks of the grid."""
    for x in arrays:
        if not isinstance(x, (da.Array, np.ndarray)):
            raise TypeError(f"beside Dask's, a field must be a NumPy array, not a {type_name(x)}")
    shape = grid_shape([x.shape for x in arrays])
    chunks = [_common_chunks(arrays, axis, size) for axis, size in enumerate(shape)]

    def split(x: da.Array | np.ndarray) -> da.Array:
        own = tuple(chunks[a] if size == shape[a] else (size,) for a, size in enumerate(x.shape))
        if not isinstance(x, da.Array):
            return da.from_array(x, own, asarray=False)
        return x if x.chunks == own else tidy(x).rechunk(own)

    return [*map(split, arrays)], chunks


def _common_chunks(arrays: Sequence[da.Array | np.ndarray], axis: int, size: int) -> Shape:
    """Chunks along one axis of the grid that are cut wherever those of any field are."""
    if any(x.shape[axis] not in (1, size) for x in arrays):
        return (size,)  # It is not padded, and each block gets the whole of it.
    given = {x.chunks[axis] for x in arrays if isinstance(x, da.Array) and x.shape[axis] == size}
    if len(given) == 1:
        return given.pop()
    bounds = sorted({0, size, *[bound for sizes in given for bound in itertools.accumulate(sizes)]})
    return tuple(stop - start for start, stop in itertools.pairwise(bounds)) or (0,)


def _per_axis(
    stencil: Stencil, y: np.ndarray, of_grid: Sequence[_Entry], own: Sequence[_Entry]
) -> tuple[_Entry, ...]:
    """For each axis of a result, the grid's entry if it follows the blocks, and else its own."""
    pairs = zip(stencil.grid_axes(y), own, strict=True)
    return tuple(each if axis is None else of_grid[axis] for axis, each in pairs)


def _collected(layer: Tasks, stencil: Stencil, chunks: Sequence[Shape], trials: Results) -> Results:
    """An array for each result. The layer's tasks give all results of a block at once."""

    def chunks_of(y: np.ndarray) -> tuple[Shape, ...]:
        return _per_axis(stencil, y, chunks, [(size,) for size in y.shape])

    first, *others = trials.values()
    if not others and first.ndim == len(chunks):
        return dict.fromkeys(trials, layer.array(chunks_of(first), first))
    # An array with one object for each block, from which further tasks pick each result.
    blocks, found = layer.array([(1,) * len(sizes) for sizes in chunks], np.empty(0, object)), {}
    for place, (name, y) in enumerate(trials.items()):
        picks = Tasks("map_overlap-result", blocks, place)
        pick = operator.itemgetter(place) if others else np.asanyarray
        for index in Blocks.of(chunks).indices():
            own = _per_axis(stencil, y, index, [0] * y.ndim)
            picks.finish(own, picks.add("pick", own, pick, picks.chunk(blocks, index)))
        found[name] = picks.array(chunks_of(y), y)
    return found


def _try_out(stencil: Stencil, arrays: Sequence[da.Array], plans: Sequence[Plan]) -> Results:
    """Calls the stencil on made-up blocks, to learn the dtypes and shapes that Dask must know."""

    def call(most: int) -> Results:
        random, blocks = np.random.default_rng(0), []
        for x, plan in zip(arrays, plans, strict=True):
            shape = [
                size if stencil.is_free(axis.number) else min(size, most) + axis.before + axis.after
                for axis, size in zip(plan.axes, map(max, x.chunks), strict=True)
            ]
            block = np.zeros_like(meta_of(x), shape=shape)
            if x.dtype.kind in "fc":
                block[...] = random.random(shape)
            elif x.dtype.kind in "biu":
                block[...] = random.random(shape) > 0.5
            blocks.append(block)
        with np.errstate(all="ignore"):
            return stencil(blocks)

    try:
        try:
            results = call(_TRIAL_CELLS)
        except Exception:  # It may need a block of the real size.
            results = call(sys.maxsize)
    except Exception as error:
        error.add_note("map_overlap tries the function on made-up values, to learn its dtype.")
        raise
    for y in results.values():
        if not isinstance(y, (np.ndarray, np.generic)):
            raise TypeError(f"on Dask the function must return a NumPy array, not {type_name(y)}")
    return {name: np.asanyarray(y) for name, y in results.items()}


class _FieldTasks:
    """Adds the tasks that bring one field's pieces to each block."""

    def __init__(self, layer: Tasks, number: int, field: Field) -> None:
        x, plan, fills = field
        blocks, dtype = Blocks.of(x.chunks), numpy_toolkit(x.dtype, x.ndim).info
        self._layer, self._number, self._x, self._blocks = layer, number, x, blocks
        wanted = with_halos(blocks, plan)
        self._halos = halos_of(
            plan, stand_ins(fills), blocks, wanted, dtype, is_tracked=False, is_masked=is_masked(x)
        )
        self._operands = [
            layer.chunk(fill.rechunk(-1), (0,) * fill.ndim)
            if isinstance(fill, da.Array)
            else DataNode(None, fill)
            for fill in distinct_fills(fills)
        ]

    def halo(self, index: Shape) -> Halo:
        return self._halos.halo(self._blocks.own_index(index))

    def inputs(self, index: Shape) -> List:
        """The chunk, what its neighbours send, and the operands: the arguments of `_padded`."""
        layer, halo, own = self._layer, self.halo(index), self._blocks.own_index(index)
        received = []
        for owner, numbers in self._halos.incoming(own).items():
            task = _HaloTask({number: halo.pieces[number] for number in numbers})
            where = self._number, *owner, *own
            received.append(layer.add("halo", where, task, layer.chunk(self._x, owner)))
        return List(layer.chunk(self._x, own), List(*received), List(*self._operands))


@dataclass(frozen=True)
class _HaloTask:
    """The task that cuts one reader's pieces out of a neighbouring chunk."""

    pieces: dict[int, Piece]

    def __call__(self, chunk: np.ndarray) -> dict[int, np.ndarray]:
        """Returns copies, so that a thin piece does not keep its chunk in memory."""
        kit = NUMPY.toolkit(chunk)
        return {n: cut(kit, chunk, piece).copy(order="K") for n, piece in self.pieces.items()}


class _Expected(NamedTuple):
    """What the trial says of one chunk of a result."""

    shape: Shape
    like: np.ndarray  # It has no cells.


@dataclass(frozen=True)
class _BlockTask:
    """The task that adds the chunks' halos, calls the stencil, and checks the results.

    It gives the one result, or a list of several.
    """

    stencil: Stencil
    halos: tuple[Halo, ...]
    expected: dict[Hashable, _Expected]

    def __call__(self, *inputs: Sequence[Any]) -> np.ndarray | list[np.ndarray]:
        pairs = zip(self.halos, inputs, strict=True)
        results = self.stencil([_padded(halo, *each) for halo, each in pairs])
        if results.keys() != self.expected.keys():
            raise ValueError(
                f"the function gave {[*results]} for one block, and {[*self.expected]} in its trial"
            )
        for name, (shape, like) in self.expected.items():
            if results[name].dtype != like.dtype or results[name].shape != shape:
                raise ValueError(
                    f"the function gave a chunk of {results[name].dtype} and shape "
                    f"{results[name].shape}, but after its trial {like.dtype} and {shape} were "
                    "expected. Its dtype, and the length of an axis that it changes, must be the "
                    "same for all blocks"
                )
        return _one_or_all([results[name] for name in self.expected])

    def empty(self) -> np.ndarray | list[np.ndarray]:
        return _one_or_all([np.empty_like(y, shape=shape) for shape, y in self.expected.values()])


def _one_or_all(chunks: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    return chunks if len(chunks) > 1 else chunks[0]


def _padded(
    halo: Halo,
    chunk: np.ndarray,
    received: Sequence[Mapping[int, np.ndarray]],
    operands: Sequence[np.ndarray | complex],
) -> np.ndarray:
    chunk = np.asanyarray(chunk)
    arrived = {number: cells for each in received for number, cells in each.items()}
    pieces = pieces_of(NUMPY.toolkit(chunk), halo, chunk, arrived)

    def assemble(parts: Sequence[Part], shape: Shape) -> np.ndarray:
        whole = tasks.empty(shape, chunk, *pieces)
        for box, part in parts:
            whole[as_index(box)] = part
        return whole

    kit = tasks.toolkit_of(tasks.empty((0,) * chunk.ndim, chunk, *pieces))  # Masked if any is.
    return assemble(parts_of(kit, halo, pieces, operands, assemble), lengths(halo.box))

"""`map_overlap` on Dask: one task for each chunk, and one for each neighbour that it reads.

The second kind cuts the pieces out of the neighbour, so no whole chunk is sent between workers.
"""

import itertools
import operator
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from anypad._types import Array, Shape

_TRIAL_CELLS = 4  # The size of the trial block along each axis, not counting its halo.


def map_chunks(stencil: Stencil, fields: Sequence[Field]) -> Results:
    arrays, chunks = _on_one_grid([field.array for field in fields])
    grid = Blocks.of(chunks)
    stencil = stencil._replace(counts=grid.counts)
    trials = _try_out(stencil, arrays, [field.plan for field in fields])
    jobs = [(repr(plan), [*fills.items()]) for _, plan, fills in fields]
    layer = Tasks("map_overlap", arrays[0], arrays[1:], stencil, jobs)
    sources = [
        _Source(layer, number, field._replace(array=x))
        for number, (field, x) in enumerate(zip(fields, arrays, strict=True))
    ]
    for index in grid.indices():
        own = lengths(grid.box(index))
        expected = {
            name: _Expected(_per_axis(stencil, y, own, y.shape), np.empty_like(y, shape=0))
            for name, y in trials.items()
        }
        if all(0 in each.shape for each in expected.values()):
            task = layer.add("empty", index, _Block(stencil, (), expected).empty)
        else:
            block = _Block(stencil, tuple(source.halo(index) for source in sources), expected)
            task = layer.add("block", index, block, *[each.inputs(index) for each in sources])
        layer.finish(index, task)
    return _collected(layer, stencil, chunks, trials)


def _on_one_grid(arrays: Sequence[Array]) -> tuple[list[Array], list[Shape]]:
    """Dask arrays whose chunks line up, and the chunks of the grid."""
    for x in arrays:
        if not isinstance(x, (da.Array, np.ndarray)):
            raise TypeError(f"beside Dask's, a field must be a NumPy array, not a {type_name(x)}")
    shape, chunks = grid_shape([x.shape for x in arrays]), []
    for axis, size in enumerate(shape):
        given = {
            x.chunks[axis] for x in arrays if isinstance(x, da.Array) and x.shape[axis] == size
        }
        if any(x.shape[axis] not in (1, size) for x in arrays):
            given = set()  # It is not padded, and each block gets the whole of it.
        bounds = sorted({0, size, *[b for sizes in given for b in itertools.accumulate(sizes)]})
        chunks.append(given.pop() if len(given) == 1 else tuple(np.diff(bounds).tolist()) or (0,))

    def split(x: Array) -> Array:
        own = tuple(
            c if n == size else (n,) for c, n, size in zip(chunks, x.shape, shape, strict=True)
        )
        if not isinstance(x, da.Array):
            return da.from_array(x, own, asarray=False)
        return x if x.chunks == own else tidy(x).rechunk(own)

    return [*map(split, arrays)], chunks


def _per_axis(
    stencil: Stencil, y: Array, of_grid: Sequence[Any], own: Sequence[Any]
) -> tuple[Any, ...]:
    """For each axis of a result, the grid's entry if it follows the blocks, and else its own."""
    pairs = zip(stencil.grid_axes(y), own, strict=True)
    return tuple(each if axis is None else of_grid[axis] for axis, each in pairs)


def _collected(layer: Tasks, stencil: Stencil, chunks: Sequence[Shape], trials: Results) -> Results:
    """An array for each result. The layer's tasks give all results of a block at once."""
    first, *others = trials.values()
    if not others and first.ndim == len(chunks):
        own = _per_axis(stencil, first, chunks, [(size,) for size in first.shape])
        return dict.fromkeys(trials, layer.array(own, first))
    blocks, found = layer.array([(1,) * len(sizes) for sizes in chunks], np.empty(0, object)), {}
    for place, (name, y) in enumerate(trials.items()):
        picks = Tasks("map_overlap-result", blocks, place)
        for index in Blocks.of(chunks).indices():
            own = _per_axis(stencil, y, index, [0] * y.ndim)
            pick = operator.itemgetter(place) if others else np.asanyarray
            picks.finish(own, picks.add("pick", own, pick, picks.chunk(blocks, index)))
        found[name] = picks.array(_per_axis(stencil, y, chunks, [(n,) for n in y.shape]), y)
    return found


def _try_out(stencil: Stencil, arrays: Sequence[Array], plans: Sequence[Plan]) -> Results:
    """Calls the stencil on made-up blocks, to learn the dtypes and shapes that Dask must know."""

    def call(most: int) -> Results:
        random, blocks = np.random.default_rng(0), []
        for x, plan in zip(arrays, plans, strict=True):
            shape = [
                size if stencil.is_free(axis.number) else min(size, most) + axis.before + axis.after
                for axis, size in zip(plan.axes, map(max, x.chunks), strict=True)
            ]
            blocks.append(np.zeros_like(meta_of(x), shape=shape))
            if x.dtype.kind in "biufc":
                cells = random.random(shape)
                blocks[-1][...] = cells if x.dtype.kind in "fc" else cells > 0.5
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


class _Source:
    """Adds the tasks that bring one field's pieces to each block."""

    def __init__(self, layer: Tasks, number: int, field: Field) -> None:
        (x, plan, fills), self._layer, self._number = field, layer, number
        self._x, self._blocks = x, Blocks.of(x.chunks)
        job = plan, stand_ins(fills), self._blocks, with_halos(self._blocks, plan)
        info = numpy_toolkit(x.dtype, x.ndim).info
        self._halos = halos_of(*job, info, is_tracked=False, is_masked=is_masked(x))
        self._operands = [
            layer.chunk(fill.rechunk(-1), (0,) * fill.ndim)
            if isinstance(fill, da.Array)
            else DataNode(None, fill)
            for fill in distinct_fills(fills)
        ]

    def halo(self, index: Shape) -> Halo:
        return self._halos.halo(self._blocks.own_index(index))

    def inputs(self, index: Shape) -> List:
        """The chunk, what its neighbours send, and the operands."""
        layer, halo, own = self._layer, self.halo(index), self._blocks.own_index(index)
        received = []
        for owner, numbers in self._halos.incoming(own).items():
            cutter = _Cut({number: halo.pieces[number] for number in numbers})
            where = self._number, *owner, *own
            received.append(layer.add("halo", where, cutter, layer.chunk(self._x, owner)))
        return List(layer.chunk(self._x, own), List(*received), List(*self._operands))


@dataclass(frozen=True)
class _Cut:
    """The task that cuts one reader's pieces out of a neighbouring chunk."""

    pieces: dict[int, Piece]

    def __call__(self, chunk: Array) -> dict[int, Array]:
        """Returns copies, so that a thin piece does not keep its chunk in memory."""
        kit = NUMPY.toolkit(chunk)
        return {n: cut(kit, chunk, piece).copy(order="K") for n, piece in self.pieces.items()}


class _Expected(NamedTuple):
    """What the trial says of one chunk of a result."""

    shape: Shape
    like: Array  # It has no cells.


@dataclass(frozen=True)
class _Block:
    """The task that adds the chunks' halos, calls the stencil, and checks the results.

    It gives the one result, or a list of several.
    """

    stencil: Stencil
    halos: tuple[Halo, ...]
    expected: dict[Hashable, _Expected]

    def __call__(self, *inputs: Sequence[Any]) -> Any:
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

    def empty(self) -> Any:
        return _one_or_all([np.empty_like(y, shape=shape) for shape, y in self.expected.values()])


def _one_or_all(chunks: list[Array]) -> Any:
    return chunks if len(chunks) > 1 else chunks[0]


def _padded(
    halo: Halo, chunk: Array, received: Sequence[dict[int, Array]], operands: Sequence[Any]
) -> Array:
    chunk = np.asanyarray(chunk)
    sent = {number: cells for each in received for number, cells in each.items()}
    pieces = pieces_of(NUMPY.toolkit(chunk), halo, chunk, sent)

    def assemble(parts: Sequence[Part], shape: Shape) -> Array:
        whole = tasks.empty(shape, chunk, *pieces)
        for box, part in parts:
            whole[as_index(box)] = part
        return whole

    kit = tasks.toolkit_of(tasks.empty((0,) * chunk.ndim, chunk, *pieces))
    return assemble(parts_of(kit, halo, pieces, operands, assemble), lengths(halo.box))
